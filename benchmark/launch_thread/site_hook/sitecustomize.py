"""Times every layer that a rank launches. Python imports it into each process that has this folder on its path."""

import mmap
import os
import resource
import sys
import time
from itertools import count
from pathlib import Path
from struct import Struct
from typing import Any

FILE_VARIABLE = "LAYER_TIMES_FILE"
# When it began, how long it took, its tokens, and how often the thread slept and was pushed off its core meanwhile.
RECORD = Struct("5d")
MAX_RECORDS = 1 << 22


def _time_layers(path: Path) -> None:
    """Wraps each layer in a timer. The timer never gives up the GIL, which would hide a wait for it between layers."""
    from baton.models.decoder.model import Layer

    with path.open("r+b") as file:
        records = mmap.mmap(file.fileno(), 0)
    run, offsets = Layer.__call__, count(0, RECORD.size)

    def timed(layer: Layer, x: Any, *others: Any) -> Any:
        before, start_s = resource.getrusage(resource.RUSAGE_THREAD), time.monotonic()
        result = run(layer, x, *others)
        took_s, after = time.monotonic() - start_s, resource.getrusage(resource.RUSAGE_THREAD)
        switches = after.ru_nvcsw - before.ru_nvcsw, after.ru_nivcsw - before.ru_nivcsw
        RECORD.pack_into(records, next(offsets), start_s, took_s, len(x), *switches)
        return result

    Layer.__call__ = timed  # type: ignore[method-assign, assignment]


if "baton.engine.rank" in sys.orig_argv:
    _time_layers(Path(os.environ[FILE_VARIABLE]))

"""From the start of a process to its first reply: with every kernel cache empty, and again with what that left."""

import os
import tempfile
import time
from pathlib import Path

from common.output import Json, print_table

from offline_parts.driver import Setup, in_fresh_process
from offline_parts.standard import first_reply_s

_CACHE_VARIABLES = (
    "CUDA_CACHE_PATH",
    "FLASHINFER_WORKSPACE_BASE",
    "TORCH_EXTENSIONS_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "XDG_CACHE_HOME",
)


def run(setup: Setup) -> Json:
    with tempfile.TemporaryDirectory() as caches:
        starts = {name: in_fresh_process(_measure, setup, Path(caches), time.monotonic()) for name in ("cold", "warm")}
    print_table("Start to first reply", [{"kernel caches": name, **start} for name, start in starts.items()])
    return starts


def _measure(setup: Setup, caches: Path, spawned_s: float) -> Json:
    for variable in _CACHE_VARIABLES:
        (caches / variable).mkdir(exist_ok=True)
        os.environ[variable] = str(caches / variable)
    with setup.start_dummy() as engine:
        seconds = first_reply_s(engine, spawned_s)
        return {"seconds": seconds, "attention_backend": engine.get_server_info()["attention_backend"]}

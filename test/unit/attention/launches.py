"""What the host launches in one layer's attention, found on the meta device."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from baton.layers.attention.backends import open_attention
from baton.layers.attention.base import AttentionShape, MlaShape, prepare, upload_metadata
from support.stages import require

META, PAGE_SIZE = torch.device("meta"), 16
_recording = []


class _Operators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "aten" and not operator.is_view and "empty" not in operator.name():
            _recording[-1].append(operator.name())
        return operator(*args, **kwargs or {})


@contextmanager
def uncounted():
    """For a double, whose own operators are no launches. Gives the function with which it names the real ones."""
    launches = _recording[-1] if _recording else []
    _recording.append([])
    try:
        yield lambda *names: launches.extend(names)
    finally:
        _recording.pop()


def deepseek_launches(name, cache_dtype, cached, new):
    """For one prompt on a rank of TP 8, between the pieces of a graph. A launch with an empty grid counts too."""
    shape = AttentionShape(16, 1, 192, torch.bfloat16, cache_dtype, 0.1, mla=MlaShape(512, 128, 64, 128))
    table = torch.empty((1, 1024), dtype=torch.int32, device=META)
    sequences = upload_metadata(META, np.array([0]), np.array([cached + new]), np.array([new]), None)
    attend = prepare(open_attention(name, shape, table, PAGE_SIZE), sequences)
    q, up, out = (table.new_empty(size, dtype=shape.dtype) for size in ((new, 16, 192), (16, 256, 512), (new, 16, 128)))
    cache, launches = table.new_empty((1024, 1, PAGE_SIZE, 576), dtype=cache_dtype), []

    def launch(kernel, *arguments, **options):
        launches.append(kernel.fn.__name__)

    interpreter = require("triton.runtime.interpreter")
    _recording.append(launches)
    try:
        with patch.object(interpreter.GridExecutor, "__call__", launch), _Operators():
            assert attend(q, cache, up, out) is out
    finally:
        _recording.pop()
    return launches

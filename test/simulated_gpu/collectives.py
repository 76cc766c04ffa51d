"""Collectives on the device's tensors. Gloo carries them all, but NCCL's are queued, and so can be captured.

NVLink joins a host's GPUs, unless they are RTX 4090s. Symmetric memory has its double, and is timed faster than NCCL.
"""

from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist

from simulated_gpu import streams
from simulated_gpu.operators import map_tensors, tensors_in
from simulated_gpu.state import plain_torch, process, thread
from simulated_gpu.storages import borrowed, is_on_device

MODULE = "torch.distributed.distributed_c10d"
_init_process_group = dist.init_process_group
_world = {"backend": None}
_NCCL_MS = 2  # more than the longest graph without a collective


def init_process_group(backend, *, device_id=None, **options):
    _world["backend"] = backend
    _init_process_group("gloo", **options)
    torch._C._distributed_c10d._detect_dma_connectivity = _links


def _links(device_type, kind):
    gpus, has_nvlink = process.host.visible_gpus(), process.host.kind != "RTX 4090"
    return SimpleNamespace(matrix=[[int(has_nvlink and one != other) for other in gpus] for one in gpus])


def install_symmetric_memory(module):
    from support import symmetric_memory

    symmetric_memory.install(module)
    symmetric_memory.observe = lambda call, tensor: _record(call)


def _record(collective):
    if process.is_warm:
        process.host.record("collectives", collective)


def run(function, args, kwargs):
    if not any(map(is_on_device, tensors_in((args, kwargs)))):
        return function(*args, **kwargs)
    with plain_torch():
        args, kwargs = map_tensors(borrowed, (args, kwargs))
        if _world["backend"] == "nccl":
            if thread.capture is not None:
                thread.capture._duration_ms += _NCCL_MS
            blocking = kwargs | {"async_op": False} if kwargs.get("async_op") else kwargs
            queue = partial(streams.launch, *[lambda: (_record(function.__name__), function(*args, **blocking))] * 2)
            # One that runs beside the stream is as late as it may be: its result is there only after the wait.
            return SimpleNamespace(wait=queue) if kwargs.get("async_op") else queue()
        streams.refuse_in_capture("A collective of gloo's")
        streams.current().drain()
        return function(*args, **kwargs)

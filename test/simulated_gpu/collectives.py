"""Collectives on the device's tensors. Gloo carries them all, but NCCL's are queued, and so can be captured."""

import torch.distributed as dist

from simulated_gpu import streams
from simulated_gpu.operators import map_tensors, tensors_in
from simulated_gpu.state import plain_torch
from simulated_gpu.storages import borrowed, is_on_device

MODULE = "torch.distributed.distributed_c10d"
_init_process_group = dist.init_process_group
_world = {"backend": None}


def init_process_group(backend, *, device_id=None, **options):
    _world["backend"] = backend
    _init_process_group("gloo", **options)


def run(function, args, kwargs):
    if not any(map(is_on_device, tensors_in((args, kwargs)))):
        return function(*args, **kwargs)
    with plain_torch():
        args, kwargs = map_tensors(borrowed, (args, kwargs))
        if _world["backend"] == "nccl":
            return streams.launch(*[lambda: function(*args, **kwargs)] * 2)
        streams.refuse_in_capture("A collective of gloo's")
        streams.current().drain()
        return function(*args, **kwargs)

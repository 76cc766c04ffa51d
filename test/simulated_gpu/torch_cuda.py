"""Puts the simulated device in the place of `torch.cuda`."""

import sys
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import torch

from simulated_gpu import collectives, graphs, storages, streams
from simulated_gpu.allocator import allocator
from simulated_gpu.functions import Functions
from simulated_gpu.host import KINDS
from simulated_gpu.libcuda import LibCuda
from simulated_gpu.operators import Operators
from simulated_gpu.state import gpu_at, index_of, process, setting, thread, use

# Kernels split their work to fill the GPU, and the interpreter takes as long for an idle program as for a busy one.
_INTERPRETED_MULTIPROCESSORS = 2


def install(host):
    process.host, process.has_values = host, host.has_values
    for name, value in _CUDA.items():
        assert hasattr(torch.cuda, name), name
        setattr(torch.cuda, name, value)
    for name, value in vars(storages.Marks).items():
        if not name.startswith("__"):
            setattr(torch.UntypedStorage, name, value)
    torch.version.cuda = "13.0"
    torch._C._construct_storage_from_data_pointer = storages.storage_at
    torch.distributed.init_process_group = collectives.init_process_group
    _divert(torch, "Generator", lambda device="cpu", real=torch.Generator: real())
    _divert(torch, "Event", lambda device=None, **options: streams.Event(**options))
    sys.modules["cuda.bindings.driver"] = LibCuda()
    begin = threading.Thread._bootstrap_inner
    threading.Thread._bootstrap_inner = lambda self: (_enter_modes(), begin(self))
    _enter_modes()


def _enter_modes():
    """Torch's modes are a thread's own."""
    Functions().__enter__()
    Operators().__enter__()


def _divert(module, name, make):
    """Replaces a class by one that gives what `make` does, unless that is None."""
    real = getattr(module, name)

    class Diverting(type(real)):
        """The metaclass of the replacement."""

        def __call__(cls, *args, **kwargs):
            return make(*args, **kwargs) or real(*args, **kwargs)

        def __instancecheck__(cls, instance):
            return isinstance(instance, real)

    setattr(module, name, Diverting(name, (real,), {}))


def _properties(device=None):
    host, gpu = process.host, gpu_at(device)
    kind = KINDS[host.kind]
    return SimpleNamespace(
        name=f"Simulated {host.kind}",
        gcnArchName=f"Simulated {host.kind}",
        uuid=host.uuid_of(gpu),
        major=kind.capability[0],
        minor=kind.capability[1],
        multi_processor_count=_INTERPRETED_MULTIPROCESSORS if host.has_values else kind.multiprocessors,
        shared_memory_per_block_optin=kind.shared_memory_bytes,
        total_memory=kind.memory_bytes,
        warp_size=32,
        pci_domain_id=0xFFFF,
        pci_bus_id=gpu,
        pci_device_id=0,
    )


def _set_device(device):
    use(device)
    thread.index = index_of(device)


def _memory(device):
    use(device)
    allocator().collect()
    return allocator()


def _empty_cache():
    if process.index is not None:
        streams.announce_wait("torch.cuda.empty_cache")
        allocator().empty_cache()


def _reset_peak(device=None):
    _memory(device).peak_allocated_bytes = allocator().allocated_bytes


_CUDA = {
    "is_available": lambda: bool(process.host.visible_gpus()),
    "device_count": lambda: len(process.host.visible_gpus()),
    "can_device_access_peer": lambda device, peer: device != peer,
    "current_device": lambda: thread.index,
    "set_device": _set_device,
    "device": lambda device: nullcontext() if device == -1 else setting(thread, "index", index_of(device)),
    "get_device_properties": _properties,
    "get_device_name": lambda device=None: _properties(device).name,
    "get_device_capability": lambda device=None: KINDS[process.host.kind].capability,
    "mem_get_info": lambda device=None: (_memory(device).account.free_bytes(), _properties(device).total_memory),
    "memory_reserved": lambda device=None: _memory(device).reserved_bytes,
    "memory_allocated": lambda device=None: _memory(device).allocated_bytes,
    "max_memory_allocated": lambda device=None: _memory(device).peak_allocated_bytes,
    "reset_peak_memory_stats": _reset_peak,
    "empty_cache": _empty_cache,
    "cudart": lambda: SimpleNamespace(cudaHostRegister=storages.register),
    "synchronize": streams.synchronize,
    "set_sync_debug_mode": streams.set_sync_debug_mode,
    "Stream": streams.Stream,
    "stream": streams.on_stream,
    "current_stream": streams.current,
    "Event": streams.Event,
    "CUDAGraph": graphs.CUDAGraph,
    "graph": graphs.graph,
    "graph_pool_handle": graphs.GraphPool,
    "is_current_stream_capturing": lambda: thread.capture is not None,
}

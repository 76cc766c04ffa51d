"""The CPU, CUDA and ROCm platforms: events, streams, CUDA graphs, memory and limits.

Torch drives AMD's GPUs through its `cuda` device and calls RCCL `nccl`, so ROCm differs from CUDA in little.
"""

import ctypes
import os
import shutil
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from platform import machine
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

from baton.utils.errors import StartupError
from baton_kernel.limits import Limits, limits_of

Launch = Callable[[], None]
Capture = Callable[[Launch], Launch]  # records a function's launches, and returns the function that replays them
OnStream = Callable[[], AbstractContextManager[None]]  # launches its body's work on a stream, and then waits for it

_pinned_for_good: list[Tensor] = []  # the driver would go on using the pages of one that had been freed


class Platform:
    """The base platform, which is a CPU. Its work is done when a call returns, so there is nothing to wait for."""

    name = "cpu"
    is_gpu = False
    collective_backend = "gloo"
    has_cuda_libraries = False  # FlashInfer, libcuda, and cuBLAS's GEMMs with fp32 results

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @property
    def limits(self) -> Limits:
        return limits_of(self.device)

    @property
    def description(self) -> str:
        """The model of device, and the software under torch. Equal descriptions give equal results."""
        return f"{machine()} CPU with {torch.backends.cpu.get_cpu_capability()}"

    @property
    def pci_bus_id(self) -> str | None:
        return None

    def bind_thread(self) -> None:
        """Makes this the calling thread's device."""

    def pin(self, tensor: Tensor) -> Tensor:
        """A host tensor that the device can copy from in the background."""
        return tensor

    def host_buffer(self, size_bytes: int) -> Tensor:
        """Zeroed host memory that stays for good, and that the device can copy to and from in the background."""
        return torch.zeros(size_bytes, dtype=torch.uint8, device="cpu")

    def mapped(self, buffer: Tensor) -> Tensor:
        """A `host_buffer` as a tensor of the device, through which kernels read and write that very memory."""
        return buffer

    def record_event(self) -> Callable[[], None]:
        """Returns the function that waits until the device has run all that is launched by now."""
        return lambda: None

    def synchronize(self) -> None:
        pass

    def side_stream(self) -> OnStream:
        """A new stream, on which one thread runs copies beside the model's steps."""
        return nullcontext

    def release_cached_memory(self) -> None:
        """Gives freed memory back to the system. glibc would keep all that lies below anything still in use."""
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)


class GpuMemory(NamedTuple):
    """A reading of a GPU's memory."""

    free_bytes: int
    total_bytes: int
    reserved_bytes: int  # by this process


class CudaPlatform(Platform):
    """One NVIDIA GPU."""

    name = "cuda"
    is_gpu = True
    collective_backend = "nccl"
    has_cuda_libraries = True
    _driver_module = "nvidia"

    @property
    def _properties(self) -> Any:
        return torch.cuda.get_device_properties(self.device)

    @property
    def description(self) -> str:
        file = Path("/sys/module", self._driver_module, "version")
        driver = file.read_text().strip() if file.exists() else "unknown"
        runtime = f"{self.name} {torch.version.hip or torch.version.cuda}"
        return f"{self._properties.name} ({self.limits.target}), {runtime}, driver {driver}"

    @property
    def pci_bus_id(self) -> str:
        gpu = self._properties
        return f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"

    @property
    def uuid(self) -> str:
        return str(self._properties.uuid)

    def bind_thread(self) -> None:
        """Selects this GPU for the calling thread, which would otherwise open a context on GPU 0."""
        torch.cuda.set_device(self.device)

    def pin(self, tensor: Tensor) -> Tensor:
        """Returns a pinned copy, whose memory torch reuses only after the device has read it."""
        return tensor.pin_memory()

    def host_buffer(self, size_bytes: int) -> Tensor:
        """Pins the memory in place. Torch's own pinned allocator would round its size up to a power of two."""
        buffer = super().host_buffer(size_bytes)
        if code := int(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), size_bytes, 0)):  # type: ignore[no-untyped-call]
            raise StartupError(f"{size_bytes >> 20} MiB of host memory cannot be pinned (CUDA error {code}).")
        _pinned_for_good.append(buffer)
        return buffer

    def mapped(self, buffer: Tensor) -> Tensor:
        """With unified addressing, pinned memory has the same address on the device."""
        storage = torch._C._construct_storage_from_data_pointer(buffer.data_ptr(), self.device, buffer.nbytes)
        return torch.empty(0, dtype=buffer.dtype, device=self.device).set_(storage)

    def record_event(self) -> Callable[[], None]:
        # Waiting on a blocking event sleeps, where waiting on the stream would spin.
        event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        event.record()
        return lambda: event.synchronize()

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def release_cached_memory(self) -> None:
        torch.cuda.empty_cache()

    def memory(self) -> GpuMemory:
        self.release_cached_memory()
        return GpuMemory(*torch.cuda.mem_get_info(self.device), torch.cuda.memory_reserved(self.device))

    def side_stream(self) -> OnStream:
        return SideStream(self).run

    def graph_capture(self) -> Capture:
        return GraphCapture()

    def elapsed_s(self, launch: Launch) -> float:
        """How long the device takes over what `launch` queues."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        start.record()
        launch()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000


class RocmPlatform(CudaPlatform):
    """One AMD GPU, under a ROCm build of torch."""

    name = "rocm"
    has_cuda_libraries = False
    _driver_module = "amdgpu"


class SideStream:
    """A CUDA stream on which one thread runs copies beside the model's steps."""

    def __init__(self, platform: CudaPlatform) -> None:
        self._platform = platform
        # A copy is short and a request waits on it, so it goes ahead of queued model kernels.
        self._stream = torch.cuda.Stream(platform.device, priority=-1)  # type: ignore[no-untyped-call]

    @contextmanager
    def run(self) -> Iterator[None]:
        """Launches the body's work on this stream, and waits for it even if the body raises."""
        with torch.cuda.device(self._platform.device), torch.cuda.stream(self._stream):
            try:
                yield
            finally:
                self._platform.record_event()()


class GraphCapture:
    """Captures CUDA graphs. They share a memory pool, since one runs at a time and none leaves its output there.

    A launch that calls `break_graph` becomes several graphs. These pieces pass their tensors on through the pool, which
    is safe because they are always replayed together, and in the order of their capture.
    """

    def __init__(self) -> None:
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        self._open: torch.cuda.CUDAGraph | None = None
        self._pieces: list[Launch] = []

    def __call__(self, launch: Launch) -> Launch:
        if not self._graphs:
            self._pool = torch.cuda.graph_pool_handle()  # a pool ends with its last graph
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            launch()  # compiles kernels and lets cuBLAS allocate, which a capture forbids
            self._stream.synchronize()
            token = _capturing.set(self)
            try:
                self._begin()
                launch()
            finally:
                _capturing.reset(token)
                pieces, self._pieces = self._pieces, []
                self._end()  # or the thread could never use the device again
        return partial(_run_all, pieces)

    def insert(self, work: Launch) -> None:
        """Ends the graph that is being captured and begins another. A replay calls `work` between the two."""
        self._end()
        self._pieces.append(work)
        self._begin()

    def _begin(self) -> None:
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, may go on calling CUDA.
        graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
        self._open = graph
        self._pieces.append(graph.replay)

    def _end(self) -> None:
        graph, self._open = self._open, None
        if graph is None:
            return
        try:
            graph.capture_end()
        except RuntimeError:
            # Torch 2.11's allocator would take the capture to be still going on, and never release memory again.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._pool)
            raise
        self._graphs.add(graph)


_capturing: ContextVar[GraphCapture | None] = ContextVar("capturing", default=None)


def break_graph(work: Callable[..., None], *tensors: Tensor) -> None:
    """Calls `work` on the tensors. In a capture, each replay calls it instead, at this place and outside any graph."""
    if (capture := _capturing.get()) is None:
        work(*tensors)
    else:
        capture.insert(partial(work, *map(_borrowed, tensors)))


def _borrowed(tensor: Tensor) -> Tensor:
    """A view that does not own its memory, so that the graphs' pool can reuse that for the next layer."""
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), tensor.device, owner.nbytes())
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _run_all(launches: list[Launch]) -> None:
    for launch in launches:
        launch()


@cache
def platform_of(device: torch.device) -> Platform:
    if device.type != "cuda":
        return Platform(device)
    return CudaPlatform(device) if torch.version.hip is None else RocmPlatform(device)


def gpu_of(device: torch.device) -> CudaPlatform:
    platform = platform_of(device)
    assert isinstance(platform, CudaPlatform), f"{device} is no GPU"
    return platform


def has_gpu() -> bool:
    return torch.cuda.is_available()


def open_gpu(index: int) -> Platform:
    if index >= (count := torch.cuda.device_count()):
        raise StartupError(f"torch sees {count} GPUs, so not number {index}; check --base-gpu-id, --tp and --device.")
    check_triton_can_build()
    platform = platform_of(torch.device("cuda", index))
    platform.bind_thread()
    return platform


def check_triton_can_build() -> None:
    """Raises unless Triton can build the C extension with which it launches kernels."""
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        raise StartupError("Triton needs a C compiler to run on a GPU; install gcc, or pass --device cpu.")
    if not (header := Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")).exists():
        raise StartupError(f"Triton needs {header} to run on a GPU; install python3-dev, or pass --device cpu.")

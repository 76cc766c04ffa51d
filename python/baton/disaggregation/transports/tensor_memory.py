"""A torch tensor as the memory that transports register."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

import baton_kernel
from baton.disaggregation.transports.base import Copies, Staging
from baton.disaggregation.transports.copies import cut

# Each connection has this much pinned memory, and as much on the device.
STAGING_BYTES = 8 << 20


class TensorMemory:
    def __init__(self, tensor: torch.Tensor) -> None:
        if tensor.dtype != torch.uint8 or tensor.dim() != 1 or not tensor.is_contiguous():
            raise ValueError("the memory must be a contiguous uint8 tensor of one dimension")
        if not (tensor.is_cpu or tensor.is_cuda):
            raise ValueError(f"the memory must be on the CPU or a CUDA device, not on {tensor.device}")
        self._tensor = tensor

    @property
    def address(self) -> int:
        return self._tensor.data_ptr()

    @property
    def size_bytes(self) -> int:
        return self._tensor.numel()

    @property
    def cuda_device(self) -> int | None:
        return self._tensor.device.index if self._tensor.is_cuda else None

    def staging(self) -> Staging | None:
        return _PinnedStaging(self._tensor) if self._tensor.is_cuda else None


class SideStream:
    """Copies beside the model's steps, for one thread's use."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # A copy is short and a request waits on it, so it goes ahead of queued model kernels.
        self._stream = torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]
        # Waiting on a blocking event sleeps, where waiting on the stream would spin.
        self._finished = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        self._kernels = baton_kernel.load_kernels("triton")

    @contextmanager
    def run(self) -> Iterator[None]:
        """Launches the body's work on this stream, and waits for it even if the body raises."""
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            try:
                yield
            finally:
                self._finished.record(self._stream)
                self._finished.synchronize()

    def copy_pieces(self, source: torch.Tensor, destination: torch.Tensor, copies: Copies) -> None:
        """Only inside `run`."""
        # Every piece gets as many programs as any other, so one far above the mean would finish long after the rest.
        copies = cut(copies, 1 << int(copies[:, 2].mean()).bit_length())
        table = torch.from_numpy(copies).contiguous().to(self._device, non_blocking=True)
        self._kernels.copy_pieces(source, destination, table, int(copies[:, 2].max()))


class _PinnedStaging:
    """Gathers into a mirror of the buffer on the device, so that one DMA crosses the bus while the SMs stay free."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        self._stream = SideStream(tensor.device)
        # Allocated on the side stream: a block cached from another stream may still be in use by queued kernels.
        with self._stream.run():
            self._mirror = torch.empty(STAGING_BYTES, dtype=torch.uint8, device=tensor.device)
            self._pinned = torch.empty(STAGING_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
        self.buffer: memoryview = self._pinned.numpy().data

    def download(self, copies: Copies) -> None:
        used_bytes = int((copies[:, 1] + copies[:, 2]).max())
        with self._stream.run():
            self._stream.copy_pieces(self._tensor, self._mirror, copies)
            self._pinned[:used_bytes].copy_(self._mirror[:used_bytes], non_blocking=True)

    def upload(self, copies: Copies) -> None:
        used_bytes = int((copies[:, 0] + copies[:, 2]).max())
        with self._stream.run():
            self._mirror[:used_bytes].copy_(self._pinned[:used_bytes], non_blocking=True)
            self._stream.copy_pieces(self._mirror, self._tensor, copies)

"""A torch tensor as the memory that transports register, with the copy kernel and the staging for a GPU."""

from collections.abc import Callable

import torch

from baton.device.platforms import gpu_of
from baton.disaggregation.transports.base import Copies, Staging, cut
from baton_kernel import load_kernel

CopyPieces = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, int], None]

# Each staging buffer has this much pinned memory, and as much on the device.
STAGING_BYTES = 8 << 20


class TensorMemory:
    """The `Memory` of a flat uint8 tensor, such as the KV pool."""

    def __init__(self, tensor: torch.Tensor, copy_pieces: CopyPieces | None = None) -> None:
        """`copy_pieces` is the kernel that moves a GPU's bytes, if not Triton's."""
        if tensor.dtype != torch.uint8 or tensor.dim() != 1 or not tensor.is_contiguous():
            raise ValueError("the memory must be a contiguous uint8 tensor of one dimension")
        if not (tensor.is_cpu or tensor.is_cuda):
            raise ValueError(f"the memory must be on the CPU or a CUDA device, not on {tensor.device}")
        self._tensor = tensor
        self._copy_pieces = copy_pieces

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
        return _PinnedStaging(self._tensor, self.copier()) if self._tensor.is_cuda else None

    def copier(self) -> "Copier":
        return Copier(self._tensor.device, self._copy_pieces or load_kernel("copy_pieces", "triton"))


class Copier:
    """Runs the copy kernel on a side CUDA stream, beside the model's steps. It is for one thread at a time."""

    def __init__(self, device: torch.device, kernel: CopyPieces) -> None:
        self.on_side_stream = gpu_of(device).side_stream()
        self._device = device
        self._kernel = kernel

    def copy(self, source: torch.Tensor, destination: torch.Tensor, copies: Copies) -> None:
        """Launches the copies. Call it only inside `on_side_stream`."""
        # Every piece gets as many programs as any other, so one far above the mean would finish long after the rest.
        copies = cut(copies, 1 << int(copies[:, 2].mean()).bit_length())
        table = torch.from_numpy(copies).contiguous().to(self._device, non_blocking=True)
        self._kernel(source, destination, table, int(copies[:, 2].max()))


class _PinnedStaging:
    """Staging in pinned memory. Pieces are gathered on the device first, so one DMA moves them and SMs stay free."""

    def __init__(self, tensor: torch.Tensor, copier: Copier) -> None:
        self._tensor = tensor
        self._copier = copier
        # Allocated on the side stream: a block cached from another stream may still be in use by queued kernels.
        with self._copier.on_side_stream():
            self._mirror = torch.empty(STAGING_BYTES, dtype=torch.uint8, device=tensor.device)
            self._pinned = torch.empty(STAGING_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
        self.buffer: memoryview = self._pinned.numpy().data

    def download(self, copies: Copies) -> None:
        used_bytes = int((copies[:, 1] + copies[:, 2]).max())
        with self._copier.on_side_stream():
            self._copier.copy(self._tensor, self._mirror, copies)
            self._pinned[:used_bytes].copy_(self._mirror[:used_bytes], non_blocking=True)

    def upload(self, copies: Copies) -> None:
        used_bytes = int((copies[:, 0] + copies[:, 2]).max())
        with self._copier.on_side_stream():
            self._mirror[:used_bytes].copy_(self._pinned[:used_bytes], non_blocking=True)
            self._copier.copy(self._mirror, self._tensor, copies)

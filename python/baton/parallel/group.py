"""Collectives over a set of ranks. A group of one needs no process group, and does nothing."""

import torch
import torch.distributed as dist
from torch import Tensor

# Into one tensor, which NCCL fills with no copy for each rank. Later versions of torch rename it.
_gather_into = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class Group:
    def __init__(self, handle: dist.ProcessGroup | None = None) -> None:
        self.handle = handle
        self.rank = 0 if handle is None else handle.rank()
        self.size = 1 if handle is None else handle.size()

    def sum(self, x: Tensor) -> Tensor:
        """Overwrites `x`."""
        if self.handle is not None and x.numel():
            dist.all_reduce(x, group=self.handle)
        return x

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's `x`, stacked."""
        if self.handle is None:
            return x[None]
        stacked = x.new_empty((self.size, *x.shape))
        if x.numel():
            _gather_into(stacked.view(-1), x.contiguous().view(-1), group=self.handle)
        return stacked

    def least(self, number: int, device: torch.device) -> int:
        """Waits for the device."""
        if self.handle is None:
            return number
        return int(self.gather(torch.tensor([number], dtype=torch.int64, device=device)).min())

    def gather_bytes(self, data: bytes, device: torch.device) -> list[bytes]:
        """Every rank's. Waits for the device."""
        if self.handle is None:
            return [data]
        sizes = self.gather(torch.tensor([len(data)], device=device)).flatten().tolist()
        padded = torch.frombuffer(bytearray(data.ljust(max(sizes))), dtype=torch.uint8).to(device)
        return [row[:size].tobytes() for row, size in zip(self.gather(padded).cpu().numpy(), sizes, strict=True)]

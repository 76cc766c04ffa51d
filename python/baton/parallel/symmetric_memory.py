"""All-reduces over torch's symmetric memory, in which each rank reads the others' buffers through NVLink.

Both kernels add in the order of the ranks, so every rank gets the same bits in every run. They wait for all ranks
before they read and before they end, so one buffer serves all calls on a stream. That wait has no timeout. They are
launched without PDL, so they start only after the kernel before them has ended.

Two kinds of torch's kernels are left out. The multimem ones add in the switch, in no fixed order. And
`one_shot_all_reduce_copy` signals to the other ranks without waiting until all threads of a block have copied.
"""

import os
from collections.abc import Sequence
from datetime import timedelta
from itertools import permutations

import torch
import torch.distributed as dist
from torch import Tensor

# What torch has compiled both kernels for.
GROUP_SIZES = 2, 4, 8
DTYPES = torch.bfloat16, torch.float32
VECTOR_BYTES = 16

_RENDEZVOUS_TIMEOUT = timedelta(seconds=30)


def have_nvlink(gpus: Sequence[int]) -> bool:
    """Whether NVLink joins every two of these GPUs. The kernels signal with atomics, which PCIe does not carry."""
    try:
        detect = torch._C._distributed_c10d._detect_dma_connectivity  # type: ignore[attr-defined]
        links = detect(torch._C._autograd.DeviceType.CUDA, "nvlink").matrix
    except (AttributeError, RuntimeError):  # this build of torch cannot tell
        return False
    return all(links[one][other] for one, other in permutations(gpus, 2))


class SymmetricBuffer:
    """A rank's buffer in symmetric memory. Every rank of the group must `allocate` before any calls `rendezvous`."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self._group_name = group, group.group_name

    def allocate(self, size_bytes: int, dtype: torch.dtype, device: torch.device) -> None:
        from torch.distributed import _symmetric_memory

        os.environ.setdefault("TORCH_SYMM_MEM_DISABLE_MULTICAST", "1")  # only the multimem kernels need it
        os.environ.setdefault("TORCH_SYMMMEM_IMPLICIT_POOL", "0")  # one lasting buffer needs no caching allocator
        self._buffer = _symmetric_memory.empty(size_bytes // dtype.itemsize, dtype=dtype, device=device)

    def rendezvous(self) -> None:
        """Maps the other ranks' buffers. If one rank fails in this, the others soon stop waiting for it."""
        from torch.distributed import _symmetric_memory

        store = self._group.get_group_store()
        usual = store.timeout  # type: ignore[attr-defined]
        store.set_timeout(_RENDEZVOUS_TIMEOUT)
        try:
            _symmetric_memory.rendezvous(self._buffer, self._group)
        finally:
            store.set_timeout(usual)

    def one_shot(self, x: Tensor) -> Tensor:
        """An all-reduce in which each rank adds up all of every buffer."""
        torch.ops.symm_mem.one_shot_all_reduce_out(self._stage(x), "sum", self._group_name, out := x.new_empty(x.shape))
        return out

    def two_shot(self, x: Tensor) -> Tensor:
        """An all-reduce in which each rank adds up a slice, and then reads the others' sums."""
        torch.ops.symm_mem.two_shot_all_reduce_out(self._stage(x), "sum", self._group_name, out := x.new_empty(x.shape))
        return out

    def _stage(self, x: Tensor) -> Tensor:
        return self._buffer[: x.numel()].view(x.shape).copy_(x)

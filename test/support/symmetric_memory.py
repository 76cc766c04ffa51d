"""A double of the compiled half of torch's symmetric memory, over gloo. Torch's Python and schemas are the real ones.

It refuses what `CUDASymmetricMemoryOps.cu` does, and meets the other ranks in the group's store as the rendezvous does.
"""

from collections import Counter
from functools import cache, partial, reduce

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _resolve_process_group

_groups = {}  # by a buffer's address, the name of the group that has mapped it, or None
_meetings = Counter()
_library = torch.library.Library("symm_mem", "IMPL")


def observe(call, tensor):
    """Is told of each call, with its buffer or its result. Tests replace it, to count calls and to plant faults."""


class SymmetricMemory:
    """A stand-in for the class `_SymmetricMemory`."""

    @staticmethod
    def empty_strided_p2p(size, stride, dtype, device):
        buffer = torch.empty_strided(size, stride, dtype=dtype, device=device).fill_(torch.nan)
        observe("allocate", buffer)
        _groups[buffer.data_ptr()] = None
        return buffer

    @staticmethod
    def rendezvous(tensor, group_name):
        group = _resolve_process_group(group_name)
        _meetings[group] += 1
        keys = [f"symmetric/{_meetings[group]}/{rank}" for rank in range(group.size())]
        observe("rendezvous", tensor)
        group.get_group_store().set(keys[group.rank()], str(tensor.nbytes))
        assert len(set(group.get_group_store().multi_get(keys))) == 1, "the buffers differ in size"
        assert tensor.data_ptr() in _groups
        _groups[tensor.data_ptr()] = group_name


def _all_reduce(kernel, buffer, operation, group_name, out):
    group = _resolve_process_group(group_name)
    assert _groups.get(buffer.untyped_storage().data_ptr()) == group_name, "it is not in symmetric memory"
    assert operation == "sum" and buffer.dtype == out.dtype in (torch.bfloat16, torch.float32)
    assert buffer.is_contiguous() and out.is_contiguous() and buffer.shape == out.shape
    assert buffer.nbytes % 4 == 0 and out.storage_offset() * out.itemsize % 16 == 0
    assert kernel == "one_shot" or group.size() in (2, 4, 8)
    terms = [torch.empty_like(buffer) for _ in range(group.size())]
    dist.all_gather(terms, buffer, group=group)
    out.copy_(reduce(torch.add, terms))
    buffer.fill_(torch.nan)  # the two-shot kernel leaves a slice of the sum there
    observe(kernel, out)
    return out


@cache
def install(module):
    """Takes the module `torch.distributed._symmetric_memory`."""
    module._SymmetricMemory = SymmetricMemory
    for kernel in ("one_shot", "two_shot"):
        _library.impl(f"{kernel}_all_reduce_out", partial(_all_reduce, kernel), "CPU")
        _library.impl(f"{kernel}_all_reduce_out", lambda buffer, operation, group_name, out: out, "Meta")

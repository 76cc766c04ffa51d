"""What the kernels that fill the cache share."""

import triton.language as tl

from baton_kernel.launch import jit
from baton_kernel.to_fp8 import to_e4m3


@jit()
def store_in_cache(target: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    if target.dtype.element_ty == tl.float8e4nv:
        values = to_e4m3(values)
    tl.store(target, values, mask)


@jit()
def slot_offset(slot: tl.tensor, block_stride: tl.tensor, slot_stride: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    wide = slot.to(tl.int64)
    return wide // PAGE_SIZE * block_stride + wide % PAGE_SIZE * slot_stride

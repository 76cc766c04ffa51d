"""Reading and writing a cache that may be FP8."""

import triton.language as tl

from baton_kernel.launch import jit
from baton_kernel.to_fp8 import to_e4m3


@jit()
def load_cached(source: tl.tensor, mask: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    values = tl.load(source, mask, other=0.0)
    if values.dtype == tl.float8e4nv and dtype == tl.bfloat16:
        # The direct cast ends in a conversion that runs at a quarter of this one's rate, too slow for the memory.
        values = values.to(tl.float16).to(tl.float32)
    return values.to(dtype)


@jit()
def store_in_cache(target: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    if target.dtype.element_ty == tl.float8e4nv:
        values = to_e4m3(values)
    tl.store(target, values, mask)


@jit()
def slot_offset(slot: tl.tensor, block_stride: tl.tensor, slot_stride: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    wide = slot.to(tl.int64)
    return wide // PAGE_SIZE * block_stride + wide % PAGE_SIZE * slot_stride

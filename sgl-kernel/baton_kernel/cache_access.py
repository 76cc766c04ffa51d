"""KV cache loads and stores inside a kernel. An FP8 cache must be passed as its `kernel_view`."""

import triton.language as tl

from baton_kernel.fp8_casts import to_fp8, to_fp16, widen
from baton_kernel.launch import jit


@jit()
def load_cached(source: tl.tensor, mask: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    values = tl.load(source, mask, other=0.0)
    if values.dtype.primitive_bitwidth == 8:
        values = to_fp16(values) if dtype == tl.float16 else widen(values)
    return values.to(dtype)


@jit()
def store_in_cache(target: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    if target.dtype.element_ty.primitive_bitwidth == 8:
        values = to_fp8(values, target.dtype.element_ty)
    tl.store(target, values, mask)


@jit()
def slot_offset(slot: tl.tensor, block_stride: tl.tensor, slot_stride: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    wide = slot.to(tl.int64)
    return wide // PAGE_SIZE * block_stride + wide % PAGE_SIZE * slot_stride

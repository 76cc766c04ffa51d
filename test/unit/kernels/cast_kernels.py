"""Kernels around the device functions `to_fp8` and `to_fp16`."""

import torch
import triton
import triton.language as tl

from baton_kernel.fp8_casts import kernel_view, to_fp8, to_fp16

BLOCK = 8192


def round_to_fp8(x, dtype):
    out = torch.empty_like(x, dtype=dtype)
    _round[(len(x) // BLOCK,)](x, kernel_view(out), BLOCK)
    return out


def widen_to_fp16(x):
    out = torch.empty_like(x, dtype=torch.float16)
    _widen[(1,)](kernel_view(x), out, len(x))
    return out


@triton.jit
def _round(x, out, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, to_fp8(tl.load(x + index), out.dtype.element_ty))


@triton.jit
def _widen(x, out, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    tl.store(out + index, to_fp16(tl.load(x + index)))

"""A kernel around the device function `to_e4m3`."""

import torch
import triton
import triton.language as tl

from baton_kernel.to_fp8 import to_e4m3

BLOCK = 8192


def round_to_e4m3(x):
    out = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    _round[(len(x) // BLOCK,)](x, out, BLOCK)
    return out


@triton.jit
def _round(x, out, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, to_e4m3(tl.load(x + index)))

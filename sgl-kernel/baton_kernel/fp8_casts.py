"""Conversions to and from FP8 inside a kernel.

Where a device has no float8_e4m3fn arithmetic, as on sm_80, whose compiler does not even know the type, kernels get
such tensors as uint8 and convert them with integer operations.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernel import fp8
from baton_kernel.launch import jit
from baton_kernel.limits import limits_of

# The interpreter's own cast is wrong for a few values in every hundred.
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_E4M3_MAX = tl.constexpr(fp8.E4M3_MAX)
_FNUZ_MAX = tl.constexpr(torch.finfo(torch.float8_e4m3fnuz).max)
_MIN_PEAK = tl.constexpr(fp8.MIN_PEAK)


def is_native_fp8(tensor: Tensor) -> bool:
    """Whether the tensor's device has arithmetic in the tensor's FP8 type."""
    limits = limits_of(tensor.device)
    return limits.has_fp8_arithmetic and tensor.dtype == limits.fp8_dtype


def kernel_view(tensor: Tensor) -> Tensor:
    """The view of a tensor to pass to a kernel: uint8 for FP8 that is not native, and otherwise the tensor itself."""
    return tensor.view(torch.uint8) if tensor.dtype == torch.float8_e4m3fn and not is_native_fp8(tensor) else tensor


@jit()
def to_fp16(x: tl.tensor) -> tl.tensor:
    """Converts FP8 to fp16, which is exact for every value."""
    if x.dtype == tl.uint8:
        # Shifted into the fields of an fp16, the bits stand for 2**-8 times the value, subnormals too.
        bits = (x.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
        # Only NaN carries into the exponent's top bit, which makes it a NaN of fp16.
        bits |= (bits + 0x80) & 0x4000
        wide = bits.to(tl.float16, bitcast=True) * 256.0
    else:
        wide = x.to(tl.float16)
    return wide


@jit()
def widen(x: tl.tensor) -> tl.tensor:
    """Converts FP8 to fp32 through fp16: the direct cast from FP8 to bf16 can barely keep up with the memory."""
    return to_fp16(x).to(tl.float32)


@jit()
def to_fp8(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds to the nearest value, ties to even. Larger magnitudes, inf too, become the largest, and NaN stays NaN."""
    if _INTERPRETED or dtype == tl.uint8:
        rounded = _round_in_integers(x.to(tl.float32), dtype == tl.float8e4b8).to(dtype, bitcast=True)
    else:
        rounded = x.to(tl.float32).to(dtype)
    return rounded


@jit()
def quantize_rows(x: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the FP8 values of a 2-D fp32 tile and a scale for each row, bit for bit as `fp8.quantize` does."""
    largest: tl.constexpr = _FNUZ_MAX if dtype == tl.float8e4b8 else _E4M3_MAX
    scales = tl.maximum(tl.max(tl.abs(x), 1), _MIN_PEAK) * (1 / largest)
    return to_fp8(x * tl.div_rn(1.0, scales)[:, None], dtype), scales


@jit()
def _round_in_integers(x: tl.tensor, FNUZ: tl.constexpr) -> tl.tensor:
    # A code of e4m3fnuz stands for half of what it does in e4m3fn.
    magnitude = 2 * tl.minimum(tl.abs(x), _FNUZ_MAX) if FNUZ else tl.minimum(tl.abs(x), _E4M3_MAX)
    bits = magnitude.to(tl.int32, bitcast=True)
    # Drops 20 of fp32's 23 mantissa bits, and moves the exponent's bias from 127 to 7.
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # At 2**14 the steps of fp32 are those of the subnormals, 2**-9, so the sum does the rounding.
    subnormal = (magnitude + 2.0**14).to(tl.int32, bitcast=True) & 0xF
    code = tl.where(magnitude < 2.0**-6, subnormal, normal)
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    if FNUZ:  # Its NaN is where the negative zero would be.
        sign = tl.where(code == 0, 0, sign)
    return tl.where(x != x, 0x80 if FNUZ else 0x7F, code | sign).to(tl.uint8)

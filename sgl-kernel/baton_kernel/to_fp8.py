"""Rounding to FP8 inside a kernel."""

import triton
import triton.language as tl

from baton_kernel import fp8
from baton_kernel.launch import jit

# The interpreter's own cast is wrong for a few values in every hundred.
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_E4M3_MAX = tl.constexpr(fp8.E4M3_MAX)
_LEAST_PEAK = tl.constexpr(fp8.LEAST_PEAK)


@jit()
def to_e4m3(x: tl.tensor) -> tl.tensor:
    """Rounds to the nearest e4m3, ties to even. Magnitudes above 448, inf too, become 448, and NaN stays NaN."""
    return _round_in_integers(x.to(tl.float32)) if _INTERPRETED else x.to(tl.float32).to(tl.float8e4nv)


@jit()
def quantize_rows(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the e4m3 values of a 2-D fp32 tile and a scale for each row, bit for bit as `fp8.quantize` does."""
    scales = tl.maximum(tl.max(tl.abs(x), 1), _LEAST_PEAK) * (1 / _E4M3_MAX)
    return to_e4m3(x * tl.div_rn(1.0, scales)[:, None]), scales


@jit()
def _round_in_integers(x: tl.tensor) -> tl.tensor:
    magnitude = tl.minimum(tl.abs(x), _E4M3_MAX)
    bits = magnitude.to(tl.int32, bitcast=True)
    # Drops 20 of fp32's 23 mantissa bits, and moves the exponent's bias from 127 to 7.
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # At 2**14 the steps of fp32 are those of the subnormals, 2**-9, so the sum does the rounding.
    subnormal = (magnitude + 2.0**14).to(tl.int32, bitcast=True) & 0xF
    code = tl.where(x != x, 0x7F, tl.where(magnitude < 2.0**-6, subnormal, normal))
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (code | sign).to(tl.uint8).to(tl.float8e4nv, bitcast=True)

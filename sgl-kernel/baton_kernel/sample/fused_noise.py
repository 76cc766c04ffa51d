"""The keyed Gumbel noise of `noise.py`, in Triton."""

import triton.language as tl

from baton_kernel.launch import jit
from baton_kernel.sample import noise

_POSITION_STEP = tl.constexpr(noise.POSITION_STEP % 2**64)
_MIX64_FIRST = tl.constexpr(noise.MIX64_FIRST % 2**64)
_MIX64_SECOND = tl.constexpr(noise.MIX64_SECOND % 2**64)
_MIX32_FIRST = tl.constexpr(noise.MIX32_FIRST % 2**32)
_MIX32_SECOND = tl.constexpr(noise.MIX32_SECOND % 2**32)
_UNIFORM_STEP = tl.constexpr(noise.UNIFORM_STEP)


@jit()
def noise_bits(key: tl.tensor, position: tl.tensor, token: tl.tensor) -> tl.tensor:
    state = _mix64(_mix64(key.to(tl.uint64)) + (position + 1).to(tl.uint64) * _POSITION_STEP)
    keyed = (_mix32(token.to(tl.uint32)) ^ state.to(tl.uint32)) * ((state >> 32).to(tl.uint32) | 1)
    return (_mix32(keyed) & 0x7FFFFFFF).to(tl.int32)


@jit()
def gumbel(bits: tl.tensor) -> tl.tensor:
    uniform = (bits.to(tl.float32) + 0.5) * _UNIFORM_STEP
    # Triton has no portable log1p, so its series stands in where 1 - uniform would lose the low bits.
    series = uniform * (1.0 + uniform * (0.5 + uniform * (1.0 / 3.0)))
    return -tl.log(tl.where(uniform < 1.0 / 64.0, series, -tl.log(1.0 - uniform)))


@jit()
def _mix64(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 30)) * _MIX64_FIRST
    x = (x ^ (x >> 27)) * _MIX64_SECOND
    return x ^ (x >> 31)


@jit()
def _mix32(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * _MIX32_FIRST
    x = (x ^ (x >> 13)) * _MIX32_SECOND
    return x ^ (x >> 16)

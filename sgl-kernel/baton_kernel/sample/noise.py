"""Keyed Gumbel noise: a pure function of (key, position, token id), whose bits the fused kernel reproduces.

Key and position are mixed into 64 bits once a row. Only 32-bit arithmetic is done for each token, which is several
times cheaper on both CPU and GPU.
"""

import torch
from torch import Tensor

# The multipliers and shifts are the published ones of SplitMix64 and of MurmurHash3's finaliser. They are written as
# signed numbers because torch has no unsigned arithmetic.
POSITION_STEP = 0x9E3779B97F4A7C15 - 2**64
MIX64_FIRST = 0xBF58476D1CE4E5B9 - 2**64
MIX64_SECOND = 0x94D049BB133111EB - 2**64
MIX32_FIRST = 0x85EBCA6B - 2**32
MIX32_SECOND = 0xC2B2AE35 - 2**32

# Just under 2**-31, so that the largest 31 bits, which fp32 rounds up to 2**31, still give a uniform below 1.
UNIFORM_STEP = (1 - 2**-24) * 2**-31


def noise_bits(keys: Tensor, positions: Tensor, vocab_size: int) -> Tensor:
    """Returns 31 random bits for each token, as int32 [batch, vocab_size]."""
    state = _mix64(_mix64(keys.clone()) + (positions + 1) * POSITION_STEP)[:, None]
    tokens = _mix32(torch.arange(vocab_size, dtype=torch.int32, device=keys.device))
    keyed = (tokens ^ state.int()).mul_((state >> 32).int() | 1)
    return _mix32(keyed).bitwise_and_(2**31 - 1)


def gumbel(bits: Tensor) -> Tensor:
    # An unlikely token wins only on extreme noise, so that tail comes from uniforms near 0, where fp32 is finest.
    uniform = bits.float().add_(0.5).mul_(UNIFORM_STEP)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _mix64(x: Tensor) -> Tensor:
    x = _fold(x, 30).mul_(MIX64_FIRST)
    x = _fold(x, 27).mul_(MIX64_SECOND)
    return _fold(x, 31)


def _mix32(x: Tensor) -> Tensor:
    x = _fold(x, 16).mul_(MIX32_FIRST)
    x = _fold(x, 13).mul_(MIX32_SECOND)
    return _fold(x, 16)


def _fold(x: Tensor, shift: int) -> Tensor:
    """Does `x ^= x >> shift` as if `x` were unsigned."""
    kept_bits = 8 * x.element_size() - shift
    return x.bitwise_xor_((x >> shift).bitwise_and_((1 << kept_bits) - 1))

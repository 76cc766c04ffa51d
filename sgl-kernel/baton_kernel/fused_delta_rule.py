"""Device functions that prepare the inputs of both gated delta rule kernels."""

import triton.language as tl

from baton_kernel.delta_runs.reference import NORM_EPS
from baton_kernel.fused_norm import inverse_root
from baton_kernel.launch import jit

_NORM_EPS = tl.constexpr(NORM_EPS)


@jit()
def head_columns(
    head: tl.tensor, KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where a value head's q, k and v start in a row of `qkv`."""
    q_column = head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM
    return q_column, q_column + KEY_HEADS * KEY_DIM, 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM


@jit()
def inverse_lengths(x: tl.tensor) -> tl.tensor:
    """The factor that L2-normalises each row of `x`."""
    wide = x.to(tl.float32)
    return inverse_root(tl.sum(wide * wide, -1) + _NORM_EPS)


@jit()
def gates(a: tl.tensor, b: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The logarithm of the decay, and beta."""
    return -tl.exp(a_log) * _softplus(a.to(tl.float32) + dt_bias), tl.sigmoid(b.to(tl.float32))


@jit()
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    rounded = 1.0 + small
    # The last term restores what that sum rounded away, which is the whole of a very weak decay.
    return tl.maximum(x, 0.0) + tl.log(rounded) + (small - (rounded - 1.0)) / rounded

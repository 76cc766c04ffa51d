"""The chunked gated delta rule for prefill, in torch."""

import torch
from torch import Tensor

from baton_kernel.delta_runs.reference import (
    gates,
    locate_matrices,
    read_matrices,
    split_heads,
    value_shape,
    write_matrices,
)

_CHUNK = 64
# Smaller decays are lost in rounding anyway, and their products would be denormal, which a CPU handles slowly.
_MIN_LOG_DECAY = -30.0


def delta_prefill(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    pool: Tensor,
    table: Tensor,
    offsets: Tensor,
    rows: Tensor,
    key_heads: int,
    key_dim: int,
    query_starts: Tensor,
    longest: int,
    out: Tensor | None = None,
) -> Tensor:
    """`delta_runs` for each token of each sequence in turn. Returns `out` [tokens, value_heads, value_dim].

    Sequence b is the tokens from `query_starts[b]` up to `query_starts[b + 1]`, at most `longest` of them, and the
    sequences cover `qkv`. The state is rounded to the pool's type only once, at the end.
    """
    value_heads, value_dim = value_shape(qkv, a, key_heads, key_dim)
    live, lines_of_live = locate_matrices(pool, table, offsets, rows, key_dim, value_dim)
    out = qkv.new_zeros((len(qkv), value_heads, value_dim)) if out is None else out.zero_()
    for start, stop, lines in zip(
        query_starts[live].tolist(), query_starts[live + 1].tolist(), lines_of_live, strict=True
    ):
        state = read_matrices(pool, lines, key_dim)
        for first in range(start, stop, _CHUNK):
            chunk = slice(first, min(first + _CHUNK, stop))
            inputs = (
                *split_heads(qkv[chunk], key_heads, key_dim, value_heads),
                *gates(a[chunk], b[chunk], a_log, dt_bias),
            )
            out[chunk] = _advance(state, *(tensor.transpose(0, 1) for tensor in inputs)).transpose(0, 1)
        write_matrices(pool, lines, state)
    return out


def _advance(state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    """Moves `state` over one chunk and returns the chunk's output. Inputs are [heads, tokens, ...].

    Each token adds outer(correction, k) to the state. Its correction depends linearly on those before it, so one
    triangular system gives them all.
    """
    # After a strong decay, fp32 would lose the weak ones in the differences of this sum.
    elapsed = log_decay.double().cumsum(1)[..., None]
    since_start, between = _decay(elapsed), _decay(elapsed - elapsed.mT).tril()
    beta = beta[..., None]

    errors = v - since_start * (k @ state.mT)
    corrections = torch.linalg.solve_triangular(
        beta * between * (k @ k.mT), beta * errors, upper=False, unitriangular=True
    )
    out: Tensor = since_start * (q @ state.mT) + (between * (q @ k.mT)) @ corrections
    state.mul_(since_start[:, -1:]).baddbmm_(corrections.mT * between[:, -1:], k)
    return out


def _decay(logarithm: Tensor) -> Tensor:
    return logarithm.float().clamp(_MIN_LOG_DECAY, 0).exp() * (logarithm > _MIN_LOG_DECAY)

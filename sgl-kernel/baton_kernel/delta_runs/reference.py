"""The recurrent gated delta rule for decode and draft verification, in torch."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from baton_kernel.add_rms_norm.reference import inverse_root
from baton_kernel.paged_state import locate
from baton_kernel.runs import find_runs

NORM_EPS = 1e-6


def delta_runs(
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
    longest: int,
    keeps_all: bool,
    out: Tensor | None = None,
) -> Tensor:
    """The gated delta rule for `runs`, a token at a time. Returns `out` [tokens, value_heads, value_dim].

    A row of `qkv` is all query heads, all key heads, then all value heads; consecutive value heads share a query and a
    key. `a` and `b` [tokens, value_heads] are the raw projections behind the decay and beta, and `a_log` and `dt_bias`
    [value_heads] are fp32. With q and k of unit length, a head's matrix S [value_dim, key_dim] moves on as

        S *= exp(-exp(a_log) * softplus(a + dt_bias))
        S += outer(sigmoid(b) * (v - S @ k), k)

    and the output is `S @ q / sqrt(key_dim)`. Head h's matrix starts at element `offsets[h]` of the state (see
    `paged_state`). The offsets and the size of a block are multiples of `key_dim`. `pool` may have any float type.
    S is rounded to it after every token, so that no result depends on how the tokens are cut into runs.
    If `out` is given, it is contiguous.
    """
    value_heads, value_dim = value_shape(qkv, a, key_heads, key_dim)
    run_rows, starts = find_runs(rows)
    # With the longest first, the runs that go on are always a slice of the states.
    lengths, order = starts.diff().sort(descending=True, stable=True)
    live, lines = locate_matrices(pool, table, offsets, run_rows[order], key_dim, value_dim)
    firsts, lengths = starts[order[live]], lengths[live]
    going = [*(lengths > torch.arange(longest, device=rows.device)[:, None]).sum(1).tolist(), 0]

    out = qkv.new_zeros((len(qkv), value_heads, value_dim)) if out is None else out.zero_()
    state = read_matrices(pool, lines, key_dim)
    for step in range(going.index(0)):
        tokens, state = firsts[: going[step]] + step, state[: going[step]]
        if step:
            state = state.to(pool.dtype).float()
        q, k, v = split_heads(qkv[tokens], key_heads, key_dim, value_heads)
        out[tokens] = _advance(state, q, k, v, *gates(a[tokens], b[tokens], a_log, dt_bias)).to(out.dtype)
        if keeps_all or not step:
            kept = slice(going[step + 1] if keeps_all else 0, going[step])
            write_matrices(pool, lines[kept], state[kept])
    return out


def _advance(state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    """Moves `state` on by one token, in place, and returns that token's output."""
    state.mul_(log_decay.exp()[..., None, None])
    correction = beta[..., None, None] * (v[..., None, :] - k[..., None, :] @ state.mT)
    state.addcmul_(correction.mT, k[..., None, :])
    return (q[..., None, :] @ state.mT).squeeze(-2)


def value_shape(qkv: Tensor, a: Tensor, key_heads: int, key_dim: int) -> tuple[int, int]:
    """The number of value heads and their size."""
    return a.shape[1], (qkv.shape[1] - 2 * key_heads * key_dim) // a.shape[1]


def split_heads(qkv: Tensor, key_heads: int, key_dim: int, value_heads: int) -> tuple[Tensor, Tensor, Tensor]:
    """Scaled unit queries, unit keys and values, each [tokens, value_heads, dim] in fp32."""
    wide, qk_width = qkv.float(), 2 * key_heads * key_dim
    qk = torch.unflatten(wide[:, :qk_width], 1, (2, key_heads, key_dim))
    unit = qk * inverse_root(qk.square().sum(-1, keepdim=True) + NORM_EPS)
    q, k = unit.repeat_interleave(value_heads // key_heads, dim=2).unbind(1)
    return q * key_dim**-0.5, k, torch.unflatten(wide[:, qk_width:], 1, (value_heads, -1))


def gates(a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    """The logarithm of the decay, and beta."""
    return -a_log.exp() * softplus(a.float() + dt_bias), b.float().sigmoid()


def locate_matrices(
    pool: Tensor, table: Tensor, offsets: Tensor, rows: Tensor, key_dim: int, value_dim: int
) -> tuple[Tensor, Tensor]:
    """The live sequences, and their places [sequences, value_heads, value_dim] among the pool's lines of `key_dim`."""
    logical = offsets[:, None] // key_dim + torch.arange(value_dim, device=pool.device)
    live, lines = locate(table, rows, logical.flatten(), pool.shape[1] // key_dim)
    return live, torch.unflatten(lines, 1, logical.shape)


def read_matrices(pool: Tensor, lines: Tensor, key_dim: int) -> Tensor:
    return pool.view(-1, key_dim).index_select(0, lines.flatten()).view(*lines.shape, key_dim).float()


def write_matrices(pool: Tensor, lines: Tensor, state: Tensor) -> None:
    pool.view(-1, state.shape[-1]).index_copy_(0, lines.flatten(), state.flatten(0, -2).to(pool.dtype))

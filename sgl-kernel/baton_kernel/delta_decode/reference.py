from torch import Tensor

from baton_kernel.delta_runs.reference import delta_runs


def delta_decode(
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
) -> Tensor:
    """`delta_runs` for sequences of one token."""
    return delta_runs(qkv, a, b, a_log, dt_bias, pool, table, offsets, rows, key_heads, key_dim, 1, True)

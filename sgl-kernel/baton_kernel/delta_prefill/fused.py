"""The chunked gated delta rule for prefill, in Triton.

`fused_chunks` solves all chunks at once, and `fused_scan` walks through them. No chunk's state goes to memory, and q
and k are read as they are, with their norms folded into per-token factors.
"""

import torch
from torch import Tensor

from baton_kernel.delta_prefill.fused_chunks import FACTORS, solve_chunks
from baton_kernel.delta_prefill.fused_scan import scan_chunks
from baton_kernel.delta_runs.reference import value_shape
from baton_kernel.launch import cdiv, next_power_of_2
from baton_kernel.online_softmax import MIN_DOT_SIZE
from baton_kernel.query_tiles import count_tiles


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
) -> Tensor:
    tokens, batch = qkv.shape[0], rows.shape[0]
    value_heads, value_dim = value_shape(qkv, a, key_heads, key_dim)
    block_key = max(MIN_DOT_SIZE, next_power_of_2(key_dim))
    # Half types use the 64 rows of one wgmma. Exact fp32 GEMMs hold their operands in registers.
    chunk, block_value, warps, stages = (32, 32, 8, 1) if qkv.element_size() == 4 else (64, 64, 4, 3)
    sizes = {
        "QKV_STRIDE": qkv.stride(0),
        "KEY_HEADS": key_heads,
        "VALUE_HEADS": value_heads,
        "KEY_DIM": key_dim,
        "VALUE_DIM": value_dim,
        "BLOCK_KEY": block_key,
        "CHUNK": chunk,
        "num_warps": warps,
    }

    slots = count_tiles(tokens, batch, chunk)
    solvers, scores = qkv.new_empty((2, tokens, value_heads, chunk))
    factors = qkv.new_empty((slots, value_heads, FACTORS.value, chunk), dtype=torch.float32)
    solve_chunks[(slots * value_heads,)](
        qkv, a, b, a_log, dt_bias, query_starts, solvers, scores, factors,
        batch, a.stride(0), b.stride(0), **sizes,
    )  # fmt: skip

    out = qkv.new_empty((tokens, value_heads, value_dim))
    scan_chunks[lambda tile: (cdiv(value_dim, tile["BLOCK_VALUE"]), value_heads, batch)](
        qkv, solvers, scores, factors, pool, table, offsets, rows, query_starts, out, table.stride(0),
        BLOCK_ELEMENTS=pool.shape[1], BLOCK_VALUE=block_value, STAGES=stages, **sizes,
    )  # fmt: skip
    return out

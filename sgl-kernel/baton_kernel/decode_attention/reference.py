"""GQA decode attention over a paged KV cache, in torch."""

import torch
from torch import Tensor

from baton_kernel.prefill_attention.reference import prefill_attention


def decode_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: Tensor,
    rows: Tensor,
    lengths: Tensor,
    scale: float,
    window: int | None = None,
    firsts: Tensor | None = None,
    out: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`prefill_attention` for one query a sequence: `q` is [batch, heads, dim]."""
    query_starts = torch.arange(len(q) + 1, device=q.device)
    return prefill_attention(q, k_cache, v_cache, table, rows, lengths, query_starts, scale, window, firsts, out, sinks)

"""GQA prefill attention over a paged KV cache, in torch. It is written to be read, one sequence at a time."""

import torch
from torch import Tensor


def prefill_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: Tensor,
    rows: Tensor,
    lengths: Tensor,
    query_starts: Tensor,
    scale: float,
    window: int | None = None,
    firsts: Tensor | None = None,
    out: Tensor | None = None,
    sinks: Tensor | None = None,
    block: int = 1,
) -> Tensor:
    """Causal attention of `q` [tokens, heads, dim] over a paged cache that already holds the new tokens.

    Sequence b has `lengths[b]` tokens in the blocks `table[rows[b]]`. Its queries are
    `q[query_starts[b]:query_starts[b + 1]]`, and stand at its last positions.
    With a `window`, each sees only that many positions, its own included. With `firsts`, none sees a position before
    `firsts[b]`, which is not after the first query. Slots and table entries that no query sees may hold anything.
    The result goes into `out` if that is given, which must be contiguous. `sinks` are fp32 logits, one for each head,
    which join the softmax without a value. With a `block`, which excludes a window, each query also sees the later
    positions up to the next multiple of that.
    """
    out = q.new_empty(q.shape) if out is None else out
    starts = query_starts.tolist()
    for sequence, (row, length) in enumerate(zip(rows.tolist(), lengths.tolist(), strict=True)):
        start, stop, first = starts[sequence], starts[sequence + 1], 0 if firsts is None else int(firsts[sequence])
        reach, cached = window or length + block, length - (stop - start)
        positions = torch.arange(max(first, cached - reach + 1), length, device=q.device)
        keys, values = (_gather(cache, table[row], positions, q.shape[1]) for cache in (k_cache, v_cache))
        distances = (torch.arange(cached, length, device=q.device)[:, None] // block + 1) * block - 1 - positions
        scores = torch.einsum("qhd,khd->hqk", q[start:stop].float(), keys) * scale
        scores = scores.masked_fill((distances < 0) | (distances >= reach), -torch.inf)
        weights = scores.softmax(-1)
        if sinks is not None:
            weights *= (scores.logsumexp(-1, keepdim=True) - sinks[:, None, None]).sigmoid()
        out[start:stop] = torch.einsum("hqk,khd->qhd", weights, values)
    return out


def _gather(cache: Tensor, blocks: Tensor, positions: Tensor, q_heads: int) -> Tensor:
    _, kv_heads, page_size, _ = cache.shape
    tokens = cache[blocks[positions // page_size].long(), :, positions % page_size]
    return tokens.float().repeat_interleave(q_heads // kv_heads, dim=1)

"""MLA's MHA path over a chunk of keys, in torch. It is written to be read, and takes one piece at a time."""

import torch
from torch import Tensor


def latent_prefill(
    q: Tensor,
    expanded: Tensor,
    k_rope: Tensor,
    pieces: Tensor,
    queries: int,
    scale: float,
    out: Tensor,
    log_totals: Tensor,
) -> None:
    """Folds a chunk of keys into the causal attention of `q` [tokens, heads, nope + rope].

    The chunk is `expanded` [keys, heads, nope + value], each head's nope key and then its value, and `k_rope`
    [keys, rope], which ends the key of every head. `out` [tokens, heads, value] holds the attention over the keys so
    far, and `log_totals` [tokens, heads] the natural logarithms of its softmax's denominators, in fp32.

    A column of `pieces` [7, count] pairs a run of keys with a run of queries, which no other column has. It holds:
    the queries of the columns before it, its first query, its queries, its first key, its keys, and the positions in
    their sequence of the first query and of the first key, which is no later. `queries` counts those of all columns.
    Where the first key's position is 0, `out` and `log_totals` may hold anything.
    """
    nope_dim = q.shape[2] - k_rope.shape[1]
    for _, first_query, count, first_key, length, query_position, key_position in pieces.T.tolist():
        mine, seen = slice(first_query, first_query + count), slice(first_key, first_key + length)
        keys = torch.cat((expanded[seen, :, :nope_dim], k_rope[seen, None].expand(-1, q.shape[1], -1)), dim=-1)
        scores = torch.einsum("qhd,khd->qhk", q[mine].float(), keys.float()) * scale
        visible = torch.ones(count, length, dtype=torch.bool, device=q.device).tril(query_position - key_position)
        scores = scores.masked_fill(~visible[:, None], -torch.inf)
        result = torch.einsum("qhk,khd->qhd", scores.softmax(-1), expanded[seen, :, nope_dim:].float())
        log_total = scores.logsumexp(-1)
        if key_position:
            result = result.lerp(out[mine].float(), (log_totals[mine] - log_total).sigmoid()[..., None])
            log_total = log_total.logaddexp(log_totals[mine])
        out[mine], log_totals[mine] = result, log_total

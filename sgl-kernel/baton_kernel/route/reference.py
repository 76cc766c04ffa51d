"""MoE top-k routing, in torch."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from baton_kernel.routing import Routing, Scoring

# Sigmoids may all underflow to zero.
TOTAL_EPS = 1e-20
_SCORES: dict[Scoring, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(dim=-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: softplus(logits).sqrt(),
}


def route(
    logits: Tensor, bias: Tensor | None, routing: Routing, shared_gate: Tensor | None = None, live: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the ids (int64) and weights (fp32) [tokens, top_k] of each token's experts, best first.

    `logits` is [tokens, experts]. The fp32 `bias` is added to the scores for choosing, and not for weighting. Ties may
    go either way. A row with NaN or inf in it has meaningless weights, but its ids are distinct and in range.

    A shared expert is one more choice, after those. Its weight is 1, or the sigmoid of `shared_gate` [tokens, 1]. A
    token that is not `live` is padding, and all its ids are -1.
    """
    scores = _SCORES[routing.scoring](logits.float())
    merits = scores if bias is None else scores + bias
    if routing.top_groups < routing.groups:
        merits = _in_best_groups(merits, routing)
    ids = merits.topk(routing.top_k).indices
    weights = scores.gather(1, ids)
    if routing.normalize:
        weights /= weights.sum(dim=-1, keepdim=True) + TOTAL_EPS
    weights *= routing.scale
    if routing.shared:
        ids, weights = pad(ids, (0, 1), value=logits.shape[1]), pad(weights, (0, 1), value=1.0)
    if shared_gate is not None:
        weights[:, -1:] = shared_gate.float().sigmoid()
    return ids if live is None else ids.where(live[:, None], -1), weights


def _in_best_groups(merits: Tensor, routing: Routing) -> Tensor:
    grouped = merits.view(len(merits), routing.groups, merits.shape[1] // routing.groups)
    group_merits = grouped.topk(routing.group_best).values.sum(dim=-1)
    best = group_merits.topk(routing.top_groups).indices
    barred = torch.ones_like(group_merits, dtype=torch.bool).scatter_(1, best, False)
    return grouped.masked_fill(barred[..., None], -torch.inf).flatten(1)

"""The scores of sparse attention's indexer, in torch."""

import torch
from torch import Tensor

from baton_kernel.paged_field import PagedField, Places

_ELEMENTS_AT_ONCE = 1 << 24


def index_scores(q: Tensor, weights: Tensor, places: Places, keys: PagedField) -> Tensor:
    """Returns fp32 [tokens, keys.capacity]: for each key that a token sees, the sum of weight * relu(q . key).

    `q` is [tokens, heads, dim], and `weights` [tokens, heads]. The other scores may hold anything.
    """
    scores, (firsts, stops) = q.new_empty((len(q), keys.capacity), dtype=torch.float32), keys.visible(places)
    for row in torch.unique(places.rows):
        tokens = (places.rows == row).nonzero()[:, 0]
        seen = slice(int(firsts[tokens].min()), int(stops[tokens].max()))
        if seen.start < seen.stop:
            found = keys.read(row[None], torch.arange(seen.start, seen.stop, device=q.device)[None])[0]
            for part in torch.split(tokens, max(1, _ELEMENTS_AT_ONCE // (q.shape[1] * len(found)))):
                scores[part, seen] = (weights[part, None].float() @ (q[part].float() @ found.T).relu_())[:, 0]
    return scores

"""The choice of sparse attention's keys, in torch."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from baton_kernel.paged_field import PagedField, Places


def top_k(scores: Tensor, places: Places, keys: PagedField, count: int) -> Tensor:
    """Returns int32 [tokens, count]: the numbers of the best keys that each token sees, in ascending order, then -1.

    `scores` are as `index_scores` gives them. Among equals the earlier key wins, and NaN counts as infinity.
    """
    firsts, stops = keys.visible(places)
    numbers = torch.arange(width := int(stops.max()), device=scores.device)
    is_seen = (numbers >= firsts[:, None]) & (numbers < stops[:, None])
    ranked = scores[:, :width].nan_to_num(torch.inf, torch.inf).where(is_seen, -torch.inf)
    best = ranked.sort(descending=True, stable=True).indices[:, :count]
    chosen = pad(best.where(is_seen.gather(1, best), width).sort().values, (0, count - best.shape[1]), value=width)
    return chosen.where(chosen < width, -1).int()

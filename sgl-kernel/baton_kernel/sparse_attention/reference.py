"""Sparse attention, in which all heads share each key, and a key's first dimensions are its value. It is in torch."""

from typing import NamedTuple

import torch
from torch import Tensor

from baton_kernel.paged_field import PagedField, Places

_ELEMENTS_AT_ONCE = 1 << 23


class KeySet(NamedTuple):
    """The keys of a field that each token attends to: those chosen, or its latest few, or else all that it sees."""

    field: PagedField
    chosen: Tensor | None = None  # as `top_k` gives them
    window: int | None = None
    # Both or neither: a hot buffer's keys, and what `swap_in` has returned. A key with a slot is read from there.
    hot: Tensor | None = None
    slots: Tensor | None = None

    @property
    def limit(self) -> int:
        """The most keys that a token may have."""
        return self.window or self.field.capacity if self.chosen is None else self.chosen.shape[1]

    def numbers(self, places: Places) -> Tensor:
        """Returns [tokens, keys], with -1 after each token's last."""
        if self.chosen is not None:
            return self.chosen.long()
        firsts, stops = self.field.visible(places)
        firsts = firsts if self.window is None else firsts.maximum(stops - self.window)
        numbers = firsts[:, None] + torch.arange(max(0, int((stops - firsts).max())), device=stops.device)
        return numbers.where(numbers < stops[:, None], -1)

    def read(self, places: Places, numbers: Tensor, part: slice) -> Tensor:
        """Gathers the keys of some of the tokens, as `PagedField.read` does."""
        found = self.field.read(places.rows[part], numbers[part])
        if self.hot is None or self.slots is None:
            return found
        slots = self.slots[part, : numbers.shape[1]].long()
        return found.where(slots[..., None] < 0, self.hot.flatten(0, 1)[slots].float())


def sparse_attention(
    q: Tensor,
    q_rope: Tensor | None,
    places: Places,
    scale: float,
    sinks: Tensor | None,
    keys: KeySet,
    more_keys: KeySet | None = None,
) -> Tensor:
    """Attention of `q` [tokens, heads, dim] over one or two sets of keys, of which the first is never empty.

    `q_rope` meets a key's dimensions after `dim`, if it has any. `sinks` are fp32 logits, one for each head, which
    join the softmax without a value. The result has the shape of `q`.
    """
    sets = [(each, each.numbers(places)) for each in (keys, more_keys) if each is not None]
    out, is_hidden = q.new_empty(q.shape), torch.cat([numbers < 0 for _, numbers in sets], dim=1)
    step = max(1, _ELEMENTS_AT_ONCE // (is_hidden.shape[1] * keys.field.cache.shape[2]))
    for part in (slice(start, start + step) for start in range(0, len(q), step)):
        found = torch.cat([each.read(places, numbers, part) for each, numbers in sets], dim=1)
        queries = q[part] if q_rope is None else torch.cat((q[part], q_rope[part]), dim=2)
        scores = (queries.float() @ found.mT * scale).masked_fill_(is_hidden[part, None], -torch.inf)
        if sinks is not None:
            scores = torch.cat((scores, sinks.expand(len(scores), -1)[..., None]), dim=2)
        out[part] = scores.softmax(2)[..., : found.shape[1]] @ found[..., : q.shape[2]]
    return out

"""A paged cache field, for the kernels that look each token's pages up themselves and so need no plan."""

from typing import NamedTuple

import torch
from torch import Tensor


class Places(NamedTuple):
    """Where a step's tokens are: the row of the block tables and the position of each, as int64."""

    rows: Tensor
    positions: Tensor
    firsts: Tensor | None = None  # the earliest position that each may see, if the cache has gaps

    def take(self, part: slice) -> "Places":
        return Places(self.rows[part], self.positions[part], None if self.firsts is None else self.firsts[part])


class PagedField(NamedTuple):
    """One layer's keys, of which there is one for every `ratio` tokens. A key lies in the page of its last token.

    Keys are numbered along their sequence. Slots and table entries that no token sees may hold anything.
    """

    cache: Tensor  # [blocks, ceil(page_size / ratio), dim], with contiguous blocks
    table: Tensor  # [rows, pages]
    page_size: int
    ratio: int

    @property
    def capacity(self) -> int:
        """The most keys that a sequence may have."""
        return max(1, self.table.shape[1] * self.page_size // self.ratio)

    def visible(self, places: Places) -> tuple[Tensor, Tensor]:
        """The number of the first key that each token sees, and of the one after its last."""
        stops = (places.positions + 1) // self.ratio
        return torch.zeros_like(stops) if places.firsts is None else -(-places.firsts // self.ratio), stops

    def read(self, rows: Tensor, numbers: Tensor) -> Tensor:
        """Gathers fp32 [tokens, keys, dim] for `numbers` [tokens, keys]. A negative number gives zeros."""
        found = self.cache[self._locate(rows[:, None], ((numbers + 1) * self.ratio - 1).clamp(min=0))]
        return found.float().masked_fill_(numbers[..., None] < 0, 0)

    def write(self, places: Places, keys: Tensor) -> None:
        """Stores the rows of `keys` whose tokens are the last of a key. An FP8 cache saturates."""
        ends, largest = (places.positions + 1) % self.ratio == 0, torch.finfo(self.cache.dtype).max
        keys = keys[ends] if self.cache.dtype == keys.dtype else keys[ends].clamp(-largest, largest)
        self.cache[self._locate(places.rows[ends], places.positions[ends])] = keys.to(self.cache.dtype)

    def _locate(self, rows: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self.table[rows, positions // self.page_size].long(), positions % self.page_size // self.ratio

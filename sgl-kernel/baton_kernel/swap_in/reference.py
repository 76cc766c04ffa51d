"""HiSparse's swap-in, which brings the keys that tokens attend to from host memory into hot buffers. It is in torch."""

from typing import NamedTuple

import torch
from torch import Tensor

from baton_kernel.paged_field import Places
from baton_kernel.sparse_attention.reference import KeySet

EMPTY = -1
EMPTY_AGE = 31  # a key's age stops just below it, so empty slots are taken first
MAX_RUN_TOKENS = 17  # enough for a token and its drafts


class HotBuffer(NamedTuple):
    """One layer's copies of the keys that each row has attended to lately. Every tensor is contiguous."""

    keys: Tensor  # [rows, slots, dim]
    numbers: Tensor  # int32 [rows, slots]: the key in each slot, or EMPTY
    ages: Tensor  # int32 [rows, slots]: how many of the row's steps have passed since it was used
    counts: Tensor  # int64 [rows, 2]: hits and misses so far


def swap_in(keys: KeySet, places: Places, buffer: HotBuffer) -> Tensor:
    """Returns int32 [tokens, keys.limit]: the slot of each key that a token attends to, counted over all rows, or -1.

    The set must be chosen or a window, and its field must hold this step's keys already. A row's tokens must lie
    together, in order. What its buffer holds from the first of them on is dropped, since the step has rewritten it.

    A token's misses take the oldest slots that no token of this step uses: among equals the first, and in order. A key
    gets no slot if none is left, if its row has no buffer, or if its token is not among the row's first MAX_RUN_TOKENS.
    """
    wanted, (rows, size) = keys.numbers(places), buffer.numbers.shape
    slots = torch.full((len(wanted), keys.limit), -1, dtype=torch.int32, device=wanted.device)
    run_rows, lengths = torch.unique_consecutive(places.rows, return_counts=True)
    for row, stop, length in zip(run_rows.tolist(), lengths.cumsum(0).tolist(), lengths.tolist(), strict=True):
        if row >= rows:
            continue
        first, numbers, ages = stop - length, buffer.numbers[row], buffer.ages[row]
        numbers.masked_fill_(numbers >= places.positions[first] // keys.field.ratio, EMPTY)
        ages.add_(1).clamp_(max=EMPTY_AGE - 1).masked_fill_(numbers == EMPTY, EMPTY_AGE)
        for token in range(first, first + min(length, MAX_RUN_TOKENS)):
            own = wanted[token][wanted[token] >= 0]
            ages.masked_fill_(torch.isin(numbers, own), 0)
            missed = own[~torch.isin(own, numbers)]
            oldest = ages.sort(descending=True, stable=True).indices[: len(missed)]
            taken = oldest[ages[oldest] > 0].sort().values
            fetched = missed[: len(taken)]
            numbers[taken], ages[taken] = fetched.int(), 0
            found = keys.field.read(places.rows[token, None], fetched[None])[0]
            buffer.keys[row, taken] = found.to(buffer.keys.dtype)
            used = torch.isin(numbers, own).nonzero()[:, 0]
            slots[token, torch.searchsorted(own, numbers[used].long())] = (row * size + used).int()
            buffer.counts[row, 0] += len(own) - len(missed)
            buffer.counts[row, 1] += len(missed)
    return slots

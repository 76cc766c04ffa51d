"""Logprobs of sampled tokens and of prompts."""

from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from baton.core.logprobs import pack
from baton.core.plan import NewRequest
from baton.device.tensors import Indices, download, offsets, upload
from baton.executor.batch_layout import BatchLayout

Reading = Callable[[], list[bytes]]  # for when the device has run the step

_NONE = -1
_SCORED_AT_ONCE = 256  # the logits of a whole chunk would take gigabytes


def scoring_bytes(vocab_size: int) -> int:
    """The peak memory of prompt logprobs: a piece's logits in 16 bits and in 32, its logprobs, and the last piece's."""
    return _SCORED_AT_ONCE * vocab_size * (2 + 4 + 4 + 4)


class LogprobProcessor:
    """Picks the logprobs that each row has asked for, and packs them for the front end."""

    def __init__(self, history: Tensor) -> None:
        self._history = history
        self._tops = np.full(len(history), _NONE)
        self._chosen: list[tuple[int, ...]] = [()] * len(history)

    def add_request(self, new: NewRequest) -> None:
        self._tops[new.row] = _NONE if new.params.top_logprobs is None else new.params.top_logprobs
        self._chosen[new.row] = new.params.chosen_logprobs

    def reporting(self, rows: Indices) -> Indices:
        return np.flatnonzero(self._tops[rows] != _NONE)

    def report(self, logprobs: Tensor, tokens: Tensor, rows: Indices) -> Reading:
        """Takes a whole distribution, a token and a row for each position."""
        tops, chosen = self._tops[rows].clip(0).tolist(), [self._chosen[row] for row in rows.tolist()]
        counts = np.array([len(wanted) for wanted in chosen])
        parts = [logprobs.gather(1, tokens[:, None])[:, 0], *logprobs.topk(min(max(tops), logprobs.shape[1]))]
        if counts.any():
            cells = np.arange(len(rows)).repeat(counts) * logprobs.shape[1] + np.fromiter(chain(*chosen), np.int64)
            parts.append(logprobs.view(-1)[upload(logprobs.device, cells)[0]])
        on_host = [download(part) for part in parts]

        def read() -> list[bytes]:
            own, values, ids, *picked = (part.numpy() for part in on_host)
            flat, starts = picked[0] if picked else own[:0], offsets(counts)
            packed = [b""] * len(rows)
            for top, count in set(zip(tops, counts.tolist(), strict=True)):
                alike = np.flatnonzero((np.array(tops) == top) & (counts == count))
                named = flat[starts[alike, None] + np.arange(count)]
                data = pack(own[alike], ids[alike, :top], values[alike, :top], named)
                size = len(data) // len(alike)
                for place, index in enumerate(alike.tolist()):
                    packed[index] = data[place * size : (place + 1) * size]
            return packed

        return read

    def score(
        self, wanted: Sequence[tuple[int, int, int]], layout: BatchLayout, logits: Callable[[int, int], Tensor]
    ) -> Callable[[], tuple[bytes, ...]]:
        """Gives a plan's `scores`, from the `logits` of each run (start, stop) of the step's tokens."""
        origins, readings = offsets(layout.lengths)[:-1] - layout.starts, []
        for span, start, stop in wanted:
            row, origin, pieces = int(layout.rows[span]), int(origins[span]), []
            for first in range(start, stop, _SCORED_AT_ONCE):
                last = min(first + _SCORED_AT_ONCE, stop)
                logprobs = logits(origin + first, origin + last).log_softmax(-1, dtype=torch.float32)
                following = self._history[row, first + 1 : last + 1].long()
                pieces.append(self.report(logprobs, following, np.full(last - first, row)))
            readings.append(pieces)
        return lambda: tuple(b"".join(row for read in pieces for row in read()) for pieces in readings)

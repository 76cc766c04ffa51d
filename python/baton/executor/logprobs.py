"""Logprobs of sampled tokens and of prompts."""

from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.core.logprobs import pack
from baton.core.plan import NewRequest
from baton.device.tensors import Indices, download, offsets, upload
from baton.executor.batch_layout import BatchLayout
from baton_kernel import Kernels

Reading = Callable[[], list[bytes]]  # for when the device has run the step

_NONE = -1
_SCORED_AT_ONCE = 256  # the logits of a whole chunk would take gigabytes


def scoring_bytes(vocab_size: int) -> int:
    """The peak memory of prompt logprobs: a piece's logits, the last piece's, and a temporary in fp32."""
    return _SCORED_AT_ONCE * vocab_size * 3 * 4


class LogprobProcessor:
    """Picks the logprobs that each row has asked for, and packs them for the front end."""

    def __init__(self, history: Tensor, kernels: Kernels) -> None:
        self._kernels = kernels
        self._history = history
        self._tops = np.full(len(history), _NONE)
        self._chosen: list[tuple[int, ...]] = [()] * len(history)

    def add_request(self, new: NewRequest) -> None:
        self._tops[new.row] = _NONE if new.params.top_logprobs is None else new.params.top_logprobs
        self._chosen[new.row] = new.params.chosen_logprobs

    def any_reports(self, rows: Indices) -> bool:
        return bool((self._tops[rows] != _NONE).any())

    def report(self, logits: Tensor, statistics: Tensor, temperatures: NDArray[np.float32], rows: Indices) -> Reading:
        """Takes logits, their `softmax_statistics`, a temperature and a row for each position.

        The device only picks logits, and the host turns those into logprobs. A row that wants none gets empty bytes.
        """
        tops, chosen = self._tops[rows], [self._chosen[row] for row in rows.tolist()]
        counts, ranked = np.array([len(wanted) for wanted in chosen]), np.flatnonzero(tops > 0)
        statistics, best, picked = download(statistics), [torch.empty(0, 0)] * 2, torch.empty(0)
        if len(ranked):
            some = logits if len(ranked) == len(rows) else logits.index_select(0, *upload(logits.device, ranked))
            best = [download(part) for part in some.topk(min(int(tops.max()), logits.shape[1]))]
        if counts.any():
            cells = np.arange(len(rows)).repeat(counts), np.fromiter(chain(*chosen), np.int64)
            picked = download(logits[upload(logits.device, *cells)])

        @np.errstate(all="ignore")  # a tiny temperature gives -inf, and the NaN check reports the rest
        def read() -> list[bytes]:
            (own, peaks, log_totals), starts = statistics.numpy().T[:, :, None], offsets(counts)
            values, flat = best[0].float().numpy(), picked.float().numpy()
            packed = [b""] * len(rows)
            for top, count in set(zip(tops[tops != _NONE].tolist(), counts[tops != _NONE].tolist(), strict=True)):
                alike = np.flatnonzero((tops == top) & (counts == count))
                cells = ranked.searchsorted(alike)[:, None], np.arange(min(top, values.shape[1]))
                found = np.hstack([own[alike], values[cells], flat[starts[alike, None] + np.arange(count)]])
                logprobs = (found - peaks[alike]) / temperatures[alike, None] - log_totals[alike]
                first, best_ones, named = np.split(logprobs, [1, 1 + len(cells[1])], axis=1)
                data = pack(first[:, 0], best[1].numpy()[cells], best_ones, named)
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
                piece, ones = logits(origin + first, origin + last), np.ones(last - first, np.float32)
                following = self._history[row, first + 1 : last + 1].long()
                statistics = self._kernels.softmax_statistics(piece, upload(piece.device, ones)[0], following)
                pieces.append(self.report(piece, statistics, ones, np.full(last - first, row)))
            readings.append(pieces)
        return lambda: tuple(b"".join(row for read in pieces for row in read()) for pieces in readings)

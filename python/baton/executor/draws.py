"""Graphs that sample a decode graph's logits, for steps in which no row asks for more than a draw."""

from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.executor.capture import Recorder
from baton.executor.graphs import DecodeGraphs
from baton.platforms import Launch
from baton.uploads import pinned
from baton_kernel import Kernels

_FLOATS, _INTEGERS = ("temperature", "top_p", "min_p"), ("top_k", "key")


class DrawGraphs:
    """Every row's settings stay on the device, so a step sends nothing."""

    def __init__(self, decode: DecodeGraphs, history: Tensor, kernels: Kernels, recorder: Recorder) -> None:
        self.replays = 0
        self.is_stale = True
        self._decode = decode
        self._history = history
        self._sample = kernels.sample
        self._floats = history.new_zeros((len(_FLOATS), len(history)), dtype=torch.float32)
        self._integers = history.new_zeros((len(_INTEGERS), len(history)), dtype=torch.int64)
        self._tokens = history.new_zeros(decode.replays.largest, dtype=torch.int64)
        self._graphs = [
            recorder.record(decode.replays.sizes, partial(self._launch_for, cuts)) for cuts in (False, True)
        ]

    def draw(self, count: int, size: int, settings: NDArray[np.void], truncate: bool) -> Tensor:
        """Follows a replay of that size. The next draw overwrites the tokens."""
        if self.is_stale:
            for table, names in ((self._floats, _FLOATS), (self._integers, _INTEGERS)):
                table.copy_(pinned(np.stack([settings[name] for name in names]), table.device), non_blocking=True)
            self.is_stale = False
        self.replays += 1
        self._graphs[truncate].replay(size)
        return self._tokens[:count]

    def _launch_for(self, truncate: bool, size: int) -> Launch:
        return partial(self._launch, size, truncate)

    def _launch(self, size: int, truncate: bool) -> None:
        rows, positions, logits = self._decode.to_sample(size)
        temperature, top_p, min_p = self._floats.index_select(1, rows)
        top_k, keys = self._integers.index_select(1, rows)
        tokens = self._sample(logits, temperature, top_k, top_p, min_p, keys, positions, truncate)
        self._history[rows, positions] = tokens.int()
        self._tokens[:size] = tokens

"""CUDA graphs that sample a decode graph's logits, with penalties and logprobs."""

from enum import IntEnum
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.device.platforms import Launch
from baton.device.tensors import pinned
from baton.executor.cuda_graph import GraphRecorder
from baton.executor.model_runner import DecodeGraphs
from baton_kernel import Kernels

_FLOATS = "temperature", "top_p", "min_p", "frequency", "presence", "repetition", "logprob_temperature"
_INTEGERS = "top_k", "key", "prompt_length"


class Sampling(IntEnum):
    """How much a sampling graph does. Each also does all that the ones before it do, which keeps the graphs few."""

    PLAIN = 0
    TRUNCATED = 1
    LOGPROBS = 2
    PENALIZED = 3


class SamplingGraphs:
    """The sampling graphs of each batch size. The rows' settings stay on the device, so a step sends nothing."""

    def __init__(self, decode: DecodeGraphs, history: Tensor, kernels: Kernels, recorder: GraphRecorder) -> None:
        self.replays = 0
        self.is_stale = True
        self._decode = decode
        self._history = history
        self._kernels = kernels
        self._floats = history.new_ones((len(_FLOATS), len(history)), dtype=torch.float32)
        self._integers = history.new_zeros((len(_INTEGERS), len(history)), dtype=torch.int64)
        self._tokens = history.new_zeros(decode.graph_set.largest, dtype=torch.int64)
        self._statistics = history.new_zeros((decode.graph_set.largest, 3), dtype=torch.float32)
        self._graphs = {
            kind: recorder.record(decode.graph_set.sizes, partial(self._launch_for, kind))
            for kind in reversed(Sampling)
        }

    def sample(self, count: int, size: int, settings: NDArray[np.void], kind: Sampling) -> tuple[Tensor, Tensor]:
        """Follows a decode graph of this size. The next call overwrites its tokens and softmax statistics."""
        if self.is_stale:
            for table, names in ((self._floats, _FLOATS), (self._integers, _INTEGERS)):
                table.copy_(pinned(np.stack([settings[name] for name in names]), table.device), non_blocking=True)
            self.is_stale = False
        self.replays += 1
        self._graphs[kind].replay(size)
        return self._tokens[:count], self._statistics[:count]

    def _launch_for(self, kind: Sampling, size: int) -> Launch:
        return partial(self._launch, size, kind)

    def _launch(self, size: int, kind: Sampling) -> None:
        rows, positions, logits = self._decode.to_sample(size)
        temperature, top_p, min_p, frequency, presence, repetition, divisor = _columns(self._floats, rows)
        top_k, keys, prompts = _columns(self._integers, rows)
        scores, kernels = logits, self._kernels
        if kind >= Sampling.PENALIZED:
            scores = kernels.penalize(logits, self._history, rows, positions, prompts, frequency, presence, repetition)
        tokens = kernels.sample(scores, temperature, top_k, top_p, min_p, keys, positions, kind >= Sampling.TRUNCATED)
        if kind >= Sampling.LOGPROBS:
            self._statistics[:size] = kernels.softmax_statistics(logits, divisor, tokens)
        self._history[rows, positions] = tokens.int()
        self._tokens[:size] = tokens


def _columns(table: Tensor, rows: Tensor) -> Tensor:
    """As `index_select`, which on a GPU takes up to 16 indices one after another."""
    return table.gather(1, rows.expand(len(table), -1))

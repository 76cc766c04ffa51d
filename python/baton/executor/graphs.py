"""CUDA graphs for passes in which every run is one token."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from baton.executor.capture import Recorder, graph_sizes
from baton.executor.forward import Forward, Queries
from baton.layers.attention.base import Attend, Sequences
from baton.parallel.dispatch import Traffic
from baton.platforms import Launch
from baton.uploads import pinned

_ROWS, _POSITIONS, _LENGTHS, _FIRSTS, _TAPE_SLOTS = range(5)


class DecodeGraphs:
    def __init__(
        self,
        forward: Forward,
        largest: int,
        groups: int,
        recorder: Recorder,
        incoming: Tensor | None,
        with_logits: bool,
    ) -> None:
        """`incoming` shows the type and width of what the model takes beside tokens, if anything."""
        self._forward = forward
        self._groups = groups
        self._with_logits = with_logits
        self._device = forward.tables.tokens.device
        self._inputs = torch.zeros((5, largest), dtype=torch.int64, device=self._device)
        self._live = torch.zeros(largest, dtype=torch.bool, device=self._device)
        self._incoming = None if incoming is None else incoming.new_zeros((largest, incoming.shape[1]))
        self._outputs: list[Tensor] = []
        self.replays = recorder.record(graph_sizes(largest), self._launch_for)

    def traffic(self, size: int) -> Traffic:
        return Traffic((size,) * self._groups, self._live[:size])

    def run(self, size: int, queries: Queries, incoming: Tensor | None) -> list[Tensor]:
        """Returns the hidden states, and their fp32 logits if it has any. The next run overwrites them."""
        self._stage(size, queries)
        if self._incoming is not None and incoming is not None:
            self._incoming[: len(queries)] = incoming
        self.replays.replay(size)
        return self.outputs(len(queries))

    def outputs(self, tokens: int) -> list[Tensor]:
        return [output[:tokens] for output in self._outputs]

    def to_sample(self, size: int) -> tuple[Tensor, Tensor, Tensor]:
        """The rows of the latest run, the positions of their next tokens, and their logits."""
        return self._inputs[_ROWS, :size], self._inputs[_LENGTHS, :size], self._outputs[1][:size]

    def _stage(self, size: int, queries: Queries) -> list[Attend]:
        """Writes a pass into the tensors that the graphs read, and pads it with the row that owns no live slot."""
        caches, count = self._forward.caches, len(queries)
        host = np.zeros(self._inputs.shape, np.int64)
        host[_ROWS] = self._forward.tables.padding_row
        host[:, :count] = queries.rows, queries.starts, queries.starts, queries.firsts, queries.depths
        host[_LENGTHS] += 1
        host[_TAPE_SLOTS] = caches.tape_slots(host[_ROWS], host[_TAPE_SLOTS])
        self._inputs.copy_(pinned(host, self._device), non_blocking=True)
        if queries.exact_starts is not None:
            self._inputs[_POSITIONS, :count] = queries.exact_starts
            self._inputs[_LENGTHS, :count] = queries.exact_starts + 1
        host, device = host[:, :size], self._inputs[:, :size]
        gaps = (host[_FIRSTS], device[_FIRSTS]) if caches.has_gaps else ()
        sequences = Sequences(
            host[_ROWS], host[_LENGTHS], np.ones(size, np.int64), device[_ROWS], device[_LENGTHS], *gaps
        )
        return [backend.decode(sequences, in_graph=True) for backend in caches.backends]

    def _launch_for(self, size: int) -> Launch:
        return partial(self._launch, size, self._stage(size, Queries(*np.empty((5, 0), np.int64))))

    def _launch(self, size: int, attends: list[Attend]) -> None:
        forward, inputs = self._forward, self._inputs[:, :size]
        torch.ne(inputs[_ROWS], forward.tables.padding_row, out=self._live[:size])
        incoming = None if self._incoming is None else self._incoming[:size].clone()
        runs = [forward.caches.streams(inputs[_ROWS], inputs[_TAPE_SLOTS])]
        hidden = forward.hidden(inputs[_ROWS], inputs[_POSITIONS], attends, runs, self.traffic(size), incoming)
        results = [hidden, forward.model.logits(hidden)] if self._with_logits else [hidden]
        if not self._outputs:  # in the run that comes before the first capture
            shaped = zip(results, (hidden.dtype, torch.float32), strict=False)
            self._outputs = [r.new_empty((len(self._live), r.shape[1]), dtype=dtype) for r, dtype in shaped]
        for output, result in zip(self._outputs, results, strict=True):
            output[:size].copy_(result)

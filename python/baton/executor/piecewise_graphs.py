"""Piecewise CUDA graphs, for the steps that no decode graph holds: above all, those with prompts.

Most of a layer works on each token by itself, so its launches depend only on the number of tokens. Those stretches are
captured, at padded sizes. Attention and the recurrent kernels also depend on how the tokens divide into sequences.
They break the graph, and run eagerly between its pieces, on the real tokens alone. So do the routed experts, in steps
that are too large for the dispatcher to take in a graph.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from baton.device.platforms import Launch, break_graph
from baton.executor.cuda_graph import GraphRecorder, piecewise_sizes
from baton.executor.request_table import RequestTable
from baton.layers.forward_batch import EagerCall, GraphBreak, StepMetadata
from baton.parallel.moe.base import GlobalTokenCounts

# (rows, positions, step, incoming, graph_break) -> hidden states, as `ModelRunner.launch`.
LaunchModel = Callable[[Tensor, Tensor, StepMetadata, Tensor | None, GraphBreak], Tensor]

_NO_STEP = StepMetadata((), (), GlobalTokenCounts(()))


class PiecewiseGraphs:
    """A runner's piecewise CUDA graphs: a chain of pieces for each padded number of tokens."""

    def __init__(
        self,
        launch_model: LaunchModel,
        table: RequestTable,
        recorder: GraphRecorder,
        dp_groups: int,
        expert_tokens: int | None,
        incoming: Tensor | None,
    ) -> None:
        """Sizes up to `expert_tokens` hold the routed experts too. `incoming` is as for the decode graphs."""
        largest = recorder.piecewise_tokens
        self._launch_model, self._padding_row, self._dp_groups = launch_model, table.padding_row, dp_groups
        self._expert_tokens = largest if expert_tokens is None else min(largest, expert_tokens)
        self._rows, self._positions = torch.zeros((2, largest), dtype=torch.int64, device=table.device)
        self._live = torch.zeros(largest, dtype=torch.bool, device=table.device)
        self._incoming = None if incoming is None else incoming.new_zeros((largest, incoming.shape[1]))
        self._hidden: Tensor | None = None
        self._step, self._tokens = _NO_STEP, 0  # of the pass that is being replayed, without its padding
        self.graph_set = recorder.record(piecewise_sizes(largest, self._expert_tokens), self._launch_for)

    def size_for(self, own_tokens: int, most_tokens: int) -> int:
        """The size that should run a pass, or 0 if none should. `most_tokens` are those of the fullest DP group.

        A graph that holds the experts holds their collectives, so every group replays the same one. Otherwise each
        takes the smallest that leaves the experts out.
        """
        if most_tokens <= self._expert_tokens:
            return self.graph_set.size_for(most_tokens)
        tokens = max(own_tokens, self._expert_tokens + 1)
        return self.graph_set.size_for(tokens) if own_tokens and tokens <= self.graph_set.largest else 0

    def token_counts(self, size: int, real: tuple[int, ...]) -> GlobalTokenCounts:
        """What the dispatcher sees: the padded counts if the graph holds it, and else the real ones."""
        if size > self._expert_tokens:
            return GlobalTokenCounts(real)
        return GlobalTokenCounts((size,) * self._dp_groups, self._live[:size])

    def run(self, size: int, rows: Tensor, positions: Tensor, step: StepMetadata, incoming: Tensor | None) -> Tensor:
        """Takes a row and a position for each token, and returns hidden states that the next run overwrites."""
        tokens = len(rows)
        self._rows[:tokens], self._positions[:tokens] = rows, positions
        self._pad(tokens, size)
        if self._incoming is not None and incoming is not None:
            self._incoming[:tokens] = incoming
        self._step, self._tokens = step, tokens
        try:
            self.graph_set.replay(size)
        finally:
            self._step, self._tokens = _NO_STEP, 0
        assert self._hidden is not None
        return self._hidden[:tokens]

    def _pad(self, start: int, stop: int) -> None:
        self._rows[start:stop].fill_(self._padding_row)
        self._positions[start:stop].zero_()

    def _launch_for(self, size: int) -> Launch:
        self._pad(0, size)
        return partial(self._launch, size)

    def _launch(self, size: int) -> None:
        rows, positions = self._rows[:size], self._positions[:size]
        torch.ne(rows, self._padding_row, out=self._live[:size])
        incoming = None if self._incoming is None else self._incoming[:size].clone()
        step = StepMetadata((), (), self.token_counts(size, ()))
        hidden = self._launch_model(rows, positions, step, incoming, self._break)
        if self._hidden is None:  # in the run that comes before the first capture
            self._hidden = hidden.new_empty((len(self._rows), hidden.shape[1]))
        self._hidden[:size] = hidden

    def _break(self, call: EagerCall, out: Tensor, *inputs: Tensor) -> None:
        break_graph(partial(self._run_between, call), out, *inputs)

    def _run_between(self, call: EagerCall, out: Tensor, *inputs: Tensor) -> None:
        """Padding keeps whatever the pool held. No other row reads it, and it is routed to no expert."""
        if tokens := self._tokens:
            real = out[:tokens]
            if (result := call(self._step, real, *(padded[:tokens] for padded in inputs))) is not real:
                real.copy_(result)

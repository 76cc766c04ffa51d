"""Runs a model's passes, by graph where it can."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from baton.device.platforms import Launch
from baton.device.tensors import Indices, offsets, pinned, positions_in_runs, upload
from baton.executor.cuda_graph import GraphRecorder, graph_sizes
from baton.executor.kv_pool import LayerCaches
from baton.executor.request_table import RequestTable
from baton.layers.attention.base import Attend, Sequences, prepare
from baton.layers.forward_batch import ForwardBatch, Runs
from baton.parallel.moe.base import GlobalTokenCounts


class Model(Protocol):
    def forward(self, batch: ForwardBatch, incoming: Tensor | None, /) -> Tensor: ...

    def logits(self, hidden: Tensor, /) -> Tensor: ...

    def run_idle(self, token_counts: GlobalTokenCounts) -> None: ...


@dataclass(frozen=True)
class Queries:
    """Runs of the rows' tokens; those of one token come first. A stream's drafts are each a run of their own."""

    rows: Indices
    starts: Indices
    counts: Indices
    depths: Indices  # 0, or a draft's number among its stream's
    firsts: Indices  # the earliest position that each attends to, for a model whose cache may have gaps
    # Runs of one token may begin where only the device knows. `starts` are then upper bounds.
    exact_starts: Tensor | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def token_by_token(self) -> "Queries":
        rows, depths, firsts = (column.repeat(self.counts) for column in (self.rows, self.depths, self.firsts))
        return Queries(rows, positions_in_runs(self.starts, self.counts), np.ones_like(rows), depths, firsts)


class Forward:
    def __init__(self, model: Model, tables: RequestTable, caches: LayerCaches, token_shift: int = 0) -> None:
        """With a `token_shift` of 1, the model reads the token after each position."""
        self.model = model
        self.tables = tables
        self.caches = caches
        self._token_shift = token_shift

    def run(self, queries: Queries, token_counts: GlobalTokenCounts, incoming: Tensor | None) -> Tensor:
        rows, starts, counts, exact = queries.rows, queries.starts, queries.counts, queries.exact_starts
        if exact is not None and self.caches.reads_host_lengths:
            starts, exact = exact.cpu().numpy(), None
        lengths, singles = starts + counts, int((counts == 1).sum())
        device_rows, device_lengths, token_rows, positions, chunk_starts, firsts, draft_slots = upload(
            self.tables.tokens.device,
            rows,
            lengths,
            np.repeat(rows, counts),
            positions_in_runs(starts, counts),
            offsets(counts[singles:]),
            queries.firsts,
            self.caches.draft_slots(rows[:singles], queries.depths[:singles]),
        )
        if exact is not None:
            positions, device_lengths = exact, exact + 1
        gaps = (queries.firsts, firsts) if self.caches.has_gaps else ()
        sequences = Sequences(rows, lengths, counts, device_rows, device_lengths, *gaps)
        runs = [self.caches.streams(device_rows[:singles], draft_slots)] if singles else []
        if singles < len(rows):
            runs.append(Runs(slice(singles, None), device_rows[singles:], chunk_starts, int(counts.max())))
        attends = [prepare(backend, sequences) for backend in self.caches.backends]
        return self.hidden(token_rows, positions, attends, runs, token_counts, incoming)

    def hidden(
        self,
        rows: Tensor,
        positions: Tensor,
        attends: Sequence[Attend],
        runs: Sequence[Runs],
        token_counts: GlobalTokenCounts,
        incoming: Tensor | None,
    ) -> Tensor:
        """Takes a row and a position for each token, and touches only the device: a graph can capture it."""
        caches = self.caches
        tokens = self.tables.tokens[:, self._token_shift :][rows, positions]
        slots = [self.tables.slots(table, rows, positions) for table in caches.tables]
        batch = ForwardBatch(tokens, positions, caches.pages, slots, attends, caches.states, runs, token_counts)
        return self.model.forward(batch, incoming)


_ROWS, _POSITIONS, _LENGTHS, _FIRSTS, _DRAFT_SLOTS = range(5)


class DecodeGraphs:
    def __init__(
        self,
        forward: Forward,
        largest: int,
        groups: int,
        recorder: GraphRecorder,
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

    def token_counts(self, size: int) -> GlobalTokenCounts:
        return GlobalTokenCounts((size,) * self._groups, self._live[:size])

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
        host[_DRAFT_SLOTS] = caches.draft_slots(host[_ROWS], host[_DRAFT_SLOTS])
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
        runs = [forward.caches.streams(inputs[_ROWS], inputs[_DRAFT_SLOTS])]
        hidden = forward.hidden(inputs[_ROWS], inputs[_POSITIONS], attends, runs, self.token_counts(size), incoming)
        results = [hidden, forward.model.logits(hidden)] if self._with_logits else [hidden]
        if not self._outputs:  # in the run that comes before the first capture
            shaped = zip(results, (hidden.dtype, torch.float32), strict=False)
            self._outputs = [r.new_empty((len(self._live), r.shape[1]), dtype=dtype) for r, dtype in shaped]
        for output, result in zip(self._outputs, results, strict=True):
            output[:size].copy_(result)


# In a graph each token of a prompt reads its context by itself. Beyond this many reads, launching costs less.
_MAX_REREAD_TOKENS = 65_536


@dataclass(frozen=True)
class ForwardOutput:
    hidden: Tensor  # for each token
    logits: Tensor | None = None  # likewise, if a graph has computed them
    graph_size: int = 0


class Runner:
    def __init__(
        self,
        forward: Forward,
        graphs: DecodeGraphs | None,
        prompt_tokens: int,
        before_pass: Callable[[GlobalTokenCounts], None],
    ) -> None:
        """A pass with prompts replays a graph too, if it has no more than `prompt_tokens` in all."""
        self.forward = forward
        self.graphs = graphs
        self.replays = 0
        self.prompt_tokens = prompt_tokens
        self._before_pass = before_pass

    def run(
        self, queries: Queries, tokens: tuple[int, ...], is_decode: bool, incoming: Tensor | None
    ) -> ForwardOutput | None:
        """`tokens` and `is_decode` describe every group that shares its experts: all replay one graph, or none does."""
        if not any(tokens):
            return None
        fits = self.graphs is not None and max(tokens) <= self.graphs.replays.largest
        if self.graphs is not None and fits and (is_decode or self._is_short(queries, tokens)):
            self.replays += 1
            size = self.graphs.replays.size_for(max(tokens))
            self._before_pass(self.graphs.token_counts(size))
            hidden, *logits = self.graphs.run(size, queries if is_decode else queries.token_by_token(), incoming)
            return ForwardOutput(hidden, logits[0] if logits else None, size) if len(queries) else None
        token_counts = GlobalTokenCounts(tokens)
        self._before_pass(token_counts)
        if not len(queries):
            self.forward.model.run_idle(token_counts)
            return None
        return ForwardOutput(self.forward.run(queries, token_counts, incoming))

    def _is_short(self, queries: Queries, tokens: tuple[int, ...]) -> bool:
        rereads = int(((queries.counts - 1) * (queries.starts + queries.counts)).sum())
        return max(tokens) <= self.prompt_tokens and rereads <= _MAX_REREAD_TOKENS

    def logits(self, done: ForwardOutput, wanted: Indices) -> Tensor:
        """In fp32, after each of the wanted tokens."""
        if done.logits is not None and len(wanted) == len(done.logits):
            return done.logits
        (tokens,) = upload(done.hidden.device, wanted)
        if done.logits is not None:
            return done.logits.index_select(0, tokens)
        return self.forward.model.logits(done.hidden.index_select(0, tokens)).float()

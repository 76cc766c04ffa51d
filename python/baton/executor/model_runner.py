"""The model runner: one model's forward passes, launched eagerly or replayed from CUDA graphs."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from baton.device.platforms import Launch
from baton.device.tensors import Indices, offsets, pinned, positions_in_runs, upload
from baton.executor.batch_layout import BatchLayout
from baton.executor.cache_binder import LayerCaches
from baton.executor.cuda_graph import GraphRecorder
from baton.executor.piecewise_graphs import PiecewiseGraphs
from baton.executor.request_table import RequestTable
from baton.layers.attention.base import Attend, AttentionMetadata, prepare
from baton.layers.forward_batch import ForwardBatch, GraphBreak, RecurrentMetadata, StepMetadata
from baton.models.decoder.model import Decoder
from baton.models.draft.base import Draft
from baton.parallel.moe.base import Dispatcher, GlobalTokenCounts
from baton_kernel.paged_field import Places

# In a decode graph each token of a prompt reads its context by itself. Beyond so many reads, other ways cost less.
_MAX_REREAD_TOKENS = 65_536
_ROWS, _POSITIONS, _LENGTHS, _FIRSTS, _DRAFT_SLOTS = range(5)

Model = Decoder | Draft


@dataclass(frozen=True)
class ForwardOutput:
    """The result of one forward pass."""

    hidden: Tensor  # for each token
    logits: Tensor | None = None  # likewise, if a graph has computed them
    graph_size: int = 0  # of the decode graph that has run, if one has


class ModelRunner:
    """Turns a batch layout into the model's input, and runs the model on it."""

    def __init__(
        self, model: Model, table: RequestTable, caches: LayerCaches, dispatcher: Dispatcher, token_shift: int = 0
    ) -> None:
        """With a `token_shift` of 1, the model reads the token after each position, as an EAGLE head does."""
        self.model = model
        self.table = table
        self.caches = caches
        self.graphs: DecodeGraphs | None = None
        self.piecewise: PiecewiseGraphs | None = None
        self.replays = 0  # the passes that a graph has run
        self.replayed: ForwardOutput | None = None  # the latest pass, if a graph has run it
        self.dispatcher = dispatcher
        self._token_shift = token_shift

    def capture(self, recorder: GraphRecorder, dp_groups: int, incoming: Tensor | None, with_logits: bool) -> None:
        """Captures the CUDA graphs. `incoming` gives the dtype and width of the hidden states that the model takes."""
        # The largest go first, so that the others fit in the memory that they leave in the pool.
        if recorder.piecewise_tokens:
            expert_tokens = self.dispatcher.max_graph_tokens
            self.piecewise = PiecewiseGraphs(self.launch, self.table, recorder, dp_groups, expert_tokens, incoming)
        if recorder.decode_tokens:
            self.graphs = DecodeGraphs(self, recorder, dp_groups, incoming, with_logits)

    def forward(
        self, layout: BatchLayout, tokens: tuple[int, ...], is_decode: bool, incoming: Tensor | None
    ) -> ForwardOutput | None:
        """Runs a layout that has been `split`, and returns None if it is empty.

        `tokens` and `is_decode` describe every DP group that shares the experts, so that all choose alike.
        """
        self.replayed = None
        if not any(tokens):
            return None
        if self.graphs is not None and (size := self.graphs.size_for(layout, max(tokens), is_decode)):
            self.dispatcher.begin_step(self.graphs.token_counts(size))
            hidden, *logits = self.graphs.run(size, layout if is_decode else layout.split(prefills_too=True), incoming)
            self.replayed = ForwardOutput(hidden, logits[0] if logits else None, size)
        elif self.piecewise is not None and (size := self.piecewise.size_for(int(layout.lengths.sum()), max(tokens))):
            self.dispatcher.begin_step(token_counts := self.piecewise.token_counts(size, tokens))
            self.replayed = ForwardOutput(self.piecewise.run(size, *self._prepare(layout, token_counts), incoming))
        else:
            return self._forward_eagerly(layout, GlobalTokenCounts(tokens), incoming)
        self.replays += 1
        return self.replayed if len(layout) else None

    def logits(self, output: ForwardOutput, wanted: Indices) -> Tensor:
        """The logits after each of the wanted tokens."""
        if output.logits is not None and len(wanted) == len(output.logits):
            return output.logits
        (tokens,) = upload(output.hidden.device, wanted)
        if output.logits is not None:
            return output.logits.index_select(0, tokens)
        return self.model.logits(output.hidden.index_select(0, tokens))

    def launch(
        self,
        rows: Tensor,
        positions: Tensor,
        step: StepMetadata,
        incoming: Tensor | None,
        graph_break: GraphBreak | None = None,
    ) -> Tensor:
        """Runs the model on a row and a position for each token. It touches only the device, so a graph can hold it."""
        caches = self.caches
        tokens = self.table.tokens[:, self._token_shift :][rows, positions]
        slots = [self.table.slots(block_table, rows, positions) for block_table in caches.tables]
        batch = ForwardBatch(tokens, positions, caches.pages, slots, caches.states, step, graph_break)
        hidden = self.model.forward(batch, incoming)
        caches.write_back(rows, positions)
        return hidden

    def _forward_eagerly(
        self, layout: BatchLayout, token_counts: GlobalTokenCounts, incoming: Tensor | None
    ) -> ForwardOutput | None:
        self.dispatcher.begin_step(token_counts)
        if not len(layout):
            self.model.run_idle(token_counts)
            return None
        return ForwardOutput(self.launch(*self._prepare(layout, token_counts), incoming))

    def _prepare(self, layout: BatchLayout, token_counts: GlobalTokenCounts) -> tuple[Tensor, Tensor, StepMetadata]:
        """Uploads each token's row and position, and plans attention and the recurrent layers."""
        rows, starts, counts, exact = layout.rows, layout.starts, layout.lengths, layout.exact_starts
        if exact is not None and self.caches.reads_host_lengths:
            starts, exact = exact.cpu().numpy(), None
        lengths, singles = starts + counts, int((counts == 1).sum())
        device_rows, device_lengths, token_rows, positions, chunk_starts, firsts, draft_slots = upload(
            self.table.device,
            rows,
            lengths,
            np.repeat(rows, counts),
            positions_in_runs(starts, counts),
            offsets(counts[singles:]),
            layout.firsts,
            self.caches.draft_slots(rows[:singles], layout.depths[:singles]),
        )
        if exact is not None:
            positions, device_lengths = exact, exact + 1
        gaps = (layout.firsts, firsts) if self.caches.has_gaps else ()
        metadata = AttentionMetadata(rows, lengths, counts, device_rows, device_lengths, *gaps)
        runs = [self.caches.single_tokens(device_rows[:singles], draft_slots)] if singles else []
        if singles < len(rows):
            runs.append(RecurrentMetadata(slice(singles, None), device_rows[singles:], chunk_starts, int(counts.max())))
        attends = [prepare(backend, metadata) for backend in self.caches.backends if len(rows)]
        token_firsts = upload(self.table.device, layout.firsts.repeat(counts))[0] if self.caches.has_gaps else None
        places = Places(token_rows, positions, token_firsts)
        return token_rows, positions, StepMetadata(attends, runs, token_counts, places, int(lengths.max(initial=0)))


class DecodeGraphs:
    """A runner's CUDA graphs, one for each batch size, for passes in which every span is one token."""

    def __init__(
        self, runner: ModelRunner, recorder: GraphRecorder, dp_groups: int, incoming: Tensor | None, with_logits: bool
    ) -> None:
        largest = recorder.decode_tokens
        self._launch_model, model = runner.launch, runner.model
        # Every DP group replays the same size, even an idle one.
        self._logits = partial(model.logits, in_lockstep=True) if with_logits and isinstance(model, Decoder) else None
        self._caches, self._padding_row, self._device = runner.caches, runner.table.padding_row, runner.table.device
        self._prompt_tokens = recorder.prompt_tokens
        self._dp_groups = dp_groups
        self._inputs = torch.zeros((5, largest), dtype=torch.int64, device=self._device)
        self._live = torch.zeros(largest, dtype=torch.bool, device=self._device)
        self._incoming = None if incoming is None else incoming.new_zeros((largest, incoming.shape[1]))
        self._outputs: list[Tensor] = []
        self.graph_set = recorder.record(recorder.decode_sizes, self._launch_for)

    def size_for(self, layout: BatchLayout, tokens: int, is_decode: bool) -> int:
        """The size of the graph that should run a pass, or 0 if none should."""
        if tokens > self.graph_set.largest:
            return 0
        if not is_decode:
            rereads = int(((layout.lengths - 1) * (layout.starts + layout.lengths)).sum())
            if tokens > self._prompt_tokens or rereads > _MAX_REREAD_TOKENS:
                return 0
        return self.graph_set.size_for(tokens)

    def token_counts(self, size: int) -> GlobalTokenCounts:
        return GlobalTokenCounts((size,) * self._dp_groups, self._live[:size])

    def run(self, size: int, layout: BatchLayout, incoming: Tensor | None) -> list[Tensor]:
        """Returns the hidden states, and their logits if it computes any. The next run overwrites them."""
        self._stage(size, layout)
        if self._incoming is not None and incoming is not None:
            self._incoming[: len(layout)] = incoming
        self.graph_set.replay(size)
        return [output[: len(layout)] for output in self._outputs]

    def to_sample(self, size: int) -> tuple[Tensor, Tensor, Tensor]:
        """The rows of the latest run, the positions of their next tokens, and their logits."""
        return self._inputs[_ROWS, :size], self._inputs[_LENGTHS, :size], self._outputs[1][:size]

    def _stage(self, size: int, layout: BatchLayout) -> list[Attend]:
        """Writes a pass into the tensors that the graphs read, and pads it with the row that owns no live slot."""
        caches, count = self._caches, len(layout)
        host = np.zeros(self._inputs.shape, np.int64)
        host[_ROWS] = self._padding_row
        host[:, :count] = layout.rows, layout.starts, layout.starts, layout.firsts, layout.depths
        host[_LENGTHS] += 1
        host[_DRAFT_SLOTS] = caches.draft_slots(host[_ROWS], host[_DRAFT_SLOTS])
        self._inputs.copy_(pinned(host, self._device), non_blocking=True)
        if layout.exact_starts is not None:
            self._inputs[_POSITIONS, :count] = layout.exact_starts
            self._inputs[_LENGTHS, :count] = layout.exact_starts + 1
        host, device = host[:, :size], self._inputs[:, :size]
        gaps = (host[_FIRSTS], device[_FIRSTS]) if caches.has_gaps else ()
        metadata = AttentionMetadata(
            host[_ROWS], host[_LENGTHS], np.ones(size, np.int64), device[_ROWS], device[_LENGTHS], *gaps
        )
        return [backend.decode(metadata, in_graph=True) for backend in caches.backends]

    def _launch_for(self, size: int) -> Launch:
        return partial(self._launch, size, self._stage(size, BatchLayout.of(())))

    def _launch(self, size: int, attends: list[Attend]) -> None:
        inputs = self._inputs[:, :size]
        torch.ne(inputs[_ROWS], self._padding_row, out=self._live[:size])
        incoming = None if self._incoming is None else self._incoming[:size].clone()
        runs = [self._caches.single_tokens(inputs[_ROWS], inputs[_DRAFT_SLOTS])]
        places = Places(inputs[_ROWS], inputs[_POSITIONS], inputs[_FIRSTS] if self._caches.has_gaps else None)
        step = StepMetadata(attends, runs, self.token_counts(size), places)
        hidden = self._launch_model(inputs[_ROWS], inputs[_POSITIONS], step, incoming)
        results = [hidden] if self._logits is None else [hidden, self._logits(hidden)]
        if not self._outputs:  # in the run that comes before the first capture
            self._outputs = [result.new_empty((len(self._live), result.shape[1])) for result in results]
        for output, result in zip(self._outputs, results, strict=True):
            output[:size].copy_(result)

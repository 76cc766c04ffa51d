"""Runs a model's passes, by graph where it can."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from baton.executor.forward import Forward, Queries
from baton.executor.graphs import DecodeGraphs
from baton.layers.device import Indices, offsets, upload
from baton.parallel.dispatch import Traffic


@dataclass(frozen=True)
class Pass:
    hidden: Tensor  # for each token
    logits: Tensor | None = None  # likewise, if a graph has computed them


class Runner:
    def __init__(self, forward: Forward, graphs: DecodeGraphs | None, before_pass: Callable[[Traffic], None]) -> None:
        self.forward = forward
        self.graphs = graphs
        self.replays = 0
        self._before_pass = before_pass

    def run(self, queries: Queries, tokens: tuple[int, ...], is_decode: bool, incoming: Tensor | None) -> Pass | None:
        """`tokens` and `is_decode` describe every group that shares its experts: all replay one graph, or none does."""
        if not any(tokens):
            return None
        if self.graphs is not None and is_decode and max(tokens) <= self.graphs.replays.largest:
            self.replays += 1
            size = self.graphs.replays.size_for(max(tokens))
            self._before_pass(self.graphs.traffic(size))
            outputs = self.graphs.run(size, queries, incoming)
            return Pass(*outputs) if len(queries) else None
        traffic = Traffic(tokens)
        self._before_pass(traffic)
        if not len(queries):
            self.forward.model.stand_by(traffic)
            return None
        return Pass(self.forward.run(queries, traffic, incoming))

    def logits(self, done: Pass, queries: Queries, wanted: Indices) -> Tensor:
        """In fp32, for the last token of each wanted run."""
        if done.logits is not None and len(wanted) == len(queries):
            return done.logits
        (tokens,) = upload(done.hidden.device, offsets(queries.counts)[wanted + 1] - 1)
        if done.logits is not None:
            return done.logits.index_select(0, tokens)
        return self.forward.model.logits(done.hidden.index_select(0, tokens)).float()

"""Runs a model's passes, by graph where it can."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from baton.executor.forward import Forward, Queries
from baton.executor.graphs import DecodeGraphs
from baton.parallel.dispatch import Traffic
from baton.uploads import Indices, upload

# In a graph each token of a prompt reads its context by itself. Beyond this many reads, launching costs less.
_MOST_REREAD_TOKENS = 65_536


@dataclass(frozen=True)
class Pass:
    hidden: Tensor  # for each token
    logits: Tensor | None = None  # likewise, if a graph has computed them
    graph_size: int = 0


class Runner:
    def __init__(
        self, forward: Forward, graphs: DecodeGraphs | None, prompt_tokens: int, before_pass: Callable[[Traffic], None]
    ) -> None:
        """A pass with prompts replays a graph too, if it has no more than `prompt_tokens` in all."""
        self.forward = forward
        self.graphs = graphs
        self.replays = 0
        self.prompt_tokens = prompt_tokens
        self._before_pass = before_pass

    def run(self, queries: Queries, tokens: tuple[int, ...], is_decode: bool, incoming: Tensor | None) -> Pass | None:
        """`tokens` and `is_decode` describe every group that shares its experts: all replay one graph, or none does."""
        if not any(tokens):
            return None
        fits = self.graphs is not None and max(tokens) <= self.graphs.replays.largest
        if self.graphs is not None and fits and (is_decode or self._is_short(queries, tokens)):
            self.replays += 1
            size = self.graphs.replays.size_for(max(tokens))
            self._before_pass(self.graphs.traffic(size))
            hidden, *logits = self.graphs.run(size, queries if is_decode else queries.token_by_token(), incoming)
            return Pass(hidden, logits[0] if logits else None, size) if len(queries) else None
        traffic = Traffic(tokens)
        self._before_pass(traffic)
        if not len(queries):
            self.forward.model.stand_by(traffic)
            return None
        return Pass(self.forward.run(queries, traffic, incoming))

    def _is_short(self, queries: Queries, tokens: tuple[int, ...]) -> bool:
        rereads = int(((queries.counts - 1) * (queries.starts + queries.counts)).sum())
        return max(tokens) <= self.prompt_tokens and rereads <= _MOST_REREAD_TOKENS

    def logits(self, done: Pass, wanted: Indices) -> Tensor:
        """In fp32, after each of the wanted tokens."""
        if done.logits is not None and len(wanted) == len(done.logits):
            return done.logits
        (tokens,) = upload(done.hidden.device, wanted)
        if done.logits is not None:
            return done.logits.index_select(0, tokens)
        return self.forward.model.logits(done.hidden.index_select(0, tokens)).float()

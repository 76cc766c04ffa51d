"""Constrained decoding: follows each reply's grammar, and masks the tokens that would break it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from baton.core.arithmetic import cdiv
from baton.core.plan import NewRequest, StepResult
from baton.device.tensors import Indices, offsets, pinned, positions_in_runs, slices, upload
from baton.utils.grammar import Vocabulary, new_matcher, open_vocabulary

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

_RECENT_GRAMMARS = 64
_MASK_THREADS = 4


@dataclass(frozen=True)
class GrammarMasks:
    """The tokens that each constrained position of a step may sample."""

    logits: Indices  # those of the step that are constrained
    allowed: Tensor  # for each, a bit for each token
    errors: tuple[str | None, ...]  # for each span that samples

    def apply(self, logits: Tensor) -> None:
        (chosen,), allowed = upload(logits.device, self.logits), self.allowed.to(logits.device, non_blocking=True)
        bits = 1 << torch.arange(8, dtype=torch.uint8, device=logits.device)
        for part in slices(0, len(chosen), (4 + 2) * logits.shape[1]):  # a copy of a logit, and two of its bit
            forbidden = (allowed[part].view(torch.uint8)[:, :, None] & bits).flatten(1)[:, : logits.shape[1]] == 0
            rows = chosen[part]
            logits.index_copy_(0, rows, logits.index_select(0, rows).masked_fill_(forbidden, -torch.inf))


@dataclass(frozen=True)
class CompiledGrammar:
    """A grammar that is ready to be followed."""

    matcher: "LLMatcher"  # at its start; replies take copies


class _GrammarState:
    """One reply's position in its grammar."""

    def __init__(self, matcher: "LLMatcher", end_tokens: Sequence[int]) -> None:
        self.matcher = matcher
        self.unread: Callable[[], tuple[Sequence[int], Sequence[int]]] = lambda: ((), ())  # (tokens, drafts)
        self._end_tokens = end_tokens

    def take(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if token in self._end_tokens:
                return  # the scheduler learns of it a step late
            self.matcher.consume_token(token)

    def try_draft(self, token: int) -> bool:
        """Takes a token that may yet be rejected, and so must be rolled back. False if nothing can follow it."""
        if token in self._end_tokens or self.matcher.is_error():
            return False
        return self.matcher.try_consume_tokens([token]) > 0


class GrammarManager:
    """Keeps a matcher for each constrained row, and builds each step's masks from them."""

    def __init__(self, vocabulary: Vocabulary, device: torch.device) -> None:
        self._recent = lru_cache(_RECENT_GRAMMARS)(self._compile)
        self._alive: WeakValueDictionary[str, CompiledGrammar] = WeakValueDictionary()
        self._vocabulary = vocabulary
        self._device = device
        self._states: dict[int, _GrammarState] = {}

    def warm_up(self) -> None:
        """Opens the vocabulary. That holds the GIL for about a second, which would later stall every reply."""
        with suppress(ValueError):  # the front end fails alike, and refuses all grammars
            _ = self._tokenizer

    def compile(self, source: str) -> CompiledGrammar:
        """Compiles a grammar, on any thread. A request with it then costs nothing, as long as the result is kept."""
        return self._alive.get(source) or self._alive.setdefault(source, self._recent(source))

    def add_request(self, new: NewRequest) -> None:
        """Starts a row's matcher. A reply that began elsewhere, or before a preemption, is replayed."""
        self._states.pop(new.row, None)
        if (grammar := new.params.grammar) is not None:
            state = _GrammarState(self.compile(grammar.source).matcher.deep_copy(), self._vocabulary.end_tokens)
            state.unread = lambda: (tuple(new.tokens[new.prompt_length - new.first_token :]), ())
            self._states[new.row] = state

    def masks(self, rows: Indices, drafts: Indices) -> GrammarMasks | None:
        """The masks of the spans that sample. It waits for the last step, so launch this one's forward pass first."""
        if not (grammars := self._among(rows)):
            return None
        spans = np.array(list(grammars))
        firsts = dict(zip(grammars, offsets(1 + drafts[spans]).tolist(), strict=False))
        allowed = np.full((int((1 + drafts[spans]).sum()), cdiv(self._vocabulary.size, 32)), -1, np.int32)
        guesses = {}
        drafted: list[_GrammarState] = []
        for span, state in grammars.items():
            tokens, proposed = state.unread()
            state.take(tokens)
            guesses[span] = proposed[: drafts[span]]
        reached, depth = grammars, 0
        while reached:
            self._fill(allowed, [(state, firsts[span] + depth) for span, state in reached.items()])
            reached = {s: g for s, g in reached.items() if depth < len(guesses[s]) and g.try_draft(guesses[s][depth])}
            drafted += reached.values()
            depth += 1
        for state in drafted:
            state.matcher.rollback(1)
        errors = tuple(_error(grammars[span]) if span in grammars else None for span in range(len(rows)))
        logits = positions_in_runs(offsets(1 + drafts)[spans], 1 + drafts[spans])
        return GrammarMasks(logits, pinned(allowed, self._device), errors)

    def expect(self, rows: Indices, wait: Callable[[], StepResult]) -> None:
        """Notes where the next masks will find what these rows have sampled."""

        def read(span: int) -> Callable[[], tuple[Sequence[int], Sequence[int]]]:
            return lambda: (wait().tokens[span], wait().drafts[span] if wait().drafts else ())

        for span, state in self._among(rows).items():
            state.unread = read(span)

    def _among(self, rows: Indices) -> dict[int, _GrammarState]:
        if not self._states:
            return {}
        return {span: self._states[row] for span, row in enumerate(rows.tolist()) if row in self._states}

    def _fill(self, allowed: np.ndarray, wanted: list[tuple[_GrammarState, int]]) -> None:
        from llguidance.numpy import fill_next_token_bitmask_par

        if matchers := [(state.matcher, index) for state, index in wanted if not state.matcher.is_error()]:
            fill_next_token_bitmask_par(self._threads, matchers, allowed)
        for state, index in wanted:
            if state.matcher.is_error():
                allowed[index] = -1  # the sample is about to fail, and must not do so by sampling from nothing

    def _compile(self, source: str) -> CompiledGrammar:
        return CompiledGrammar(new_matcher(self._tokenizer, source))

    @cached_property
    def _tokenizer(self) -> "LLTokenizer":
        return open_vocabulary(self._vocabulary.tokenizer_json, self._vocabulary.size, self._vocabulary.end_tokens)

    @cached_property
    def _threads(self) -> "LLExecutor":
        from llguidance import LLExecutor

        return LLExecutor(_MASK_THREADS)


def _error(state: _GrammarState) -> str | None:
    if not state.matcher.is_error():
        return None
    return f"The grammar cannot be followed any further: {' '.join(state.matcher.get_error().split())[:500]}"

"""Logprobs in the form of `/generate`."""

from collections.abc import Sequence
from typing import Any

from baton.core.messages import Logprob, SamplingParams
from baton.server.api.reply import finite
from baton.server.text.tokenizer import Tokenizer

Entry = list[float | int | str | None]  # logprob, token id, and the token's text if it was asked for
Columns = dict[str, list[Any]]  # each has one item for each position


class LogprobFormat:
    def __init__(self, tokenizer: Tokenizer, names_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._names_tokens = names_tokens

    def columns(
        self, side: str, params: SamplingParams, tokens: Sequence[int], logprobs: Sequence[Logprob | None]
    ) -> Columns:
        """`side` is input or output. The position at which scoring begins has no logprob."""
        entry = self._entry
        own = [entry(token, at.value if at else None) for token, at in zip(tokens, logprobs, strict=True)]
        columns: Columns = {f"{side}_token_logprobs": own}
        if params.top_logprobs:
            columns[f"{side}_top_logprobs"] = [at and [entry(*other) for other in at.top] for at in logprobs]
        if chosen := params.chosen_logprobs:
            columns[f"{side}_token_ids_logprobs"] = [at and list(map(entry, chosen, at.chosen)) for at in logprobs]
        return columns

    def _entry(self, token: int, logprob: float | None) -> Entry:
        text = self._tokenizer.token_text(token) if self._names_tokens else None
        return [None if logprob is None else finite(logprob), token, text]

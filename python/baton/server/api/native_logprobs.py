"""Logprobs in the form of `/generate`."""

from collections.abc import Iterable
from itertools import starmap
from typing import Any

from baton.server.api.reply import Positions
from baton.server.text.tokenizer import Tokenizer

Entry = list[float | int | str | None]  # logprob, token id, and the token's text if it was asked for
Columns = dict[str, Any]  # each has one item for each position


class LogprobFormat:
    def __init__(self, tokenizer: Tokenizer, names_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._names_tokens = names_tokens

    def columns(self, side: str, positions: Positions) -> Columns:
        """`side` is input or output."""
        params, entry = positions.params, self._entry
        columns = {f"{side}_token_logprobs": positions.array(map(entry, positions.tokens, positions.own()))}
        if params.top_logprobs:
            columns[f"{side}_top_logprobs"] = positions.array(map(self._entries, positions.top()))
        if chosen := params.chosen_logprobs:
            entries = (None if values is None else list(map(entry, chosen, values)) for values in positions.chosen())
            columns[f"{side}_token_ids_logprobs"] = positions.array(entries)
        return columns

    def _entries(self, pairs: Iterable[tuple[int, float]] | None) -> list[Entry] | None:
        return None if pairs is None else list(starmap(self._entry, pairs))

    def _entry(self, token: int, logprob: float | None) -> Entry:
        return [logprob, token, self._tokenizer.token_text(token) if self._names_tokens else None]

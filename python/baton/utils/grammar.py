"""llguidance matchers for constrained decoding, with limits that the front end and the ranks share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import msgspec

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

MAX_SOURCE_CHARACTERS = 1 << 20


class Vocabulary(msgspec.Struct, frozen=True):
    """What llguidance needs to know of a tokenizer."""

    tokenizer_json: str
    size: int
    end_tokens: tuple[int, ...]


def open_vocabulary(tokenizer_json: str, vocab_size: int, end_tokens: Sequence[int]) -> "LLTokenizer":
    """Builds llguidance's tokenizer, in about a second. Masks are `vocab_size` wide, and no text matches an id that the
    tokenizer lacks.
    """
    from llguidance import LLTokenizer

    tokenizer = msgspec.json.decode(tokenizer_json) | {"truncation": None, "padding": None}
    tokenizer["added_tokens"] = _added_tokens(tokenizer, vocab_size, max(end_tokens, default=0))
    return LLTokenizer(msgspec.json.encode(tokenizer).decode(), n_vocab=vocab_size, eos_token=list(end_tokens))


def _added_tokens(tokenizer: dict[str, Any], vocab_size: int, last_end_token: int) -> list[dict[str, Any]]:
    """A tokenizer.json may have tokens beyond the model's width, or lack an end token that its config adds."""
    added = [token for token in tokenizer.get("added_tokens", ()) if token["id"] < vocab_size]
    known = max([len(tokenizer["model"]["vocab"]), *(token["id"] + 1 for token in added)])
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    return added + [{"id": id, "content": f"<|unnamed {id}|>", **flags} for id in range(known, last_end_token + 1)]


def new_matcher(vocabulary: "LLTokenizer", source: str) -> "LLMatcher":
    """Compiles a grammar into a matcher. It never raises: an invalid grammar or a broken limit sets `is_error()`."""
    from llguidance import LLMatcher

    return LLMatcher(vocabulary, source, log_level=0, limits=_limits())


def is_valid(source: str) -> bool:
    """Checks a grammar faster than a matcher can, but misses errors that depend on the vocabulary."""
    from llguidance import LLMatcher

    is_error, _ = LLMatcher.validate_grammar_with_warnings(source, limits=_limits())
    return not is_error


def _limits() -> "LLParserLimits":
    from llguidance import LLParserLimits

    return LLParserLimits(
        max_grammar_size=500_000,
        initial_lexer_fuel=1_000_000,
        max_lexer_states=50_000,  # of up to 2 KiB each, for every sample
        # These three hold one mask to some 20 ms.
        step_lexer_fuel=200_000,
        step_max_items=50_000,
        max_items_in_row=2_000,
        verbose_errors=False,
    )

"""Tokenizing that neither holds up the streams nor spends long on a text that cannot fit."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from baton.server.checks import too_long
from baton.server.text.tokenizer import Tokenizer
from baton.server.types import ModelCard

_INLINE_CHARACTERS = 1024  # shorter texts are tokenized in less time than a thread takes to wake
_SLICE_CHARACTERS = 1 << 16
_TOKENS_PER_CUT = 32  # more than cutting a text can add to its count
_LONG_TEXT_THREADS = ThreadPoolExecutor(2, "long-text")

T = TypeVar("T")


async def in_thread(work: Callable[[], T], length: int) -> T:
    """Runs work off the loop. Long texts have threads of their own, and so hold up no ordinary prompt."""
    threads = _LONG_TEXT_THREADS if length > _SLICE_CHARACTERS else None
    return await asyncio.get_running_loop().run_in_executor(threads, work)


async def encode_text(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    if len(text) <= _INLINE_CHARACTERS:
        return tokenizer.encode(text, add_special_tokens=add_special_tokens)
    return await in_thread(partial(tokenizer.encode, text, add_special_tokens=add_special_tokens), len(text))


async def without_excess(tokenizer: Tokenizer, card: ModelCard, text: str) -> str:
    """Refuses a text that is far too long; or, if the server truncates, returns a beginning that still is too long.

    Counts slice by slice: tokenizing takes over a hundred bytes a character, and cannot be interrupted.
    """
    if len(text) <= max(_SLICE_CHARACTERS, card.context_length):
        return text
    tokens = 0
    for start in range(0, len(text), _SLICE_CHARACTERS):
        end = start + _SLICE_CHARACTERS
        tokens += len(await in_thread(partial(tokenizer.encode, text[start:end]), len(text))) - _TOKENS_PER_CUT
        if tokens > card.context_length:
            if card.truncates:
                return text[:end]
            raise too_long(card, f"over {tokens} for its prompt")
    return text


async def needed_part(tokenizer: Tokenizer, text: str, limit: int, keeps_end: bool) -> str:
    """The start or end of a text that still has more than `limit` tokens, so that the rest is never tokenized."""
    tokens = 0
    for size in range(_SLICE_CHARACTERS, len(text), _SLICE_CHARACTERS):
        start = len(text) - size if keeps_end else size - _SLICE_CHARACTERS
        tokens += len(await encode_text(tokenizer, text[start : start + _SLICE_CHARACTERS], False)) - _TOKENS_PER_CUT
        if tokens > limit:
            return text[start:] if keeps_end else text[:size]
    return text

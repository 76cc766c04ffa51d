"""vLLM's fields for how a prompt becomes tokens, on OpenAI's routes."""

from collections.abc import Sequence
from typing import ClassVar, Literal

from pydantic import Field

from baton.errors import RequestError
from baton.server.api.schema import Schema
from baton.server.batch import prompt_at
from baton.server.checks import need_tokenizer
from baton.server.encoding import encode_text
from baton.server.frontend import Frontend
from baton.server.pacing import paced
from baton.server.text.tokenizer import Tokenizer

Side = Literal["left", "right"]

_SLICE_CHARACTERS = 1 << 16
_TOKENS_PER_CUT = 32  # more than cutting a text can add to its count


class PromptFields(Schema):
    usual_truncation_side: ClassVar[Side] = "left"

    add_special_tokens: bool = True
    truncate_prompt_tokens: int | None = Field(None, ge=-1)  # -1 is as many as fit
    truncation_side: Side | None = None

    async def token_ids(
        self, frontend: Frontend, prompts: Sequence[str | list[int]], new_tokens: int
    ) -> list[list[int]]:
        rows = []
        async for index, prompt in paced(enumerate(prompts)):
            with prompt_at(index, len(prompts)):
                rows.append(await self.encode(frontend, prompt, new_tokens, self.add_special_tokens))
        return rows

    async def encode(self, frontend: Frontend, prompt: str | list[int], new_tokens: int, special: bool) -> list[int]:
        """The special tokens that the tokenizer adds survive truncation, and count towards its limit."""
        if (limit := self.truncate_prompt_tokens) is None:
            return await frontend.encode(prompt, add_special_tokens=special) if isinstance(prompt, str) else prompt
        if limit == 0:
            raise RequestError("truncate_prompt_tokens must be -1 or at least 1.", param="truncate_prompt_tokens")
        card, side = frontend.card, self.truncation_side or self.usual_truncation_side
        # One token over the context is refused like any more would be.
        limit = max(1, card.longest_prompt(new_tokens)) if limit == -1 else min(limit, card.context_length + 1)
        if not isinstance(prompt, str):
            return _cut(prompt, limit, side)
        need_tokenizer(card, "A prompt in text", "prompt")
        tokenizer = frontend.tokenizer
        before, after = tokenizer.added_around if special else ([], [])
        tokens = await encode_text(tokenizer, await _enough(tokenizer, prompt, limit, side), False)
        return _cut([*before, *_cut(tokens, max(0, limit - len(before) - len(after)), side), *after], limit, side)


def _cut(tokens: list[int], limit: int, side: Side) -> list[int]:
    return tokens[max(0, len(tokens) - limit) :] if side == "left" else tokens[:limit]


async def _enough(tokenizer: Tokenizer, text: str, limit: int, side: Side) -> str:
    """An end of the text that still has more than `limit` tokens, so that the rest is never tokenized."""
    tokens = 0
    for size in range(_SLICE_CHARACTERS, len(text), _SLICE_CHARACTERS):
        start = len(text) - size if side == "left" else size - _SLICE_CHARACTERS
        tokens += len(await encode_text(tokenizer, text[start : start + _SLICE_CHARACTERS], False)) - _TOKENS_PER_CUT
        if tokens > limit:
            return text[start:] if side == "left" else text[:size]
    return text

"""SGLang's `/tokenize` and `/detokenize`."""

from typing import Any

from pydantic import Field, model_validator

from baton.server.api.chat_request import ChatFields, ChatRequest
from baton.server.api.conversation import Message
from baton.server.api.parsing import Items, Json, Objects, Schema
from baton.server.api.request import as_batch, is_batch
from baton.server.api.unsupported import refuse_unsupported
from baton.server.checks import check_token_ids, need_tokenizer, prompt_at
from baton.server.frontend import Frontend
from baton.server.text.encode import encode_text, in_thread
from baton.utils.errors import RequestError
from baton.utils.tasks import paced

MAX_CHARACTERS = 1 << 22  # a text may exceed the context, as a client may be asking whether it does
_INLINE_TOKENS = 4096


class TokenizeRequest(ChatFields):
    """The body of `/tokenize`: texts, or a chat."""

    model: Any = None  # chooses among a gateway's models
    prompt: str | Objects[str] | None = None
    messages: Objects[Message] = Field(default_factory=list)
    add_special_tokens: bool = True  # to a prompt; a chat gets them from its template
    add_generation_prompt: bool = True

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, fields: Any) -> Any:
        """A client may send the whole body of a chat, to count its tokens."""
        if isinstance(fields, dict):
            refuse_unsupported(fields, {*cls.model_fields, *ChatRequest.model_fields} - {"truncate_prompt_tokens"}, {})
        return fields


class DetokenizeRequest(Schema):
    """The body of `/detokenize`."""

    model: Any = None
    tokens: Items[int] | Objects[Items[int]]
    skip_special_tokens: bool = True


async def tokenize(frontend: Frontend, body: TokenizeRequest) -> Json:
    need_tokenizer(frontend.card, "This route")
    if (body.prompt is None) != bool(body.messages):
        raise RequestError("Send either prompt or messages.", param="prompt")
    prompt, special = body.prompt, body.add_special_tokens
    if prompt is None:
        prompt = await body.render(frontend, body.calls(frontend.card), body.add_generation_prompt)
        special = body.adds_special_tokens(frontend, prompt)
    texts = [prompt] if isinstance(prompt, str) else prompt
    if sum(map(len, texts)) > MAX_CHARACTERS:
        param = "messages" if body.messages else "prompt"
        raise RequestError(f"{param} has more than {MAX_CHARACTERS} characters.", param=param)
    rows = [await encode_text(frontend.tokenizer, text, special) async for text in paced(texts)]
    tokens, count = (rows[0], len(rows[0])) if isinstance(prompt, str) else (rows, list(map(len, rows)))
    return {"tokens": tokens, "count": count, "max_model_len": frontend.card.context_length}


async def detokenize(frontend: Frontend, body: DetokenizeRequest) -> Json:
    need_tokenizer(frontend.card, "This route")
    rows = [row for row in as_batch(body.tokens) if isinstance(row, list)]

    def decode() -> list[str]:
        for index, row in enumerate(rows):
            with prompt_at(index, len(rows)):
                check_token_ids(row, frontend.card, "tokens")
        return [frontend.tokenizer.decode(row, skip_special_tokens=body.skip_special_tokens) for row in rows]

    length = sum(map(len, rows)) + len(rows)
    texts = await in_thread(decode, length) if length > _INLINE_TOKENS else decode()
    return {"text": texts if is_batch(body.tokens) else texts[0]}

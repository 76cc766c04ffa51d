"""OpenAI's `/v1/chat/completions`, and the parser of a chat's samples that the other APIs use too."""

import asyncio
import secrets
import string
from collections.abc import Sequence
from functools import cache, partial

from msgspec import Raw, Struct, json

from baton.core.messages import Finish, FinishReason
from baton.parsers.parts import Kind, Part
from baton.parsers.reply import ReplyParser, Syntax
from baton.server.api.chat_request import ChatRequest
from baton.server.api.openai_base import OpenAIReply
from baton.server.api.parsing import Json
from baton.server.api.reply import NUMBERS_AT_ONCE, Reply, Sample
from baton.server.frontend import Frontend
from baton.server.text.fitting import CALL_ID_LENGTH
from baton.server.text.tokenizer import Tokenizer
from baton.server.types import Delta, Job
from baton.utils.tasks import paced


class ChatParser:
    """The parser of one sample of a chat. It leaves out what the request has not asked to see."""

    def __init__(self, request: ChatRequest, syntax: Syntax, tokenizer: Tokenizer, sample: Sample) -> None:
        self._parser = ReplyParser(syntax)
        self._syntax, self._tokenizer, self._sample = syntax, tokenizer, sample
        self._may_call_several = request.parallel_tool_calls
        self._shows_reasoning = request.include_reasoning and not request.reasoning.exclude
        self._earlier_calls = request.earlier_calls
        self._has_called = False

    async def parse_whole(self) -> list[Part]:
        sample = self._sample
        is_slow = self._syntax.markers and len(sample.tokens) > NUMBERS_AT_ONCE  # it would hold up every stream
        return await asyncio.to_thread(self.feed, sample.text) if is_slow else self.feed(sample.text)

    def feed(self, text: str) -> list[Part]:
        """Takes the text that the sample has just gained."""
        parser, sample = self._parser, self._sample
        if sample.finish is None:
            parts = parser.feed(text)
        else:
            parts = parser.feed(text, is_last=True, has_stopped=self._has_stopped(sample.finish))
            if parser.thinking_end is not None:
                tokens = list(map(self._tokenizer.token_bytes, sample.tokens))
                sample.reasoning_tokens = parser.thinking_end.tokens_before(tokens)
        return [part for part in parts if part.kind is Kind.CONTENT or self._is_shown(part)]

    def call_id(self, call: Part) -> str:
        form = self._syntax.calls.call_id if self._syntax.calls else ""
        return form.format(name=call.name, number=self._earlier_calls + call.index) or _random_id()

    def is_flawed(self, call: Part) -> bool:
        return bool(self._parser.flawed_calls >> call.index & 1)

    def ends_in_calls(self, finish: Finish) -> bool:
        """Whether the reply waits for the results of calls, all of which have sound arguments."""
        flawed = self._parser.flawed_calls if self._may_call_several else self._parser.flawed_calls & 1
        return finish.reason is FinishReason.STOP and self._has_called and not flawed

    def _is_shown(self, part: Part) -> bool:
        if part.kind is Kind.REASONING:
            return self._shows_reasoning
        self._has_called = True
        return self._may_call_several or part.index == 0

    def _has_stopped(self, finish: Finish) -> bool:
        """Whether the model ended its reply. A stop string cuts it off, unless it is a marker such as a closing tag."""
        if finish.reason is not FinishReason.STOP:
            return False
        return not isinstance(finish.matched, str) or finish.matched.strip() in self._syntax.markers


class ChatReply(OpenAIReply):
    """A chat completion or its chunks, with the text parsed into reasoning, content and tool calls."""

    body_object = "chat.completion"
    event_object = "chat.completion.chunk"

    def __init__(
        self, frontend: Frontend, request: ChatRequest, request_id: str, jobs: Sequence[Job], syntax: Syntax
    ) -> None:
        super().__init__(frontend, request, request_id, jobs)
        self._parsers = [ChatParser(request, syntax, frontend.tokenizer, sample) for sample in self.samples]
        self._parsed: dict[int, list[Part]] = {}
        self._spell = cache(partial(_spelling, frontend.tokenizer))

    async def prepare_body(self) -> None:
        async for sample in paced(self.samples):
            self._parsed[sample.index] = await self._parsers[sample.index].parse_whole()

    def whole_content(self, sample: Sample) -> Json:
        fields = self._fields(sample, self._parsed.pop(sample.index))
        message = {"role": "assistant", "content": None if "tool_calls" in fields else ""} | fields
        return {"message": message} | self.token_ids(sample)

    def added_content(self, sample: Sample, delta: Delta, is_first: bool) -> Json | None:
        fields, ids = self._fields(sample, self._parsers[sample.index].feed(delta.text)), self.token_ids(delta)
        if not (fields or delta.logprobs or delta.finish or ids):
            return None
        return {"delta": ({"role": "assistant"} if is_first else {}) | (fields or {"content": ""})} | ids

    def token_ids(self, part: Sample | Delta) -> Json:
        """The token ids, under vLLM's name and under SGLang's."""
        ids = super().token_ids(part)
        return ids and ids | {"response_token_ids": ids["token_ids"]}

    def finish_reason(self, sample: Sample, finish: Finish) -> str:
        has_called = self._parsers[sample.index].ends_in_calls(finish)
        return "tool_calls" if has_called else super().finish_reason(sample, finish)

    def _fields(self, sample: Sample, parts: list[Part]) -> Json:
        if len(parts) == 1 and parts[0].kind is Kind.CONTENT:  # as for most tokens
            return {"content": parts[0].text}
        fields = {
            "reasoning_content": "".join(part.text for part in parts if part.kind is Kind.REASONING),
            "content": "".join(part.text for part in parts if part.kind is Kind.CONTENT),
            "tool_calls": [self._call(sample, part) for part in parts if part.kind is Kind.CALL],
        }
        return {name: value for name, value in fields.items() if value}

    def _call(self, sample: Sample, call: Part) -> Json:
        place = {"index": call.index} if self.streamed else {}
        if call.name is None:
            return place | {"function": {"arguments": call.text}}
        id = self._parsers[sample.index].call_id(call)
        return place | {"id": id, "type": "function", "function": {"name": call.name, "arguments": call.text}}

    def format_logprobs(self, sample: Sample, part: Sample | Delta, is_first: bool) -> Json:
        positions, spell = sample.scored(part), self._spell
        content = (
            _Position(*spell(token), own, [_Alternative(*spell(other), value) for other, value in top or ()])
            for token, own, top in zip(positions.tokens, positions.own(), positions.top(), strict=True)
        )
        return {"content": positions.array(content)}


class _Alternative(Struct, gc=False):
    """A token and its logprob, in OpenAI's shape."""

    token: str
    bytes: Raw
    logprob: float | None


class _Position(_Alternative, gc=False):
    """A sampled token with its logprob and its likeliest alternatives."""

    top_logprobs: list[_Alternative]


def _spelling(tokenizer: Tokenizer, token: int) -> tuple[str, Raw]:
    return tokenizer.token_text(token), Raw(json.encode(list(tokenizer.token_bytes(token))))


def _random_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(CALL_ID_LENGTH))


async def prepare(frontend: Frontend, body: Json) -> Reply:
    request = await ChatRequest.read(frontend, body)
    jobs, syntax = await request.admitted_jobs(frontend, "chatcmpl-")
    return ChatReply(frontend, request, jobs[0].rid, jobs, syntax)

"""OpenAI's `/v1/chat/completions`."""

import asyncio
import secrets
import string
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, Self

from msgspec import Raw, Struct, json
from pydantic import AliasChoices, Field, model_validator

from baton.core.messages import Finish, FinishReason
from baton.parsers.parts import ParsedCall
from baton.parsers.reasoning import Thinking
from baton.parsers.reply import ReplyParser, Syntax
from baton.server.api.constraints import checked_grammar
from baton.server.api.conversation import Message, ToolFields
from baton.server.api.openai_base import OpenAIReply, OpenAIRequest
from baton.server.api.parsing import Json, Objects, Schema
from baton.server.api.reply import NUMBERS_AT_ONCE, Reply, Sample
from baton.server.api.unsupported import FOREIGN_TO_CHAT, THINKING_BUDGET, unsupported
from baton.server.checks import longest_with_logprobs
from baton.server.frontend import Frontend
from baton.server.grammars.source import Calls
from baton.server.text.fitting import CALL_ID_LENGTH, UnshownTools
from baton.server.text.tokenizer import Tokenizer
from baton.server.types import Delta, Job
from baton.utils.errors import RequestError
from baton.utils.modes import Mode
from baton.utils.tasks import paced

Effort = str | float

_TYPES = ("enabled", "disabled", "adaptive")


class ThinkingSwitch(Schema):
    """The field `reasoning` as OpenRouter has it, or `thinking` as Anthropic and DeepSeek do."""

    effort: Effort | None = Field(default=None, validation_alias=AliasChoices("effort", "reasoning_effort"))
    enabled: bool | None = Field(default=None, validation_alias=AliasChoices("enabled", "enable"))
    type: str | None = None
    exclude: bool = False
    budget_tokens: int | None = None
    max_tokens: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_any_form(cls, fields: Any) -> Any:
        if isinstance(fields, str):
            return {"type" if fields in _TYPES else "effort": fields}
        return {"enabled": fields} if isinstance(fields, bool) else fields

    def is_on(self) -> bool | None:
        return self.enabled if self.type is None else self.type != "disabled"


class EffortFields(Schema):
    """The fields that turn reasoning on or off, or set its effort."""

    reasoning_effort: Effort | None = None
    reasoning: ThinkingSwitch = Field(default_factory=ThinkingSwitch)
    thinking: ThinkingSwitch = Field(default_factory=ThinkingSwitch)
    enable_thinking: bool | None = None

    @model_validator(mode="after")
    def _refuse_budgets(self) -> Self:
        for name, switch in (("reasoning", self.reasoning), ("thinking", self.thinking)):
            if switch.is_on() is not False and (switch.budget_tokens or switch.max_tokens):
                key = "budget_tokens" if switch.budget_tokens else "max_tokens"
                raise unsupported(f"{name}.{key}", THINKING_BUDGET)
        return self

    def effort_variables(self) -> Json:
        """The template's variables, ranked as in SGLang. DeepSeek reads `thinking`, and Qwen `enable_thinking`."""
        effort = _first(self.thinking.effort, self.reasoning.effort, self.reasoning_effort)
        effort = "none" if effort == "off" else effort
        by_effort = None if effort is None else effort != "none"
        is_on = _first(self.thinking.is_on(), self.enable_thinking, by_effort, self.reasoning.is_on())
        variables = {"reasoning_effort": effort, "thinking": is_on, "enable_thinking": is_on}
        return {name: value for name, value in variables.items() if value is not None}


def _first(*values: object) -> object:
    return next((value for value in values if value not in (None, "")), None)


class ChatFields(ToolFields, EffortFields):
    """The fields that decide a chat's prompt. `/tokenize` takes them too."""

    messages: Objects[Message] = Field(min_length=1)
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: Json = Field(default_factory=dict)
    documents: Objects[Json] = Field(default_factory=list)

    @property
    def continues(self) -> bool:
        return self.continue_final_message or self.messages[-1].is_prefix

    async def render(self, frontend: Frontend, calls: Calls | None, opens_reply: bool = True) -> str:
        """Applies the chat template. No parser flag may change the prompt: a prefill worker often lacks them."""
        tools = self.tools_for_template()
        options: Json = {"unshown_tools": _unshown_tools(frontend, calls)} if tools else {}
        if self.documents:
            options["documents"] = self.documents
        return await frontend.renderer.render(
            [message.for_template(f"messages[{i}]") async for i, message in paced(enumerate(self.messages))],
            tools=tools,
            add_generation_prompt=opens_reply and not self.continues,
            continue_final_message=self.continues,
            variables=self.effort_variables() | self.chat_template_kwargs,
            **options,
        )

    def adds_special_tokens(self, frontend: Frontend, text: str) -> bool:
        """Whether the tokenizer adds its special tokens: only if the client asks, and never a second BOS."""
        if not (self.add_special_tokens and "add_special_tokens" in self.model_fields_set):
            return False
        bos = frontend.text_files.special_tokens.get("bos_token")
        return not (bos and text.lstrip().startswith(bos))


def _unshown_tools(frontend: Frontend, calls: Calls | None) -> UnshownTools:
    """What to do if the template hides tools. Only a decode worker knows whether a parser can read calls."""
    if calls is None:
        return UnshownTools.LISTED if frontend.mode is Mode.PREFILL else UnshownTools.REFUSED
    return UnshownTools.NEEDLESS if calls.is_required else UnshownTools.LISTED


class ChatRequest(OpenAIRequest, ChatFields):
    """The body of `/v1/chat/completions`."""

    foreign_fields = FOREIGN_TO_CHAT
    takes_model_defaults = True

    add_special_tokens: bool = False
    logprobs: bool = False
    top_logprobs: int = 0
    separate_reasoning: bool = True
    stream_reasoning: bool = True
    include_reasoning: bool = True

    def field_names(self) -> dict[str, str]:
        return super().field_names() | {"prompt": "messages"}

    async def job(self, frontend: Frontend) -> tuple[Job, Syntax]:
        """Renders and tokenizes the chat. Also returns what to look for in its replies."""
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        calls = self.calls(frontend.card)
        text = await self.render(frontend, calls)
        new_tokens = self.with_preferred(frontend.card).max_new_tokens or 1
        prompt = await self.encode(frontend, text, new_tokens, self.adds_special_tokens(frontend, text))
        thinking = self._thinking(frontend, text, self.messages[-1].text("messages"))
        form = await self.form(frontend)
        is_enforced = calls is not None and (form is not None or calls.need_grammar)
        syntax = Syntax(
            thinking,
            self.separate_reasoning,
            self.stream_reasoning,
            calls.format if calls else None,
            {callee.name: callee.parameters for callee in calls.callees} if calls else {},
            is_enforced=is_enforced or form is not None,
            is_json=form is not None and form.param not in ("regex", "ebnf"),  # those may spell calls out
            reasoning=frontend.card.reasoning,
        )
        grammar = await checked_grammar(frontend, thinking, form, calls if is_enforced else None)
        limit = self._default_limit(frontend.card.context_length - len(prompt))
        top_logprobs = self.top_logprobs if self.logprobs else None
        template = self.job_template(frontend.card, limit)
        template.markers = syntax.markers
        ends = [frontend.tokenizer.added_token(marker) for marker in syntax.stop_markers if not template.ignore_eos]
        stops = (*template.params.stop_token_ids, *(token for token in ends if token is not None))
        job = template.with_prompt(prompt, thinking, top_logprobs=top_logprobs, grammar=grammar, stop_token_ids=stops)
        return job, syntax

    def _default_limit(self, room_left: int) -> int:
        """The default `max_tokens`. It is at least 1, so a prompt that fills the context is refused as too long."""
        if self.logprobs:
            room_left = min(room_left, longest_with_logprobs(self.n, self.top_logprobs))
        return max(1, room_left)

    def _thinking(self, frontend: Frontend, prompt: str, last_message: str) -> Thinking:
        if frontend.card.reasoning_parser is None:
            return Thinking.OVER
        return frontend.card.reasoning.thinking_after(prompt, begun_reply=last_message if self.continues else "")


class ChatReply(OpenAIReply):
    """A chat completion or its chunks, with the text parsed into reasoning, content and tool calls."""

    body_object = "chat.completion"
    event_object = "chat.completion.chunk"

    def __init__(
        self, frontend: Frontend, request: ChatRequest, request_id: str, jobs: Sequence[Job], syntax: Syntax
    ) -> None:
        super().__init__(frontend, request, request_id, jobs)
        self._parsers: defaultdict[int, ReplyParser] = defaultdict(lambda: ReplyParser(syntax))
        self._may_call_several = request.parallel_tool_calls
        self._shows_reasoning = request.include_reasoning and not request.reasoning.exclude
        self._markers = syntax.markers
        self._id_form = syntax.calls.call_id if syntax.calls else ""
        self._earlier_calls = sum(len(message.tool_calls) for message in request.messages)
        self._callers: set[int] = set()
        self._parsed: dict[int, Json] = {}
        self._tokenizer = frontend.tokenizer
        self._spell = cache(partial(_spelling, frontend.tokenizer))

    async def prepare_body(self) -> None:
        async for sample in paced(self.samples):
            parse = partial(self._parse, sample, sample.text)
            is_slow = self._markers and len(sample.tokens) > NUMBERS_AT_ONCE  # it would hold up every stream
            self._parsed[sample.index] = await asyncio.to_thread(parse) if is_slow else parse()

    def whole_content(self, sample: Sample) -> Json:
        fields = self._parsed.pop(sample.index)
        message = {"role": "assistant", "content": None if "tool_calls" in fields else ""} | fields
        return {"message": message} | self.token_ids(sample)

    def added_content(self, sample: Sample, delta: Delta, is_first: bool) -> Json | None:
        fields, ids = self._parse(sample, delta.text), self.token_ids(delta)
        if not (fields or delta.logprobs or delta.finish or ids):
            return None
        return {"delta": ({"role": "assistant"} if is_first else {}) | (fields or {"content": ""})} | ids

    def token_ids(self, part: Sample | Delta) -> Json:
        """The token ids, under vLLM's name and under SGLang's."""
        ids = super().token_ids(part)
        return ids and ids | {"response_token_ids": ids["token_ids"]}

    def finish_reason(self, sample: Sample, finish: Finish) -> str:
        has_called = finish.reason is FinishReason.STOP and sample.index in self._callers
        flawed = self._parsers[sample.index].first_flawed_call
        are_sound = flawed is None or (flawed > 0 and not self._may_call_several)
        return "tool_calls" if has_called and are_sound else super().finish_reason(sample, finish)

    def _has_stopped(self, finish: Finish | None) -> bool:
        """Whether the model ended its reply. A stop string cuts it off, unless it is a marker such as a closing tag."""
        if finish is None or finish.reason is not FinishReason.STOP:
            return False
        return not isinstance(finish.matched, str) or finish.matched.strip() in self._markers

    def _parse(self, sample: Sample, text: str) -> Json:
        parser = self._parsers[sample.index]
        parts = parser.feed(text, is_last=sample.finish is not None, has_stopped=self._has_stopped(sample.finish))
        if sample.finish is not None and parser.thinking_end is not None:
            tokens = list(map(self._tokenizer.token_bytes, sample.tokens))
            sample.reasoning_tokens = parser.thinking_end.tokens_before(tokens)
        if not (parts.reasoning or parts.calls):
            return {"content": parts.content} if parts.content else {}
        calls = [self._call(call) for call in parts.calls if self._may_call_several or call.index == 0]
        if calls:
            self._callers.add(sample.index)
        reasoning = parts.reasoning if self._shows_reasoning else ""
        fields = {"reasoning_content": reasoning, "content": parts.content, "tool_calls": calls}
        return {name: value for name, value in fields.items() if value}

    def _call(self, call: ParsedCall) -> Json:
        place = {"index": call.index} if self.streamed else {}
        if call.name is None:
            return place | {"function": {"arguments": call.arguments}}
        id = self._id_form.format(name=call.name, number=self._earlier_calls + call.index) or _random_id()
        return place | {"id": id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}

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
    request_id = request.request_id("chatcmpl-")
    with request.in_own_words():
        job, syntax = await request.job(frontend)
        await request.admit(frontend, request_id, jobs := [job])
    return ChatReply(frontend, request, request_id, jobs, syntax)

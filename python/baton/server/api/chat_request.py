"""The request of `/v1/chat/completions`, into which the other APIs for conversations are translated too."""

from functools import cached_property
from typing import Any, Self

from pydantic import AliasChoices, Field, model_validator

from baton.parsers.reasoning import Thinking
from baton.parsers.reply import Syntax
from baton.server.api.constraints import checked_grammar
from baton.server.api.conversation import Message, ToolFields
from baton.server.api.openai_base import OpenAIRequest
from baton.server.api.parsing import Items, Json, Objects, Schema
from baton.server.api.request import shorten_reply
from baton.server.api.unsupported import FOREIGN_TO_CHAT, THINKING_BUDGET, unsupported
from baton.server.checks import longest_reply, too_long
from baton.server.frontend import Frontend
from baton.server.grammars.source import Calls
from baton.server.text.fitting import UnshownTools
from baton.server.types import Job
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
            variables=frontend.card.template_variables | self.effort_variables() | self.chat_template_kwargs,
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

    input_ids: Items[int] = Field(default_factory=list)  # the messages as a router has rendered them
    add_special_tokens: bool = False
    logprobs: bool = False
    top_logprobs: int = 0
    separate_reasoning: bool = True
    stream_reasoning: bool = True
    include_reasoning: bool = True

    def field_names(self) -> dict[str, str]:
        return super().field_names() | {"prompt": "input_ids" if self.input_ids else "messages"}

    @cached_property
    def earlier_calls(self) -> int:
        return sum(len(message.tool_calls) for message in self.messages)

    async def admitted_jobs(
        self, frontend: Frontend, id_prefix: str, *, least_room: int | None = None
    ) -> tuple[list[Job], Syntax]:
        """Builds and admits the one job. If `least_room` tokens fit for the reply, a higher limit is lowered."""
        request_id = self.request_id(id_prefix)
        with self.renaming_params():
            job, syntax = await self.job(frontend)
            if least_room is not None:
                if len(job.prompt) > frontend.card.longest_prompt(least_room):
                    raise too_long(frontend.card, f"{len(job.prompt)} for its prompt and {least_room} for the reply")
                shorten_reply(job, frontend.card)
            await self.admit(frontend, request_id, jobs := [job])
        return jobs, syntax

    async def job(self, frontend: Frontend) -> tuple[Job, Syntax]:
        """Renders and tokenizes the chat. Also returns what to look for in its replies."""
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        calls = self.calls(frontend.card)
        text = await self.render(frontend, calls)
        new_tokens = self.with_preferred(frontend.card).max_new_tokens or 1
        adds_special_tokens = self.adds_special_tokens(frontend, text)
        prompt = await self.encode(frontend, self.input_ids or text, new_tokens, adds_special_tokens)
        thinking = self._thinking(frontend, text, self.messages[-1].text("messages"))
        constraint = await self.constraint(frontend)
        is_enforced = calls is not None and (constraint is not None or calls.need_grammar)
        syntax = Syntax(
            thinking,
            self.separate_reasoning,
            self.stream_reasoning,
            calls.format if calls else None,
            {callee.name: callee.parameters for callee in calls.callees} if calls else {},
            is_enforced=is_enforced or constraint is not None,
            is_json=constraint is not None and constraint.param not in ("regex", "ebnf"),  # those may spell calls out
            reasoning=frontend.card.reasoning,
        )
        grammar = await checked_grammar(frontend, thinking, constraint, calls if is_enforced else None)
        top_logprobs = self.top_logprobs if self.logprobs else None
        template = self.job_template(frontend.card, longest_reply(frontend.card, len(prompt), self.n, top_logprobs))
        template.markers = syntax.markers
        ends = [frontend.tokenizer.added_token(marker) for marker in syntax.stop_markers if not template.ignore_eos]
        stops = (*template.params.stop_token_ids, *(token for token in ends if token is not None))
        job = template.with_prompt(prompt, thinking, top_logprobs=top_logprobs, grammar=grammar, stop_token_ids=stops)
        return job, syntax

    def _thinking(self, frontend: Frontend, prompt: str, last_message: str) -> Thinking:
        if frontend.card.reasoning_parser is None:
            return Thinking.OVER
        return frontend.card.reasoning.thinking_after(prompt, begun_reply=last_message if self.continues else "")

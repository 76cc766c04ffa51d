"""Structured output: the fields that constrain the form of a reply, and how they become a checked grammar."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Literal, NamedTuple

from pydantic import AliasChoices, ConfigDict, Field

from baton.core.messages import Grammar
from baton.core.tokens import TokenIds
from baton.parsers.reasoning import Thinking
from baton.server.api.parsing import Json, Schema, decode_object
from baton.server.checks import need_autoregression, need_tokenizer, prompt_at
from baton.server.frontend import Frontend
from baton.server.grammars.keywords import KEYWORDS, outline
from baton.server.grammars.source import Calls, json_part, lark_part, regex_part, write_grammar
from baton.utils.errors import RequestError
from baton.utils.tasks import paced

_ENDING_TOKENS = 16  # of a prompt: enough for a marker and the white space after it
_SCHEMA_KEYS = ("schema", "schema_", "json_schema", "parameters", "input_schema", "inputSchema")
_ANY_VALUE: Json = {"allOf": [True]}


class Constraint(NamedTuple):
    """The constraint on an answer, as one part of an llguidance grammar."""

    param: str  # the field that asked for it
    part: Json


def _schema_in(holder: Json, param: str) -> Json | None:
    """Finds a schema that is bare or has a name around it. Taken for a schema, the wrapper would allow anything."""
    inner = next((holder[key] for key in _SCHEMA_KEYS if holder.get(key) is not None), None)
    if inner is not None and "properties" not in holder:
        if not isinstance(inner, dict):
            raise RequestError(f"{param}.schema: should be an object.", param=f"{param}.schema")
        return _schema_in(inner, param) or _ANY_VALUE
    if holder.keys() & KEYWORDS:
        return holder
    _refuse_strays(holder, param)
    return None


def _refuse_strays(fields: Json, param: str) -> None:
    for name, value in fields.items():
        if value and isinstance(value, dict):
            raise RequestError(f"{param} has no schema, and {name[:100]!r} is no place for one.", param=param)


class ResponseFormat(Schema):
    """OpenAI's `response_format`, in the forms that clients send."""

    model_config = ConfigDict(extra="allow")

    type: Literal["text", "json_object", "json_schema"] | None = None
    json_schema: Json | None = None
    body: Json | None = Field(default=None, validation_alias=AliasChoices("schema", "response_schema"))

    @cached_property
    def required_schema(self) -> Json | None:
        """The schema, which is looked for once, however many prompts share it."""
        places = {"response_format.json_schema": self.json_schema, "response_format.schema": self.body}
        found = [schema for param, holder in places.items() if holder and (schema := _schema_in(holder, param))]
        if self.type == "text":  # typed clients send an empty schema for none
            found = [schema for schema in found if schema is not _ANY_VALUE]
        if found and (self.type == "text" or found[0] != found[-1]):
            reason = "the type text takes none" if self.type == "text" else "json_schema and schema differ"
            raise RequestError(f"response_format has a schema too many: {reason}.", param="response_format")
        if found:
            return found[0]
        _refuse_strays(self.model_extra or {}, "response_format")
        if self.type == "json_schema" and self.json_schema is None and self.body is None:
            raise RequestError("response_format.json_schema: is required.", param="response_format.json_schema")
        return {"type": "object"} if self.type in ("json_object", "json_schema") else None


class ConstraintFields(Schema):
    """SGLang's fields for structured output. Clients send an empty string to mean none."""

    json_schema: str | Json = ""
    regex: str = ""
    ebnf: str = ""

    def constraint_fields(self) -> dict[str, str | Json]:
        given = {"json_schema": self.json_schema, "regex": self.regex, "ebnf": self.ebnf}
        return {param: value for param, value in given.items() if value != ""}

    async def constraint(self, frontend: Frontend) -> Constraint | None:
        if not (given := self.constraint_fields()):
            return None
        (param, value), *others = given.items()
        if others:
            raise RequestError(f"Send at most one of {' and '.join(given)}.", param=param)
        need_tokenizer(frontend.card, param, param)
        if not isinstance(value, str):
            return Constraint(param, json_part(_schema_in(value, param) or value))
        if param == "regex":
            return Constraint(param, regex_part(value))
        if param == "ebnf":
            return Constraint(param, lark_part(await frontend.grammars.lark_from_gbnf(value, param)))
        try:
            schema = decode_object(value.encode(), param)
        except RequestError as error:
            raise RequestError(error.message, param=param, code="invalid_grammar") from None
        return Constraint(param, json_part(_schema_in(schema, param) or schema))


async def checked_grammar(
    frontend: Frontend, thinking: Thinking, constraint: Constraint | None, calls: Calls | None = None
) -> Grammar | None:
    if constraint is not None:
        need_autoregression(frontend.card, "Structured output", constraint.param)
    elif calls is not None:
        param = "tool_choice" if calls.is_required or calls.are_some_barred else "tools"
        need_autoregression(frontend.card, "A strict tool, or a forced or restricted tool call,", param)
    else:
        return None

    async def checked(calls: Calls | None) -> Grammar:
        answer = constraint.part if constraint else None
        source = write_grammar(frontend.tokenizer.added_token, thinking, answer, calls, frontend.card.reasoning)
        return Grammar(await frontend.grammars.adapt(source, constraint.param if constraint and not calls else "tools"))

    try:
        return await checked(calls)
    except RequestError as error:
        if calls is None or error.code != "invalid_grammar":
            raise
    if constraint is not None:
        await checked(None)  # so that an error names the field that is at fault
    # The tools may be too costly together.
    callees = [c if c.is_strict else replace(c, parameters=outline(c.parameters)) async for c in paced(calls.callees)]
    return await checked(replace(calls, callees=callees))


async def raw_grammars(
    frontend: Frontend,
    prompts: Sequence[TokenIds],
    fields: Sequence[ConstraintFields],
    otherwise: Thinking = Thinking.OVER,
) -> list[Grammar | None]:
    """The grammar of each raw prompt, which has no chat template. Prompts that share their fields share one grammar."""
    made: dict[tuple[int, Thinking], Grammar | None] = {}
    grammars = []
    async for index, (prompt, own) in paced(enumerate(zip(prompts, fields, strict=True))):
        thinking = raw_thinking(frontend, prompt, otherwise) if own.constraint_fields() else Thinking.OVER
        if (key := (id(own), thinking)) not in made:
            with prompt_at(index, len(prompts)):
                made[key] = await checked_grammar(frontend, thinking, await own.constraint(frontend))
        grammars.append(made[key])
    return grammars


def raw_thinking(frontend: Frontend, prompt: TokenIds, otherwise: Thinking = Thinking.UNDECIDED) -> Thinking:
    """Whether the reply begins inside a reasoning block, as the last tokens of a prompt tell."""
    if frontend.card.reasoning_parser is None:
        return Thinking.OVER
    ending = frontend.tokenizer.decode(prompt[-_ENDING_TOKENS:], skip_special_tokens=False)
    return replace(frontend.card.reasoning, start=otherwise).thinking_after(ending)

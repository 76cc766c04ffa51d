"""The fields that constrain the form of a reply, and how they become a checked grammar."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from pydantic import Field

from baton.core.messages import Grammar
from baton.errors import RequestError
from baton.parsers.reasoning import Thinking, thinking_after
from baton.server.api.schema import Json, Schema, decode_object
from baton.server.batch import prompt_at
from baton.server.checks import need_tokenizer
from baton.server.frontend import Frontend
from baton.server.grammars.source import Calls, json_part, lark_part, regex_part, write_grammar
from baton.server.pacing import paced

_ENDING_TOKENS = 16  # of a prompt: enough for a marker and the white space after it


class Form(NamedTuple):
    param: str  # the field that asked for it
    part: Json


class NamedSchema(Schema):
    body: Json = Field(default_factory=lambda: {"type": "object"}, alias="schema")


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    def required_schema(self) -> Json | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None:
            raise RequestError("response_format.json_schema: is required.", param="response_format.json_schema")
        return self.json_schema.body


class ConstraintFields(Schema):
    """Clients send an empty string to mean none."""

    json_schema: str | Json = ""
    regex: str = ""
    ebnf: str = ""

    def constraints(self) -> dict[str, str | Json]:
        given = {"json_schema": self.json_schema, "regex": self.regex, "ebnf": self.ebnf}
        return {param: value for param, value in given.items() if value != ""}

    async def form(self, frontend: Frontend) -> Form | None:
        if not (given := self.constraints()):
            return None
        (param, value), *others = given.items()
        if others:
            raise RequestError(f"Send at most one of {' and '.join(given)}.", param=param)
        need_tokenizer(frontend.card, param, param)
        if not isinstance(value, str):
            return Form(param, json_part(value))
        if param == "regex":
            return Form(param, regex_part(value))
        if param == "ebnf":
            return Form(param, lark_part(await frontend.grammars.lark_from_gbnf(value, param)))
        try:
            return Form(param, json_part(decode_object(value.encode(), param)))
        except RequestError as error:
            raise RequestError(error.message, param=param, code="invalid_grammar") from None


async def checked_grammar(
    frontend: Frontend, thinking: Thinking, form: Form | None, calls: Calls | None = None
) -> Grammar | None:
    if form is None and calls is None:
        return None
    if form is not None and calls is not None:
        await checked_grammar(frontend, thinking, form)  # so that an error names the field that is at fault
    grammar = write_grammar(frontend.tokenizer.added_token, thinking, form.part if form else None, calls)
    await frontend.grammars.check(grammar.source, form.param if form and not calls else "tools")
    return grammar


async def raw_grammars(
    frontend: Frontend, prompts: Sequence[list[int]], fields: Sequence[ConstraintFields]
) -> list[Grammar | None]:
    """For prompts that no template has made. Prompts that share their fields share one grammar."""
    made: dict[tuple[int, Thinking], Grammar | None] = {}
    grammars = []
    async for index, (prompt, own) in paced(enumerate(zip(prompts, fields, strict=True))):
        thinking = raw_thinking(frontend, prompt, Thinking.OVER) if own.constraints() else Thinking.OVER
        if (key := (id(own), thinking)) not in made:
            with prompt_at(index, len(prompts)):
                made[key] = await checked_grammar(frontend, thinking, await own.form(frontend))
        grammars.append(made[key])
    return grammars


def raw_thinking(frontend: Frontend, prompt: list[int], otherwise: Thinking) -> Thinking:
    if frontend.card.reasoning_parser is None:
        return Thinking.OVER
    return thinking_after(frontend.tokenizer.decode(prompt[-_ENDING_TOKENS:], skip_special_tokens=False), otherwise)

"""What the requests of `/v1/responses` and `/v1/messages` share: each is translated into the body of a chat."""

import base64
from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from typing import Annotated, Any, ClassVar, Self, Union

from pydantic import ConfigDict, Discriminator, Tag, model_validator

from baton.server.api import tokens
from baton.server.api.errors import renaming
from baton.server.api.parsing import Json, Schema, offload_if_large, parse
from baton.server.api.sampling import WholeNumbers
from baton.server.api.unsupported import Feature, refuse_unsupported, unsupported
from baton.server.frontend import Frontend

_OPAQUE = "baton:"


class UnsupportedType(Schema):
    """An object of a type that Baton does not support. It is parsed so that the refusal can name the type."""

    type: str

    def refusal(self, param: str, what: str) -> Exception:
        return unsupported(param, f"{what} of type {self.type[:100]!r}")


def by_type(schemas: Mapping[str, type[Schema]], untyped: Callable[[Json], str] = lambda fields: "") -> Any:
    """The union of these schemas and `UnsupportedType`, from which the field `type` chooses."""

    tags = {name: schema.__name__ for name, schema in schemas.items()}
    classes = {schema: tags[name] for name, schema in schemas.items()} | {UnsupportedType: "UnsupportedType"}

    def choose(fields: Any) -> str:
        name = (fields.get("type") or untyped(fields)) if isinstance(fields, dict) else ""
        return tags.get(name, "UnsupportedType") if isinstance(name, str) else "UnsupportedType"

    members = tuple(Annotated[each, Tag(tag)] for each, tag in classes.items())
    return Annotated[Union[members], Discriminator(choose)]  # noqa: UP007


class TranslatedRequest(WholeNumbers):
    """A request in another API's terms. The fields that it does not declare go to the chat as they are."""

    model_config = ConfigDict(extra="allow")

    foreign_fields: ClassVar[Mapping[str, Feature]]

    model: Any = None
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_foreign(cls, fields: Any) -> Any:
        if isinstance(fields, dict):
            foreign = {name: value for name, value in fields.items() if name in cls.foreign_fields}
            refuse_unsupported(foreign, (), cls.foreign_fields)
        return fields

    @classmethod
    async def read(cls, body: Json) -> Self:
        return await offload_if_large(body, lambda: parse(cls, body))

    def chat_body(self, **translated: Any) -> Json:
        common = {name: getattr(self, name) for name in TranslatedRequest.model_fields}
        return (self.model_extra or {}) | {name: v for name, v in (common | translated).items() if v is not None}

    @abstractmethod
    def field_names(self) -> dict[str, str]:
        """This route's names for a chat's fields."""

    def renaming_params(self) -> AbstractContextManager[None]:
        def client_name(param: str) -> str:
            field = param.partition("[")[0].partition(".")[0]
            return self.field_names().get(field) or param.replace(".function", "")

        return renaming(client_name)

    async def count_tokens(self, frontend: Frontend, chat_body: Json) -> int:
        with self.renaming_params():
            request = await offload_if_large(chat_body, lambda: parse(tokens.TokenizeRequest, chat_body))
            return int((await tokens.tokenize(frontend, request))["count"])


class Transcript:
    """A builder of a chat's messages. The reasoning, text and calls of one turn of the assistant make one message."""

    def __init__(self) -> None:
        self._messages: list[Json] = []
        self._ends_in_text = False

    def say(self, role: str, text: str) -> None:
        if self._ends_in_text or role != "assistant":
            self._messages.append({"role": role})
        self._add("content", text, role)
        self._ends_in_text = True

    def think(self, text: str) -> None:
        self._add("reasoning_content", text)

    def call(self, id: str, name: str, arguments: str | Json) -> None:
        self._add("tool_calls", {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})

    def result(self, id: str, text: str) -> None:
        self.say("tool", text)
        self._messages[-1]["tool_call_id"] = id

    def messages(self) -> list[Json]:
        texts = ("content", "reasoning_content")
        return [each | {key: "".join(each[key]) for key in texts if key in each} for each in self._messages]

    def _add(self, key: str, value: str | Json, role: str = "assistant") -> None:
        if not self._messages or self._messages[-1]["role"] != role:
            self._messages.append({"role": role})
        self._messages[-1].setdefault(key, []).append(value)
        self._ends_in_text = False


def opaque(reasoning: str) -> str:
    """Reasoning in the form that clients hand back without reading it. It is encoded, and not encrypted."""
    return _OPAQUE + base64.b64encode(reasoning.encode()).decode()


def from_opaque(text: str) -> str:
    """The reasoning in what `opaque` has made. What another server has made holds none."""
    with suppress(ValueError):
        return base64.b64decode(text.removeprefix(_OPAQUE)).decode() if text.startswith(_OPAQUE) else ""
    return ""

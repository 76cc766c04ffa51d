"""Renders chat templates as transformers does. They come with a checkpoint, so servers run them in `renderer`."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from baton.server.text.files import TextFiles
from baton.server.text.typescript_tools import declare_tools
from baton.utils.errors import RequestError, StartupError

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
KEPT_NULL = ()  # as content, a null that the template is to see. No JSON gives a tuple
_CUT_MARK = "BATON_CONTINUES_HERE"


class ChatTemplate:
    """A model's compiled Jinja chat templates."""

    def __init__(self, files: TextFiles) -> None:
        self._special_tokens = files.special_tokens
        self._templates = {name: _compile(name, text) for name, text in files.chat_templates.items() if text.strip()}
        self._declares_tools = any("tools_ts_str" in text for text in files.chat_templates.values())
        self._sorts_tools = files.sorts_tools or self._declares_tools

    def render(
        self,
        messages: list[dict[str, Any]],
        *,
        tools: list[dict[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Returns the prompt with its special tokens, so encode it with `add_special_tokens=False`.

        `continue_final_message` ends the prompt inside the last message, and overrules `add_generation_prompt`.
        """
        name = "tool_use" if tools is not None and "tool_use" in self._templates else "default"
        if (template := self._templates.get(name)) is None:
            reason = "This model has no default chat template; use /v1/completions, or start with --chat-template."
            raise RequestError(reason, param="messages")
        if not messages:
            raise RequestError("A chat needs at least one message.", param="messages")
        messages = [_tidy(message) for message in messages]
        if continue_final_message:
            if not isinstance(messages[-1].get("content"), str):
                raise RequestError("The final message has no text to continue.", param="continue_final_message")
            messages[-1]["content"] += f"{_CUT_MARK} "  # the space survives only if the template does not trim messages
        arguments = {
            "messages": messages,
            "tools": tools,
            "add_generation_prompt": add_generation_prompt and not continue_final_message,
        }
        variables = variables or {}
        if clashes := sorted(arguments.keys() & variables.keys()):
            raise RequestError(f"{clashes[0]} cannot be set as a template variable.", param="chat_template_kwargs")
        try:
            arguments |= self._as_kimi_passes(tools)
            prompt = template.render({"documents": None, **self._special_tokens, **variables, **arguments})
        except Exception as error:  # a template is a program, and may fail in any way on messages it did not expect
            reason = str(error) or type(error).__name__
            raise RequestError(f"The chat template refused these messages: {reason}", param="messages") from error
        return _cut_at_mark(prompt) if continue_final_message else prompt

    def _as_kimi_passes(self, tools: list[dict[str, Any]] | None) -> dict[str, Any]:
        """The variables that Kimi's tokenizer class makes of the tools: sorted keys, and from K2.5 on TypeScript."""
        if not (tools and self._sorts_tools):
            return {}
        ordered = json.loads(json.dumps(tools, sort_keys=True))
        declaration = self._declares_tools and declare_tools(ordered)
        return {"tools": ordered, "tools_ts_str": declaration} if declaration else {"tools": ordered}


class _Arguments(dict[str, Any]):
    """A tool call's arguments. Most templates take them for an object, but DeepSeek's add them to a string."""

    def __radd__(self, text: str) -> str:
        return text + json.dumps(self, ensure_ascii=False)


def _tidy_call(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function", {})
    if not isinstance(function.get("arguments"), dict):
        return call
    return call | {"function": function | {"arguments": _Arguments(function["arguments"])}}


def _tidy(message: dict[str, Any]) -> dict[str, Any]:
    """A copy without nulls, which templates would print, and with reasoning under the names that they read."""
    tidied = {key: value for key, value in message.items() if value is not None}
    if tidied.get("content") == KEPT_NULL:
        tidied["content"] = None
    if "tool_calls" in tidied:
        tidied["tool_calls"] = list(map(_tidy_call, tidied["tool_calls"]))
    if reasoning := [tidied[key] for key in REASONING_KEYS if key in tidied]:
        return {"thinking": reasoning[0]} | tidied | {"reasoning_content": reasoning[0]}
    return tidied


def _cut_at_mark(prompt: str) -> str:
    before, mark, after = prompt.rpartition(_CUT_MARK)
    if not mark:
        raise RequestError("The chat template drops the final message.", param="continue_final_message")
    return before if after.startswith(" ") else before.rstrip()


class _GenerationTag(Extension):
    """The Jinja tag `{% generation %}`, which marks the assistant's text for training and changes no prompt."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as a set)

    def parse(self, parser: Parser) -> nodes.Node:
        line = parser.stream.expect("name:generation").lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@jinja2.pass_context
def _unchanged(context: object, value: object) -> object:
    return value


def _compile(name: str, source: str) -> jinja2.Template:
    # Without the last two, compiling would already compute what is constant, such as a string of gigabytes.
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[loopcontrols, _GenerationTag],
        optimized=False,
        finalize=_unchanged,
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda format: datetime.now().strftime(format))
    try:
        return sandbox.from_string(source)
    except (jinja2.TemplateSyntaxError, SyntaxError) as error:
        cause = str(error).partition("\n")[0]
        raise StartupError(
            f"The chat template {name!r} does not compile (line {error.lineno}: {cause}); "
            "give a working one with --chat-template."
        ) from error

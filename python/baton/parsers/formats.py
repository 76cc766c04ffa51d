"""How each family of models writes its tool calls."""

from collections.abc import Callable

from baton.parsers.calls import CallFormat, CallReader, Spelling
from baton.parsers.scanner import SPACE, Reading
from baton.parsers.tagged import FUNCTION, read_function


def _deepseek_marker(words: str) -> str:
    return f"<\N{FULLWIDTH VERTICAL LINE}{words.replace(' ', '▁')}\N{FULLWIDTH VERTICAL LINE}>"


_CALLS_BEGIN, _CALL_BEGIN, _SEPARATOR, _CALL_END, _CALLS_END = map(
    _deepseek_marker, ("tool calls begin", "tool call begin", "tool sep", "tool call end", "tool calls end")
)
_FENCE = "```"
_TOOL_CALL, _TOOL_CALL_END = "<tool_call>", "</tool_call>"
_PYTHON_TAG = "<|python_tag|>"
_TOOL_CALLS, _CALL_ID, _ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"


def _deepseek(read_head: Callable[[CallReader], Reading[str]], spelling: Spelling) -> CallFormat:
    def read(reader: CallReader) -> Reading[None]:
        yield from reader.scanner.accept(_CALLS_BEGIN)
        if not ((yield from reader.scanner.accept(_CALL_BEGIN)) and (name := (yield from read_head(reader)))):
            return
        yield from reader.scanner.accept(_FENCE + "json", _FENCE)
        if (yield from reader.arguments(name, _FENCE, _CALL_END)):
            yield from reader.close(_FENCE, _CALL_END, _CALLS_END)

    return CallFormat(read, (spelling,), (_CALLS_BEGIN, _CALL_BEGIN), (_SEPARATOR, _CALL_END, _CALLS_END))


def _deepseek_v3_head(reader: CallReader) -> Reading[str]:
    yield from reader.scanner.accept("function")
    return (yield from reader.name()) if (yield from reader.scanner.accept(_SEPARATOR)) else ""


def _deepseek_v31_head(reader: CallReader) -> Reading[str]:
    name = yield from reader.name()
    return name if name and (yield from reader.scanner.accept(_SEPARATOR)) else ""


def _read_hermes(reader: CallReader) -> Reading[None]:
    yield from reader.scanner.accept(_TOOL_CALL)
    if (yield from reader.call_object()):
        yield from reader.close(_TOOL_CALL_END)


def _read_qwen3_coder(reader: CallReader) -> Reading[None]:
    """It may leave out the outer tag. Under a grammar it writes JSON there, to which a schema applies exactly."""
    yield from reader.scanner.accept(_TOOL_CALL)
    is_tagged = yield from reader.scanner.accept(FUNCTION)
    if (yield from read_function(reader) if is_tagged else reader.call_object()):
        yield from reader.close("</function>", _TOOL_CALL_END)


def _read_llama3(reader: CallReader) -> Reading[None]:
    yield from reader.scanner.accept(_PYTHON_TAG)
    while (yield from reader.call_object()):
        yield from reader.scanner.accept(";", ",")


def _read_mistral(reader: CallReader) -> Reading[None]:
    """Older models write an array of calls; newer ones a name, perhaps an id, and the arguments."""
    yield from reader.scanner.accept(_TOOL_CALLS)
    yield from reader.scanner.run_of(SPACE)
    if (yield from reader.scanner.sees(_TOOL_CALLS, "[")) == "[":
        yield from reader.call_array()
        return
    if not (name := (yield from reader.name())):
        return
    if (yield from reader.scanner.accept(_CALL_ID)):
        yield from reader.name()
    yield from reader.scanner.accept(_ARGS)
    yield from reader.arguments(name)


_HERMES_SPELLING = Spelling(_TOOL_CALL, "\n" + _TOOL_CALL, "", "\n", "\n" + _TOOL_CALL_END, "arguments")
_HERMES = CallFormat(_read_hermes, (_HERMES_SPELLING,), (_TOOL_CALL,), (_TOOL_CALL_END,))

# What a grammar makes a model write if nobody has named its format.
PLAIN_ARRAY = CallFormat(CallReader.call_array, (Spelling("[", ", ", "]", arguments_key="arguments"),), bare_opener="[")

TOOL_CALL_PARSERS = {
    "deepseekv3": _deepseek(
        _deepseek_v3_head,
        Spelling(
            _CALLS_BEGIN,
            "\n",
            _CALLS_END,
            before=f"{_CALL_BEGIN}function{_SEPARATOR}{{name}}\n{_FENCE}json\n",
            after=f"\n{_FENCE}{_CALL_END}",
        ),
    ),
    "deepseekv31": _deepseek(
        _deepseek_v31_head,
        Spelling(_CALLS_BEGIN, "", _CALLS_END, before=f"{_CALL_BEGIN}{{name}}{_SEPARATOR}", after=_CALL_END),
    ),
    "qwen": _HERMES,
    "qwen25": _HERMES,
    "hermes": _HERMES,
    "qwen3_coder": CallFormat(_read_qwen3_coder, (_HERMES_SPELLING,), (_TOOL_CALL, FUNCTION), (_TOOL_CALL_END,)),
    "llama3": CallFormat(
        _read_llama3,
        tuple(Spelling(opening, "; ", arguments_key="parameters") for opening in ("", _PYTHON_TAG)),
        (_PYTHON_TAG,),
        bare_opener="{",
    ),
    "mistral": CallFormat(
        _read_mistral,
        (
            Spelling(_TOOL_CALLS + "[", ", ", "]", arguments_key="arguments"),
            Spelling(_TOOL_CALLS, _TOOL_CALLS, before="{name}" + _ARGS),
        ),
        (_TOOL_CALLS,),
        (_CALL_ID, _ARGS),
    ),
}

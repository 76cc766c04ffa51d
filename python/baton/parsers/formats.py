"""How each family of models writes its tool calls."""

from baton.parsers.calls import FENCE, CallFormat, CallReader, Spelling
from baton.parsers.scanner import SPACE, Reading
from baton.parsers.tagged import FUNCTION, FUNCTION_END, TOOL_CALL, TOOL_CALL_END, read_function


def _deepseek_marker(words: str) -> str:
    return f"<\N{FULLWIDTH VERTICAL LINE}{words.replace(' ', '▁')}\N{FULLWIDTH VERTICAL LINE}>"


_CALLS_BEGIN, _CALL_BEGIN, _SEPARATOR, _CALL_END, _CALLS_END = map(
    _deepseek_marker, ("tool calls begin", "tool call begin", "tool sep", "tool call end", "tool calls end")
)
_PYTHON_TAG = "<|python_tag|>"
_TOOL_CALLS, _CALL_ID, _ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_OBJECT_STARTS = ('{"name"', "{'name'")


def _deepseek(separator: str, before: str, after: str) -> CallFormat:
    return CallFormat(
        _read_deepseek,
        (Spelling(_CALLS_BEGIN, separator, _CALLS_END, _CALL_BEGIN + before, after + _CALL_END),),
        (_CALLS_BEGIN, _CALL_BEGIN),
        (_SEPARATOR, _CALL_END, _CALLS_END),
        unmarked_starts=("function" + _SEPARATOR,),
        after_name=_SEPARATOR,
    )


def _read_deepseek(reader: CallReader) -> Reading[None]:
    """V3 writes the name after the separator, and V3.1 before it. Either is read for both."""
    scanner = reader.scanner
    yield from scanner.accept(_CALLS_BEGIN)
    yield from scanner.accept(_CALL_BEGIN)
    name = yield from reader.name()
    if (yield from scanner.accept(_SEPARATOR)) and name == "function":
        name = (yield from reader.name()) or name
        yield from scanner.accept(_SEPARATOR)
    if name := reader.tool(name):
        fence = yield from _open_fence(reader)
        if (yield from reader.arguments(name, *fence, _CALL_END)):
            yield from reader.close(*fence, _CALL_END, _CALLS_END)


def _read_hermes(reader: CallReader) -> Reading[None]:
    """Qwen's models write JSON or tags, whichever their template shows. Under a grammar all of them write JSON."""
    scanner, is_marked = reader.scanner, False
    while (yield from scanner.accept(TOOL_CALL)):
        is_marked = True
    if reader.count and not (yield from scanner.peek()) and scanner.has_stopped:  # in place of the last closing tag
        scanner.drop()
    fence = yield from _open_fence(reader)
    if (yield from scanner.sees(FUNCTION, "<function name=", "<parameter=")):
        is_call = yield from read_function(reader, is_marked=is_marked)
    elif (yield from scanner.sees("{", "[")):
        is_call = yield from reader.call_objects()
    else:
        name = reader.tool((yield from reader.name()))
        is_call = bool(name) and (yield from reader.arguments(name))
    if is_call:
        yield from reader.close("]", "}", FUNCTION_END, *fence, TOOL_CALL_END)


def _read_llama3(reader: CallReader) -> Reading[None]:
    yield from reader.scanner.accept(_PYTHON_TAG)
    if not (yield from reader.scanner.sees(FUNCTION)):
        yield from reader.call_objects()
    elif (yield from read_function(reader, is_marked=False)):
        yield from reader.close(FUNCTION_END)


def _read_mistral(reader: CallReader) -> Reading[None]:
    """Older models write an array of calls; newer ones a name, perhaps an id, and the arguments."""
    scanner = reader.scanner
    yield from scanner.accept(_TOOL_CALLS)
    yield from scanner.run_of(SPACE)
    if (yield from scanner.sees("[", "{")):
        yield from reader.call_objects()
    elif name := reader.tool((yield from reader.name())):
        if (yield from scanner.accept(_CALL_ID)):
            yield from reader.name()
        has_marker = yield from scanner.accept(_ARGS)
        if has_marker and not (yield from scanner.peek()) and scanner.has_stopped:
            reader.begin(name)
            reader.write("{}")
        else:
            yield from reader.arguments(name, *[_TOOL_CALLS] * bool(has_marker))


def _open_fence(reader: CallReader) -> Reading[tuple[str, ...]]:
    """Reads the start of a code block, if one comes next, and returns what closes it."""
    fence = yield from reader.scanner.accept(FENCE + "json", FENCE + "xml", FENCE)
    yield from reader.scanner.run_of(SPACE)
    return (FENCE,) if fence else ()


_CLOSING_TAGS = (TOOL_CALL_END, FUNCTION_END)
_HERMES_SPELLING = Spelling(TOOL_CALL, "\n" + TOOL_CALL, "", "\n", "\n" + TOOL_CALL_END, "arguments")
_HERMES = CallFormat(
    _read_hermes, (_HERMES_SPELLING,), (TOOL_CALL,), _CLOSING_TAGS, unmarked_starts=(*_OBJECT_STARTS, FUNCTION)
)

# What a grammar makes a model write if nobody has named its format.
PLAIN_ARRAY = CallFormat(
    CallReader.call_objects, (Spelling("[", ", ", "]", arguments_key="arguments"),), bare_opener="["
)

TOOL_CALL_PARSERS = {
    "deepseekv3": _deepseek("\n", before=f"function{_SEPARATOR}{{name}}\n{FENCE}json\n", after=f"\n{FENCE}"),
    "deepseekv31": _deepseek("", before="{name}" + _SEPARATOR, after=""),
    "qwen": _HERMES,
    "qwen25": _HERMES,
    "hermes": _HERMES,
    "qwen3_coder": CallFormat(
        _read_hermes, (_HERMES_SPELLING,), (TOOL_CALL, FUNCTION), _CLOSING_TAGS, unmarked_starts=_OBJECT_STARTS
    ),
    "llama3": CallFormat(
        _read_llama3,
        tuple(Spelling(opening, "; ", arguments_key="parameters") for opening in ("", _PYTHON_TAG)),
        (_PYTHON_TAG,),
        (FUNCTION_END,),
        bare_opener="{",
        unmarked_starts=(FUNCTION,),
    ),
    "mistral": CallFormat(
        _read_mistral,
        (
            Spelling(_TOOL_CALLS + "[", ", ", "]", arguments_key="arguments"),
            Spelling(_TOOL_CALLS, _TOOL_CALLS, before="{name}" + _ARGS),
        ),
        (_TOOL_CALLS,),
        (_CALL_ID, _ARGS),
        after_name=_ARGS,
    ),
}

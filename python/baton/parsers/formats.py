"""How each family of models writes its tool calls."""

import re
from functools import partial

from baton.parsers import harmony
from baton.parsers.calls import FENCE, NAME_CHARACTER, CallFormat, CallReader, Spelling
from baton.parsers.scanner import SPACE, Reading
from baton.parsers.tagged import Tag, Tags, read_function


def _deepseek_marker(words: str) -> str:
    return f"<\N{FULLWIDTH VERTICAL LINE}{words.replace(' ', '▁')}\N{FULLWIDTH VERTICAL LINE}>"


_CALLS_BEGIN, _CALL_BEGIN, _SEPARATOR, _CALL_END, _CALLS_END = map(
    _deepseek_marker, ("tool calls begin", "tool call begin", "tool sep", "tool call end", "tool calls end")
)
_PYTHON_TAG = "<|python_tag|>"
_TOOL_CALLS, _CALL_ID, _ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_OBJECT_STARTS = ('{"name"', "{'name'")
_TOOL_CALL, _TOOL_CALL_END = "<tool_call>", "</tool_call>"
_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_KIMI_SECTION, _KIMI_CALL, _KIMI_ARGUMENTS, _KIMI_CALL_END, _KIMI_SECTION_END = (
    f"<|tool_{words}|>"
    for words in ("calls_section_begin", "call_begin", "call_argument_begin", "call_end", "calls_section_end")
)
KIMI_CALL_ID = "functions.{name}:{number}"
_CALL_NUMBER = re.compile(r":\d+$")
_DSML = "\N{FULLWIDTH VERTICAL LINE}DSML\N{FULLWIDTH VERTICAL LINE}"  # one token, within each tag

_XML_OPENING = re.compile(r"<(?:function|invoke|parameter)(?: name)?=(?P<name>[^<>\n]*?)(?:(?<=\") ?/>|[>\n])")
_QWEN_TAGS = Tags(
    Tag((_FUNCTION,), _FUNCTION_END, _XML_OPENING),
    Tag(("<parameter=", "<parameter name="), "</parameter>", _XML_OPENING),
    (_TOOL_CALL,),
    (_TOOL_CALL_END,),
    has_blocks=True,
)
_MINIMAX_TAGS = Tags(
    Tag(("<invoke name=",), "</invoke>", _XML_OPENING),
    Tag(("<parameter name=",), "</parameter>", _XML_OPENING),
    ("<minimax:tool_call>",),
    ("</minimax:tool_call>",),
)
_DSML_OPENING = re.compile(
    rf'<{_DSML}(?:invoke|parameter) name=(?P<name>[^<>\n]*?)(?: string="(?P<string>true|false)")? ?/?>'
)
_DSML_TAGS = Tags(
    Tag((f"<{_DSML}invoke",), f"</{_DSML}invoke>", _DSML_OPENING),
    Tag((f"<{_DSML}parameter",), f"</{_DSML}parameter>", _DSML_OPENING),
    (f"<{_DSML}function_calls>", f"<{_DSML}tool_calls>"),
    (f"</{_DSML}function_calls>", f"</{_DSML}tool_calls>"),
)
_GLM_NAME = rf"{_TOOL_CALL}\s*+(?P<name>{NAME_CHARACTER}*+)"
_GLM_TAGS = Tags(
    Tag((_TOOL_CALL,), _TOOL_CALL_END, re.compile(_GLM_NAME), re.compile(_GLM_NAME + ".", re.DOTALL)),
    Tag(
        ("<arg_key>",),
        "</arg_value>",
        re.compile(r"<arg_key>(?P<name>[^<>\n]*+)(?:</arg_key>)?\s*<arg_value>"),
        re.compile("<arg_value>"),
    ),
)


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


def _read_kimi(reader: CallReader) -> Reading[None]:
    """A call begins with its id, which has the tool's name in it."""
    scanner = reader.scanner
    yield from scanner.accept(_KIMI_SECTION)
    yield from scanner.accept(_KIMI_CALL)
    id = yield from reader.name()
    if name := reader.tool(_CALL_NUMBER.sub("", id)) or reader.tool(id):
        yield from scanner.accept(_KIMI_ARGUMENTS)
        if (yield from reader.arguments(name, _KIMI_CALL_END)):
            yield from reader.close(_KIMI_CALL_END, _KIMI_SECTION_END)


def _invokes(tags: Tags, section: int = 0, gap: str = "", tokens: tuple[str, ...] = ()) -> CallFormat:
    """The format of `invoke` tags in a section. The template puts `gap` before that, so it is no content."""
    opening, closing, invoke = tags.sections[section], "\n" + tags.section_ends[section], tags.function
    before = "\n" + invoke.starts[0].removesuffix(" name=") + ' name="{name}">\n'
    return CallFormat(
        partial(_read_invoke, tags),
        (Spelling(opening, "", closing, before, "\n" + invoke.end),),
        (*[gap + opening] * bool(gap), *tags.call_starts),
        (*tags.call_ends, *tokens),
    )


def _read_invoke(tags: Tags, reader: CallReader) -> Reading[None]:
    scanner = reader.scanner
    is_marked = bool((yield from scanner.accept(*tags.sections)))
    yield from scanner.run_of(SPACE)
    if (yield from scanner.sees(*tags.function.starts)) and (yield from read_function(reader, tags, is_marked)):
        yield from reader.close(*tags.call_ends)


def _glm(line_break: str) -> CallFormat:
    spelling = Spelling(_TOOL_CALL, line_break + _TOOL_CALL, "", "{name}" + line_break, line_break + _TOOL_CALL_END)
    markers = ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", _TOOL_CALL_END)
    return CallFormat(_read_glm, (spelling,), (_TOOL_CALL,), markers)


def _read_glm(reader: CallReader) -> Reading[None]:
    """GLM-4.5 puts each tag on a line of its own, and later models do not. Either is read for both."""
    if (yield from read_function(reader, _GLM_TAGS, is_marked=True)):
        yield from reader.close(_TOOL_CALL_END)


def _read_hermes(reader: CallReader) -> Reading[None]:
    """Qwen's models write JSON or tags, whichever their template shows. Under a grammar all of them write JSON."""
    scanner, is_marked = reader.scanner, False
    while (yield from scanner.accept(_TOOL_CALL)):
        is_marked = True
    if reader.count and not (yield from scanner.peek()) and scanner.has_stopped:  # in place of the last closing tag
        scanner.drop()
    fence = yield from _open_fence(reader)
    if (yield from scanner.sees(_FUNCTION, "<function name=", "<parameter=")):
        is_call = yield from read_function(reader, _QWEN_TAGS, is_marked)
    elif (yield from scanner.sees("{", "[")):
        is_call = yield from reader.call_objects()
    else:
        name = reader.tool((yield from reader.name()))
        is_call = bool(name) and (yield from reader.arguments(name))
    if is_call:
        yield from reader.close("]", "}", _FUNCTION_END, *fence, _TOOL_CALL_END)


def _read_llama3(reader: CallReader) -> Reading[None]:
    yield from reader.scanner.accept(_PYTHON_TAG)
    if not (yield from reader.scanner.sees(_FUNCTION)):
        yield from reader.call_objects()
    elif (yield from read_function(reader, _QWEN_TAGS, is_marked=False)):
        yield from reader.close(_FUNCTION_END)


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
            reader.write_call(name, "")
        else:
            yield from reader.arguments(name, *[_TOOL_CALLS] * bool(has_marker))


def _open_fence(reader: CallReader) -> Reading[tuple[str, ...]]:
    """Reads the start of a code block, if one comes next, and returns what closes it."""
    fence = yield from reader.scanner.accept(FENCE + "json", FENCE + "xml", FENCE)
    yield from reader.scanner.run_of(SPACE)
    return (FENCE,) if fence else ()


_CLOSING_TAGS = (_TOOL_CALL_END, _FUNCTION_END)
_HERMES_SPELLING = Spelling(_TOOL_CALL, "\n" + _TOOL_CALL, "", "\n", "\n" + _TOOL_CALL_END, "arguments")
_HERMES = CallFormat(
    _read_hermes, (_HERMES_SPELLING,), (_TOOL_CALL,), _CLOSING_TAGS, unmarked_starts=(*_OBJECT_STARTS, _FUNCTION)
)
_GLM45 = _glm("\n")

# What a grammar makes a model write if nobody has named its format.
PLAIN_ARRAY = CallFormat(
    CallReader.call_objects, (Spelling("[", ", ", "]", arguments_key="arguments"),), bare_opener="["
)

TOOL_CALL_PARSERS = {
    "deepseekv3": _deepseek("\n", before=f"function{_SEPARATOR}{{name}}\n{FENCE}json\n", after=f"\n{FENCE}"),
    "deepseekv31": _deepseek("", before="{name}" + _SEPARATOR, after=""),
    "deepseekv32": _invokes(_DSML_TAGS, 0, "\n\n", (_DSML,)),
    "deepseekv4": _invokes(_DSML_TAGS, 1, "\n\n", (_DSML,)),
    "glm": _GLM45,
    "glm45": _GLM45,
    "glm47": _glm(""),
    "gpt-oss": harmony.CALLS,
    "kimi_k2": CallFormat(
        _read_kimi,
        (Spelling(_KIMI_SECTION, "", _KIMI_SECTION_END, _KIMI_CALL + KIMI_CALL_ID + _KIMI_ARGUMENTS, _KIMI_CALL_END),),
        (_KIMI_SECTION, _KIMI_CALL),
        (_KIMI_ARGUMENTS, _KIMI_CALL_END, _KIMI_SECTION_END),
        call_id=KIMI_CALL_ID,
    ),
    "minimax-m2": _invokes(_MINIMAX_TAGS),
    "qwen": _HERMES,
    "qwen25": _HERMES,
    "hermes": _HERMES,
    "qwen3_coder": CallFormat(
        _read_hermes, (_HERMES_SPELLING,), (_TOOL_CALL, _FUNCTION), _CLOSING_TAGS, unmarked_starts=_OBJECT_STARTS
    ),
    "llama3": CallFormat(
        _read_llama3,
        tuple(Spelling(opening, "; ", arguments_key="parameters") for opening in ("", _PYTHON_TAG)),
        (_PYTHON_TAG,),
        (_FUNCTION_END,),
        bare_opener="{",
        unmarked_starts=(_FUNCTION,),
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

"""Replies as each family of models writes them, and a tokenizer in which their markers are special tokens."""

import json
from functools import partial

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from baton.server.text.files import TextFiles


def deepseek(words):
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


CALLS_BEGIN, CALL_BEGIN, SEP, CALL_END, CALLS_END = map(
    deepseek, ["tool calls begin", "tool call begin", "tool sep", "tool call end", "tool calls end"]
)
DSML = "\uff5cDSML\uff5c"
KIMI = [
    *("<|tool_calls_section_begin|>", "<|tool_call_begin|>", "<|tool_call_argument_begin|>"),
    *("<|tool_call_end|>", "<|tool_calls_section_end|>"),
]
MARKERS = [
    *(CALLS_BEGIN, CALL_BEGIN, SEP, CALL_END, CALLS_END),
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    *(DSML, *KIMI, "<minimax:tool_call>", "</minimax:tool_call>"),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    *(f"<|{word}|>" for word in ("start", "channel", "constrain", "message", "end", "call", "return")),
]
END, OTHER_SPECIAL = "<|eos|>", "<|other|>"
VOCAB_SIZE = 304

SCHEMAS = {
    "get": {"type": "object", "properties": {}},
    "get_weather": {
        "type": "object",
        "properties": {"city": {"type": "string"}, "days": {"type": "integer"}, "at": {"type": "array"}},
    },
}
CALLS = [("get_weather", {"city": 'Zürich "}]\\\n<b>`', "days": 3, "at": [{"h": [1, None]}]}), ("get", {})]


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _parameters(form, arguments):
    return "".join(
        form.format(key=key, value=value if (is_text := type(value) is str) else _json(value), string=_json(is_text))
        for key, value in arguments.items()
    )


def tagged(name, arguments):
    parameters = _parameters("<parameter={key}>\n{value}\n</parameter>\n", arguments)
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def _dsml(section, body):
    return _writer(
        lambda name, arguments: f'<{DSML}invoke name="{name}">\n{body(arguments)}</{DSML}invoke>\n',
        *(f"\n\n<{DSML}{section}>\n", "", f"</{DSML}{section}>"),
    )


def _dsml_parameters(arguments):
    form = f'<{DSML}parameter name="{{key}}" string="{{string}}">{{value}}</{DSML}parameter>\n'
    return _parameters(form, arguments) or "\n"


def _minimax(body):
    return _writer(
        lambda name, arguments: f'<invoke name="{name}">\n{body(arguments)}</invoke>\n',
        *("<minimax:tool_call>\n", "", "</minimax:tool_call>"),
    )


def _glm(gap, body):
    return _writer(lambda name, arguments: f"<tool_call>{name}{gap}{body(arguments)}</tool_call>", "", gap)


def _json_line(arguments):
    return _json(arguments) + "\n"


def _writer(call, opening="", separator="", closing=""):
    return lambda calls: opening + separator.join(call(name, arguments) for name, arguments in calls) + closing


# By the parser's name, and after a space the variant.
WRITERS = {
    "deepseekv3": _writer(
        lambda name, arguments: f"{CALL_BEGIN}function{SEP}{name}\n```json\n{_json(arguments)}\n```{CALL_END}",
        *(CALLS_BEGIN, "\n", CALLS_END),
    ),
    "deepseekv31": _writer(
        lambda name, arguments: f"{CALL_BEGIN}{name}{SEP}{_json(arguments)}{CALL_END}", CALLS_BEGIN, "", CALLS_END
    ),
    "qwen": _writer(
        lambda name, arguments: f"<tool_call>\n{_json({'name': name, 'arguments': arguments})}\n</tool_call>", "", "\n"
    ),
    "hermes name-last": _writer(
        lambda name, arguments: f"<tool_call>\n{_json({'arguments': arguments, 'name': name})}\n</tool_call>", "", "\n"
    ),
    "qwen3_coder": _writer(tagged, "", "\n"),
    "llama3": _writer(lambda name, arguments: _json({"name": name, "parameters": arguments}), "<|python_tag|>", "; "),
    "mistral array": _writer(
        lambda name, arguments: _json({"name": name, "arguments": arguments, "id": "a1b2c3d4e"}),
        *("[TOOL_CALLS] [", ", ", "]"),
    ),
    "mistral args": _writer(lambda name, arguments: f"[TOOL_CALLS]{name}[ARGS]{_json(arguments)}"),
    "mistral id": _writer(lambda name, arguments: f"[TOOL_CALLS]{name}[CALL_ID]a1b2c3d4e[ARGS]{_json(arguments)}"),
    "deepseekv32": _dsml("function_calls", _dsml_parameters),
    "deepseekv4": _dsml("tool_calls", _dsml_parameters),
    "glm": _glm("\n", partial(_parameters, "<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n")),
    "glm47": _glm("", partial(_parameters, "<arg_key>{key}</arg_key><arg_value>{value}</arg_value>")),
    "kimi_k2": _writer(
        lambda name, arguments: f"{KIMI[1]}functions.{name}:12{KIMI[2]}{_json(arguments)}{KIMI[3]}",
        *(KIMI[0], "", KIMI[4]),
    ),
    "minimax-m2": _minimax(partial(_parameters, '<parameter name="{key}">{value}</parameter>\n')),
}
INLINE_VARIANTS = ["deepseekv32", "deepseekv4", "glm", "glm47", "minimax-m2"]  # a value is all that its tags enclose
JSON_VARIANTS = [variant for variant in WRITERS if variant not in ("qwen3_coder", *INLINE_VARIANTS)]
# What a grammar enforces, by the parser's name.
ENFORCED = WRITERS | {
    "qwen3_coder": WRITERS["qwen"],
    "mistral": WRITERS["mistral args"],
    "deepseekv32": _dsml("function_calls", _json_line),
    "deepseekv4": _dsml("tool_calls", _json_line),
    "glm": _glm("\n", _json_line),
    "glm47": _glm("", _json),
    "minimax-m2": _minimax(_json_line),
}


def text_files(markers=MARKERS, template=""):
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), '{"', '":']
    merges = [("{", '"'), ('"', ":")]
    backend = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([END, OTHER_SPECIAL, *markers])
    return TextFiles(backend.to_str(), {"eos_token": END}, {"default": template})

"""Replies as each family of models writes them, and a tokenizer in which their markers are special tokens."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from baton.server.text.files import TextFiles


def deepseek(words):
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


CALLS_BEGIN, CALL_BEGIN, SEP, CALL_END, CALLS_END = map(
    deepseek, ["tool calls begin", "tool call begin", "tool sep", "tool call end", "tool calls end"]
)
MARKERS = [
    *(CALLS_BEGIN, CALL_BEGIN, SEP, CALL_END, CALLS_END),
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
]
END, OTHER_SPECIAL = "<|end|>", "<|other|>"
VOCAB_SIZE = 288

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


def tagged(name, arguments):
    values = {key: value if isinstance(value, str) else _json(value) for key, value in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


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
}


def text_files(markers=MARKERS, template=""):
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), '{"', '":']
    merges = [("{", '"'), ('"', ":")]
    backend = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([END, OTHER_SPECIAL, *markers])
    return TextFiles(backend.to_str(), {"eos_token": END}, {"default": template})

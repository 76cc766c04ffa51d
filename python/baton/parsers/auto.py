"""The choice of parsers: what `auto` stands for with a model, and which parsers go together."""

import logging

from baton.parsers.formats import TOOL_CALL_PARSERS
from baton.parsers.reasoning import CLOSE, OPEN, REASONING_PARSERS
from baton.utils.errors import StartupError

logger = logging.getLogger(__name__)

AUTO = "auto"
TOOL_CALL_CHOICES = (AUTO, *TOOL_CALL_PARSERS)
REASONING_CHOICES = (AUTO, *REASONING_PARSERS)
_HARMONY = "gpt-oss"

# The first parser whose texts are all in the template. A model writes calls as its template replays them.
_BY_TEMPLATE = {
    _HARMONY: ("<|channel|>", "<|message|>"),
    "deepseekv32": ("DSML", "function_calls"),
    "deepseekv4": ("DSML",),
    "deepseekv3": ("tool▁sep", "```json"),
    "deepseekv31": ("tool▁sep",),
    "kimi_k2": ("<|tool_call_argument_begin|>",),
    "minimax-m2": ("<minimax:tool_call>",),
    "glm47": ("</arg_key><arg_value>",),
    "glm": ("<arg_key>",),
    "qwen3_coder": ("<function=", "<parameter="),
    "qwen": ("<tool_call>",),
    "mistral": ("[TOOL_CALLS]",),
    "llama3": ("<|start_header_id|>", "ipython"),
}
_BY_MODEL_TYPE = {
    "gpt_oss": _HARMONY,
    "deepseek_v32": "deepseekv32",
    "deepseek_v4": "deepseekv4",
    "glm4_moe": "glm",
    "glm4_moe_lite": "glm47",
    "glm_moe_dsa": "glm47",
    "granite": "qwen",
    "granitemoe": "qwen",
    "kimi_k2": "kimi_k2",
    "kimi_k25": "kimi_k2",
    "minimax_m2": "minimax-m2",
}
_REASONING_BESIDE = {
    _HARMONY: _HARMONY,
    "deepseekv3": "deepseek-v3",
    "deepseekv31": "deepseek-v3",
    "deepseekv32": "deepseek-v3",
    "deepseekv4": "deepseek-v4",
    "glm": "glm45",
    "glm47": "glm45",
    "kimi_k2": "kimi_k2",
    "minimax-m2": "minimax",
}


def choose_parsers(
    tool_calls: str | None, reasoning: str | None, model_type: str, template: str
) -> tuple[str | None, str | None]:
    """The parsers that the two flags stand for. `auto` gives None for a model that has no known format."""
    given = tool_calls, reasoning
    by_template = (name for name, texts in _BY_TEMPLATE.items() if all(text in template for text in texts))
    own = next(by_template, _BY_MODEL_TYPE.get(model_type))
    if _HARMONY in given:
        own = _HARMONY
    tool_calls = own if tool_calls == AUTO else tool_calls
    reasoning = _reasoning_parser(own, template) if reasoning == AUTO else reasoning
    if _HARMONY in (tool_calls, reasoning):  # its calls and its reasoning are messages of one format
        check_parsers(tool_calls, reasoning)
        tool_calls = reasoning = _HARMONY
    if (tool_calls, reasoning) != given:
        message = "For %s and its chat template, the tool-call parser is %s and the reasoning parser is %s"
        logger.info(message, model_type, tool_calls or "none", reasoning or "none")
    return tool_calls, reasoning


def check_parsers(tool_calls: str | None, reasoning: str | None) -> None:
    """Refuses two parsers that cannot read the same reply."""
    if _HARMONY in (tool_calls, reasoning) and (others := {tool_calls, reasoning} - {_HARMONY, AUTO, None}):
        raise StartupError(
            f"The parser {_HARMONY} reads both calls and reasoning, and cannot go with {others.pop()}; "
            "give --tool-call-parser and --reasoning-parser the same value."
        )


def _reasoning_parser(tool_calls: str | None, template: str) -> str | None:
    if tool_calls == "deepseekv3" and OPEN in template:
        return "deepseek-r1"
    return _REASONING_BESIDE.get(tool_calls or "", "qwen3" if OPEN in template or CLOSE in template else None)

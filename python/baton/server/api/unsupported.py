"""The fields that would change an answer and that Baton cannot honour. Ignoring one would be a silent wrong reply."""

from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

from baton.errors import RequestError
from baton.server.api.schema import Json


def _is_set(value: Any, fields: Json) -> bool:
    """Routers and clients fill in what the user left out with null, false, or something empty."""
    return any(value) if isinstance(value, list) else bool(value) or value == {}


def _is_filled(value: Any, fields: Json) -> bool:
    return bool(value)


def _is_not(*harmless: Any) -> Callable[[Any, Json], bool]:
    return lambda value, fields: value not in harmless


def _unless_none(choice: str) -> Callable[[Any, Json], bool]:
    return lambda value, fields: bool(value) and fields.get(choice) != "none"


class Feature(NamedTuple):
    name: str
    is_requested: Callable[[Any, Json], bool] = _is_set  # given the field's value, and the fields beside it


UNSUPPORTED = {
    "image_data": Feature("image input"),
    "video_data": Feature("video input"),
    "audio_data": Feature("audio input"),
    "input_embeds": Feature("input as embeddings"),
    "embed_overrides": Feature("input as embeddings", _is_filled),
    "is_cross_encoder_request": Feature("scoring pairs of texts"),
    "audio": Feature("audio output"),
    "modalities": Feature("output other than text", _is_not([], ["text"])),
    "lora_path": Feature("LoRA"),
    "lora_id": Feature("LoRA"),
    "structural_tag": Feature("structural tags"),
    **dict.fromkeys(
        (
            "guided_json",
            "guided_regex",
            "guided_choice",
            "guided_grammar",
            "guided_whitespace_pattern",
            "guided_decoding_backend",
            "structured_outputs",
        ),
        Feature("vLLM's form of constraints"),
    ),
    "add_generation_prompt": Feature(
        "a chat that neither opens a reply nor continues one",
        lambda value, fields: not (value or fields.get("continue_final_message")),
    ),
    "functions": Feature("the older form of tools", _unless_none("function_call")),
    "function_call": Feature("the older form of tools", _is_not("none", "auto")),
    "web_search_options": Feature("web search"),
    "best_of": Feature("picking the best samples", lambda value, fields: value not in (1, fields.get("n"))),
    "suffix": Feature("filling in the middle"),
    "stop_regex": Feature("stopping at a regular expression"),
    "chat_template": Feature("a chat template in the request"),
    "custom_logit_processor": Feature("a custom logit processor"),
    "custom_params": Feature("a custom logit processor", _is_filled),
    "session_params": Feature("continuing from an earlier request", _is_filled),
    "return_hidden_states": Feature("returning hidden states"),
    "return_routed_experts": Feature("returning routed experts"),
    "return_entropy": Feature("returning entropy"),
}
# Supported where a request declares them, and easily put somewhere else.
_MISPLACED = {
    "response_format": Feature("a response format outside OpenAI's routes", _is_not({}, {"type": "text"})),
    **dict.fromkeys(("json_schema", "regex", "ebnf"), Feature("a constraint outside the sampling parameters")),
    "tools": Feature("tool calling outside a chat", _unless_none("tool_choice")),
    "tool_choice": Feature("tool calling outside a chat", _is_not("none", "auto")),
}
_OUTSIDE = "a sampling parameter outside sampling_params"
FOREIGN_TO_GENERATE = {
    **dict.fromkeys(
        (
            "max_new_tokens",
            "max_tokens",
            "max_completion_tokens",
            "temperature",
            "top_k",
            "top_p",
            "min_p",
            "frequency_penalty",
            "presence_penalty",
            "repetition_penalty",
            "seed",
            "sampling_seed",
            "stream_interval",
        ),
        Feature(_OUTSIDE, _is_not()),
    ),
    **dict.fromkeys(
        ("min_new_tokens", "min_tokens", "logit_bias", "stop", "stop_token_ids", "ignore_eos", "no_stop_trim"),
        Feature(_OUTSIDE, _is_filled),
    ),
    **dict.fromkeys(("n", "skip_special_tokens"), Feature(_OUTSIDE, _is_not(1))),
}
FOREIGN_TO_OPENAI = {
    "max_new_tokens": Feature("/generate's name for max_tokens on this route", _is_not()),
    "min_new_tokens": Feature("/generate's name for min_tokens on this route"),
    "input_ids": Feature("/generate's form of a prompt on this route", _is_filled),
}


def refuse_unsupported(fields: Json, declared: Container[str], foreign: Mapping[str, Feature]) -> None:
    for name, value in fields.items():
        feature = UNSUPPORTED.get(name) or foreign.get(name) or (None if name in declared else _MISPLACED.get(name))
        if feature and value is not None and feature.is_requested(value, fields):
            raise unsupported(name, feature.name)


def unsupported(param: str, feature: str) -> RequestError:
    message = f"{param} asks for {feature}, which Baton does not support."
    return RequestError(message, param=param, code="unsupported_parameter")

"""The fields that would change an answer and that Baton cannot honour. Ignoring one would be a silent wrong reply."""

import re
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

from baton.server.api.parsing import Json
from baton.server.types import ModelCard
from baton.utils.errors import RequestError

THINKING_BUDGET = "a budget of thinking tokens"
_SIZE_TAG = re.compile(r"latest|(\d+x|e)?\d+(\.\d+)?[bm](-.*)?", re.IGNORECASE)  # of Ollama's names, such as qwen3:8b


def _is_set(value: Any, fields: Json) -> bool:
    """Routers and clients fill in what the user left out with null, false, or something empty."""
    return any(value) if isinstance(value, list) else bool(value) or value == {}


def _is_filled(value: Any, fields: Json) -> bool:
    return bool(value)


def _is_not(*harmless: Any) -> Callable[[Any, Json], bool]:
    return lambda value, fields: value not in harmless


def _unless_none(choice: str) -> Callable[[Any, Json], bool]:
    return lambda value, fields: bool(value) and fields.get(choice) != "none"


def _is_disabled(settings: Any) -> bool:
    return isinstance(settings, dict) and settings.get("enabled") is False


class Feature(NamedTuple):
    """An unsupported feature, and the test of whether a field's value asks for it."""

    name: str
    is_requested: Callable[[Any, Json], bool] = _is_set  # given the field's value, and the fields beside it


UNSUPPORTED = {
    "image_data": Feature("image input"),
    "video_data": Feature("video input"),
    "audio_data": Feature("audio input"),
    "input_embeds": Feature("input as embeddings"),
    **dict.fromkeys(
        ("prompt_embeds", "embed_overrides", "positional_embed_overrides"), Feature("input as embeddings", _is_filled)
    ),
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
    "grammar": Feature("llama.cpp's name for ebnf", _is_filled),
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
    "vllm_xargs": Feature("a custom logit processor", _is_filled),
    "allowed_token_ids": Feature("a list of allowed tokens", _is_filled),
    "bad_words": Feature("a list of forbidden words"),
    **dict.fromkeys(("use_beam_search", "early_stopping"), Feature("beam search")),
    **dict.fromkeys(("beam_width", "length_penalty"), Feature("beam search", _is_not(1))),
    **dict.fromkeys(("typical_p", "tfs_z"), Feature("another kind of sampling", _is_not(1))),
    **dict.fromkeys(("top_a", "mirostat"), Feature("another kind of sampling")),
    "repeat_penalty": Feature("llama.cpp's name for repetition_penalty", _is_not(1)),
    "repetition_detection": Feature("stopping at repetitions", _is_filled),
    **dict.fromkeys(("thinking_token_budget", "max_thinking_tokens"), Feature(THINKING_BUDGET, _is_not(-1))),
    "require_reasoning": Feature("thinking that the prompt has not opened"),
    "verbosity": Feature("a longer or shorter answer", _is_not("", "medium")),
    "moderation": Feature("moderation", _is_filled),
    "watermarking": Feature("a watermark"),
    "watermark": Feature("a watermark", lambda value, fields: bool(value) and not _is_disabled(value)),
    "task": Feature("a named task"),
    "bidir_prefix_len": Feature("attention in both directions", _is_not(-1, [])),
    **dict.fromkeys(
        ("decision_layout", "multi_item_delimiter_indices", "token_indices_to_pool", "token_ids_logprob_rows"),
        Feature("scoring parts of a prompt", _is_filled),
    ),
    "embed_dtype": Feature("embeddings in another type than float32", _is_not("float32")),
    "endianness": Feature("embeddings in big-endian order", _is_not("native", "little")),
    **dict.fromkeys(("normalize", "use_activation"), Feature("embeddings that are not of unit length", _is_not(True))),
    "padding": Feature("padded prompts", _is_not("do_not_pad", False)),
    "embedding_truncate": Feature("SGLang's form of truncation", _is_not("NONE")),
    "embedding_max_tokens": Feature("SGLang's form of truncation"),
    "embedding_add_special_tokens": Feature("SGLang's name for add_special_tokens", _is_not(True)),
    "prompt_logprobs": Feature("vLLM's form of a prompt's logprobs", lambda value, fields: value is not False),
    "logprob_token_ids": Feature("vLLM's form of chosen logprobs", _is_filled),
    "sampling_logprobs_mode": Feature("logprobs after truncation", _is_not("selected")),
    **dict.fromkeys(
        (
            "return_flat_raw_output_top_logprobs",
            "return_flat_raw_sampling_mask",
            "return_flat_raw_top_logprobs",
            "return_indexer_topk",
            "return_input_ids_in_sglext",
            "return_meta_info",
            "return_output_ids_in_sglext",
            "return_prompt_text",
            "return_sampling_mask",
            "return_spec_tokens_details",
            "return_token_offsets",
            "return_token_strs",
            "return_tokens_as_token_ids",
            "return_weight_versions",
        ),
        Feature("more in the reply"),
    ),
    "return_pooled_hidden_states": Feature("returning hidden states"),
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
    **dict.fromkeys(("messages", "documents"), Feature("a chat on this route", _is_filled)),
    "add_special_tokens": Feature("a text without its special tokens on this route", _is_not(True)),
    "truncate_prompt_tokens": Feature("truncation on this route", _is_not()),
    "echo": Feature("an echo of the prompt on this route"),
    "top_logprobs": Feature("a chat's form of logprobs on this route"),
    "return_prompt_token_ids": Feature("the prompt's tokens on this route"),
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
    "include_stop_str_in_output": Feature("vLLM's name for no_stop_trim on this route"),
    "logprobs": Feature("OpenAI's name for return_logprob on this route"),
}
FOREIGN_TO_OPENAI = {
    "max_new_tokens": Feature("/generate's name for max_tokens on this route", _is_not()),
    "min_new_tokens": Feature("/generate's name for min_tokens on this route"),
    "input_ids": Feature("/generate's form of a prompt on this route", _is_filled),
    "sampling_params": Feature("/generate's form of sampling parameters on this route", _is_filled),
    **dict.fromkeys(
        ("return_logprob", "top_logprobs_num", "token_ids_logprob"),
        Feature("/generate's form of logprobs on this route", _is_filled),
    ),
}
FOREIGN_TO_CHAT = FOREIGN_TO_OPENAI | {
    "add_generation_prompt": Feature(
        "a chat that neither opens a reply nor continues one",
        lambda value, fields: not (value or fields.get("continue_final_message")),
    ),
}


def refuse_unsupported(fields: Json, declared: Container[str], foreign: Mapping[str, Feature]) -> None:
    for name, value in fields.items():
        feature = UNSUPPORTED.get(name) or foreign.get(name) or (None if name in declared else _MISPLACED.get(name))
        if feature and value is not None and feature.is_requested(value, fields):
            raise unsupported(name, feature.name)


def refuse_adapter(model: object, card: ModelCard) -> None:
    """In SGLang, `base:adapter` asks for a LoRA adapter. Any other name is served."""
    own_names = (card.served_model_name, card.model_path)
    if not isinstance(model, str) or model in own_names:
        return
    base = max((name for name in own_names if model.startswith(f"{name}:")), key=len, default=None)
    adapter = (model.partition(":")[2] if base is None else model[len(base) + 1 :]).strip()
    if adapter and (base or not (adapter.startswith("//") or _SIZE_TAG.fullmatch(adapter))):
        raise unsupported("model", f"the LoRA adapter {adapter[:100]!r}")


def unsupported(param: str, feature: str) -> RequestError:
    message = f"{param} asks for {feature}, which Baton does not support."
    return RequestError(message, param=param, code="unsupported_parameter")

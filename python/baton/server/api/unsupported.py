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
    """Whether a field was set. Routers and clients fill in what was left out with null, false or something empty."""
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
    """An unsupported feature, the fields that may ask for it, and the test of whether a field's value does."""

    name: str
    fields: str  # separated by spaces
    is_requested: Callable[[Any, Json], bool] = _is_set  # given the field's value, and the fields beside it


def _by_field(*features: Feature) -> dict[str, Feature]:
    return {field: feature for feature in features for field in feature.fields.split()}


UNSUPPORTED = _by_field(
    Feature("image input", "image_data"),
    Feature("video input", "video_data"),
    Feature("audio input", "audio_data"),
    Feature("input as embeddings", "input_embeds"),
    Feature("input as embeddings", "prompt_embeds embed_overrides positional_embed_overrides", _is_filled),
    Feature("scoring pairs of texts", "is_cross_encoder_request"),
    Feature("audio output", "audio"),
    Feature("output other than text", "modalities", _is_not([], ["text"])),
    Feature("LoRA", "lora_path lora_id"),
    Feature("structural tags", "structural_tag"),
    Feature(
        "vLLM's form of constraints",
        "guided_json guided_regex guided_choice guided_grammar guided_whitespace_pattern guided_decoding_backend "
        "structured_outputs",
    ),
    Feature("llama.cpp's name for ebnf", "grammar", _is_filled),
    Feature("the older form of tools", "functions", _unless_none("function_call")),
    Feature("the older form of tools", "function_call", _is_not("none", "auto")),
    Feature("web search", "web_search_options"),
    Feature("picking the best samples", "best_of", lambda value, fields: value not in (1, fields.get("n"))),
    Feature("filling in the middle", "suffix"),
    Feature("stopping at a regular expression", "stop_regex"),
    Feature("a chat template in the request", "chat_template"),
    Feature("a custom logit processor", "custom_logit_processor"),
    Feature("a custom logit processor", "custom_params vllm_xargs", _is_filled),
    Feature("continuing from an earlier request", "session_params", _is_filled),
    Feature("a list of allowed tokens", "allowed_token_ids", _is_filled),
    Feature("a list of forbidden words", "bad_words"),
    Feature("beam search", "use_beam_search early_stopping"),
    Feature("beam search", "beam_width length_penalty", _is_not(1)),
    Feature("another kind of sampling", "typical_p tfs_z", _is_not(1)),
    Feature("another kind of sampling", "top_a mirostat"),
    Feature("llama.cpp's name for repetition_penalty", "repeat_penalty", _is_not(1)),
    Feature("stopping at repetitions", "repetition_detection", _is_filled),
    Feature(THINKING_BUDGET, "thinking_token_budget max_thinking_tokens", _is_not(-1)),
    Feature("a longer or shorter answer", "verbosity", _is_not("", "medium")),
    Feature("moderation", "moderation", _is_filled),
    Feature("a watermark", "watermarking"),
    Feature("a watermark", "watermark", lambda value, fields: bool(value) and not _is_disabled(value)),
    Feature("a named task", "task"),
    Feature("attention in both directions", "bidir_prefix_len", _is_not(-1, [])),
    Feature(
        "scoring parts of a prompt",
        "decision_layout multi_item_delimiter_indices token_indices_to_pool token_ids_logprob_rows",
        _is_filled,
    ),
    Feature("embeddings in another type than float32", "embed_dtype", _is_not("float32")),
    Feature("embeddings in big-endian order", "endianness", _is_not("native", "little")),
    Feature("embeddings that are not of unit length", "normalize use_activation", _is_not(True)),
    Feature("padded prompts", "padding", _is_not("do_not_pad", False)),
    Feature("SGLang's form of truncation", "embedding_truncate", _is_not("NONE")),
    Feature("SGLang's form of truncation", "embedding_max_tokens"),
    Feature("SGLang's name for add_special_tokens", "embedding_add_special_tokens", _is_not(True)),
    Feature("vLLM's form of a prompt's logprobs", "prompt_logprobs", lambda value, fields: value is not False),
    Feature("vLLM's form of chosen logprobs", "logprob_token_ids", _is_filled),
    Feature("logprobs after truncation", "sampling_logprobs_mode", _is_not("selected")),
    Feature(
        "more in the reply",
        "return_flat_raw_output_top_logprobs return_flat_raw_sampling_mask return_flat_raw_top_logprobs "
        "return_indexer_topk return_input_ids_in_sglext return_meta_info return_output_ids_in_sglext "
        "return_prompt_text return_sampling_mask return_spec_tokens_details return_token_offsets return_token_strs "
        "return_tokens_as_token_ids return_weight_versions",
    ),
    Feature("returning hidden states", "return_hidden_states return_pooled_hidden_states"),
    Feature("returning routed experts", "return_routed_experts"),
    Feature("returning entropy", "return_entropy"),
)
# Supported where a request declares them, and easily put somewhere else.
_MISPLACED = _by_field(
    Feature("a response format outside OpenAI's routes", "response_format", _is_not({}, {"type": "text"})),
    Feature("a constraint outside the sampling parameters", "json_schema regex ebnf"),
    Feature("tool calling outside a chat", "tools", _unless_none("tool_choice")),
    Feature("tool calling outside a chat", "tool_choice", _is_not("none", "auto")),
    Feature("/generate's form of a prompt on this route", "input_ids", _is_filled),
    Feature("a chat on this route", "messages documents", _is_filled),
    Feature("a text without its special tokens on this route", "add_special_tokens", _is_not(True)),
    Feature("truncation on this route", "truncate_prompt_tokens", _is_not()),
    Feature("an echo of the prompt on this route", "echo"),
    Feature("a chat's form of logprobs on this route", "top_logprobs"),
    Feature("thinking that the prompt has not opened on this route", "require_reasoning"),
    Feature("the prompt's tokens on this route", "return_prompt_token_ids"),
)
_OUTSIDE = "a sampling parameter outside sampling_params"
FOREIGN_TO_GENERATE = _by_field(
    Feature(
        _OUTSIDE,
        "max_new_tokens max_tokens max_completion_tokens temperature top_k top_p min_p frequency_penalty "
        "presence_penalty repetition_penalty seed sampling_seed stream_interval",
        _is_not(),
    ),
    Feature(_OUTSIDE, "min_new_tokens min_tokens logit_bias stop stop_token_ids ignore_eos no_stop_trim", _is_filled),
    Feature(_OUTSIDE, "n skip_special_tokens", _is_not(1)),
    Feature("vLLM's name for no_stop_trim on this route", "include_stop_str_in_output"),
    Feature("OpenAI's name for return_logprob on this route", "logprobs"),
)
FOREIGN_TO_OPENAI = _by_field(
    Feature("/generate's name for max_tokens on this route", "max_new_tokens", _is_not()),
    Feature("/generate's name for min_tokens on this route", "min_new_tokens"),
    Feature("/generate's form of sampling parameters on this route", "sampling_params", _is_filled),
    Feature("/generate's form of logprobs on this route", "return_logprob top_logprobs_num", _is_filled),
    Feature("/generate's form of logprobs on this route", "token_ids_logprob", _is_filled),
)
FOREIGN_TO_CHAT = FOREIGN_TO_OPENAI | _by_field(
    Feature(
        "a chat that neither opens a reply nor continues one",
        "add_generation_prompt",
        lambda value, fields: not (value or fields.get("continue_final_message")),
    )
)
_FOREIGN_TO_TRANSLATED = _by_field(
    Feature("several samples on this route", "n", _is_not(1)),
    Feature("a chat's name for the limit on this route", "max_completion_tokens", _is_not()),
    Feature("logprobs on this route", "logprobs top_logprobs"),
    Feature("token ids on this route", "return_token_ids return_prompt_token_ids"),
    Feature("cached tokens by source on this route", "return_cached_tokens_details"),
    Feature("a prompt that the server keeps or that no template shapes", "prompt input_ids", _is_filled),
)
FOREIGN_TO_RESPONSES = _FOREIGN_TO_TRANSLATED | _by_field(
    Feature("a chat's name for input on this route", "messages", _is_filled),
    Feature("Anthropic's name for instructions on this route", "system", _is_filled),
    Feature("a response in the background", "background"),
    Feature("the Conversations API", "conversation", _is_filled),
    Feature("compaction by the server", "context_management", _is_filled),
    Feature("image output", "image"),
)
FOREIGN_TO_MESSAGES = _FOREIGN_TO_TRANSLATED | _by_field(
    Feature("tools that the server runs", "mcp_servers container", _is_filled),
    Feature("a conversation that the server keeps", "thread previous_response_id", _is_filled),
    Feature("compaction by the server", "compaction", _is_filled),
    Feature("resuming a turn", "resumption", _is_not({"type": "disabled"})),
    Feature("OpenAI's name for system on this route", "instructions", _is_filled),
)


def refuse_unsupported(fields: Json, declared: Container[str], foreign: Mapping[str, Feature]) -> None:
    for name, value in fields.items():
        feature = UNSUPPORTED.get(name) or foreign.get(name) or (None if name in declared else _MISPLACED.get(name))
        if feature and value is not None and feature.is_requested(value, fields):
            raise unsupported(name, feature.name)


def refuse_adapter(model: object, card: ModelCard) -> None:
    """Refuses SGLang's `base:adapter`, which asks for a LoRA adapter. Any other model name is served."""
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

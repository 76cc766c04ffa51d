"""Tiny random checkpoints, written by transformers as real ones are. Nothing is downloaded."""

import copy
import math
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from support.variants import read_tensors, rewrite

SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
VOCAB_SIZE = 288  # 256 bytes, 16 merges, 3 special tokens, and 13 ids of padding
OVERFLOWING_TOKEN = VOCAB_SIZE - 1  # in no text, and in no random prompt

# "Ġ" spells a space. The last two merges are "é" and the first two thirds of "€".
_MERGES = "Ġ+t h+e Ġt+he i+n Ġ+a e+r o+n r+e l+l he+ll hell+o Ġ+w o+r in+g Ã+© â+Ĥ"

_TINY = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,  # large enough that a wrong position or head changes the greedy token
}
_PLAIN_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_DEEPSEEK = {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 4,  # transformers expands the latent to every head
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 64}
_HYBRID = {
    "num_hidden_layers": 4,  # the last has full attention
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "rope_parameters": _PLAIN_ROPE | {"partial_rotary_factor": 0.25},
}
_SHARED_EXPERTS = _EXPERTS | {"shared_expert_intermediate_size": 64}
_MULTIMODAL_ROPE = _HYBRID["rope_parameters"] | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
_V3 = _DEEPSEEK | {"q_lora_rank": 48, "n_shared_experts": 1, "routed_scaling_factor": 2.5}
_V3_YARN = {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}
_INDEXER = {"index_topk": 8, "index_n_heads": 32, "index_head_dim": 32}  # with few heads, scores would tie at 0
_CSA, _HCA = "compressed_sparse_attention", "heavily_compressed_attention"
_FAMILIES = {
    "llama": {
        "tie_word_embeddings": False,
        # A short original context puts frequencies in all three of llama3's bands within a few tokens.
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 5000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 32,
        },
    },
    "qwen2": {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
    "qwen3": {"head_dim": 32, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
    "mistral": {"sliding_window": 10, "rope_parameters": _PLAIN_ROPE},
    "gemma3": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention"],
        "sliding_window": 10,
        "head_dim": 32,
        "query_pre_attn_scalar": 24,
        "pad_token_id": None,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "rope_theta": 1e5, "factor": 4.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
        },
    },
    "granite": _MULTIPLIERS | {"rope_parameters": _PLAIN_ROPE},
    "granitemoe": {
        **_MULTIPLIERS,
        "intermediate_size": 32,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "rope_parameters": _PLAIN_ROPE,
    },
    "qwen3_moe": {
        **_EXPERTS,
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "head_dim": 32,
        "norm_topk_prob": True,
        "rope_parameters": _PLAIN_ROPE,
    },
    "deepseek_v2": {
        **_DEEPSEEK,
        "q_lora_rank": None,
        "topk_method": "group_limited_greedy",
        "n_shared_experts": 2,
        "routed_scaling_factor": 2.0,
        "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.707},
    },
    "deepseek_v3": _V3 | _V3_YARN,
    "deepseek_v32": _V3 | _V3_YARN | _INDEXER,
    "glm_moe_dsa": _V3 | _INDEXER | {"num_hidden_layers": 4, "indexer_types": ["full", "shared", "shared", "full"]},
    "deepseek_v4": {
        **_INDEXER,
        "index_topk": 3,
        "num_hidden_layers": 4,
        "layer_types": [_CSA, _HCA, _CSA, "sliding_attention"],  # tests make an MTP layer of the last
        "compress_rates": {_CSA: 4, _HCA: 16},
        "sliding_window": 10,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "partial_rotary_factor": 0.5,
        "rope_parameters": _YARN,
        "q_lora_rank": 48,
        "o_groups": 2,
        "o_lora_rank": 32,
        "mlp_layer_types": ["hash_moe", "moe", "moe", "moe"],
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "intermediate_size": 32,
        "moe_intermediate_size": 32,
        "swiglu_limit": 1.5,
    },
    "glm4_moe": _V3 | {"num_key_value_heads": 2, "head_dim": 32, "use_qk_norm": True, "attention_bias": True},
    "glm4_moe_lite": _V3,
    "gpt_oss": {
        "num_hidden_layers": 4,
        "head_dim": 32,
        "sliding_window": 10,
        "rope_parameters": _YARN | {"truncate": False},
        "intermediate_size": 64,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "swiglu_limit": 1.5,
    },
    "minimax_m2": {
        "head_dim": 32,
        "rotary_dim": 16,
        "intermediate_size": 32,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    "qwen3_next": _HYBRID | _SHARED_EXPERTS,
    "qwen3_5": _HYBRID | {"model_type": "qwen3_5_text", "rope_parameters": _MULTIMODAL_ROPE},
    "qwen3_5_moe": _HYBRID | _SHARED_EXPERTS | {"model_type": "qwen3_5_moe_text", "rope_parameters": _MULTIMODAL_ROPE},
}
FAMILIES = tuple(_FAMILIES)

# The family of the text model, which is the wrapper's model_type unless it has its own, and the wrapper's own keys.
_VISION = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
_WRAPPERS = {
    "gemma3_vl": (
        "gemma3",
        {
            "vision_config": _VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8},
            "mm_tokens_per_image": 4,
        },
    ),
    "qwen3_5_vl": (
        "qwen3_5",
        {"vision_config": _VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 4}},
    ),
    "kimi_k25": (
        "deepseek_v3",
        {
            "model_type": "kimi_k25",
            "vision_config": _VISION
            | {"num_hidden_layers": 1, "num_attention_heads": 2, "pos_emb_height": 4, "pos_emb_width": 4},
            "projection_hidden_size": 16,
        },
    ),
}
WRAPPERS = tuple(_WRAPPERS)


def build_tokenizer() -> transformers.PreTrainedTokenizerFast:
    merges = [tuple(merge.split("+")) for merge in _MERGES.split()]
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(merge) for merge in merges]
    backend = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(SPECIAL_TOKENS))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=CHAT_TEMPLATE
    )


def build_checkpoint(
    folder: Path, family: str = "llama", *, seed: int = 0, dtype: str = "float32", **config_overrides
) -> Path:
    """Writes a model of one of FAMILIES or WRAPPERS, and its tokenizer. Overrides are keys of the text config."""
    tokenizer = build_tokenizer()
    text_family, wrapper = _WRAPPERS.get(family, (family, None))
    common = {"model_type": text_family, "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    settings = copy.deepcopy(_TINY | common | _FAMILIES[text_family] | config_overrides)
    config, auto_model = transformers.AutoConfig.for_model(**settings), transformers.AutoModelForCausalLM
    if wrapper:
        outer = (
            {"model_type": text_family} | copy.deepcopy(wrapper) | {"tie_word_embeddings": config.tie_word_embeddings}
        )
        config = transformers.AutoConfig.for_model(text_config=config.to_dict(), **outer)
        auto_model = transformers.AutoModelForImageTextToText
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        model = auto_model.from_config(config)
        for name, tensor in model.state_dict().items():
            _randomise(name, tensor, settings)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def with_overflow(source: Path, target: Path, token: int = OVERFLOWING_TOKEN) -> Path:
    """A copy in fp16, where the token's embedding is 1e5 and so infinite. The head is spared, even if it was tied."""
    tensors = read_tensors(source)
    embedding = tensors["model.embed_tokens.weight"]
    head = "head.weight" if "head.weight" in tensors else "lm_head.weight"
    tensors.setdefault(head, embedding.clone())[OVERFLOWING_TOKEN] = 0  # never among the likeliest
    embedding[token] = 1e5
    halved = {name: tensor.half() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}
    return rewrite(source, target, halved, dtype="float16", tie_word_embeddings=False)


def _randomise(name, tensor, settings):
    """Many tensors start as ones or zeros, which would hide a loader that skips them."""
    if name.endswith("norm.weight"):
        centre = tensor.mean().item()
        tensor.uniform_(centre - 0.3, centre + 0.3)
    elif name.endswith("tid2eid"):
        tensor.copy_(torch.rand(len(tensor), settings["n_routed_experts"]).argsort()[:, : tensor.shape[1]])
    elif name.endswith(("sinks", "_hc.scale", "hc_scale")):
        tensor.uniform_(0.5, 2)
    elif name.endswith("A_log"):
        # The heads' states fade over some 10 to 100 tokens. As transformers starts them, most would last for one.
        tensor.uniform_(math.log(0.01), math.log(0.1))
    elif name.endswith("conv1d.weight"):
        tensor.normal_(std=0.5)
    elif name.endswith("bias") or tensor.min() == tensor.max():
        tensor.normal_(std=settings["initializer_range"])

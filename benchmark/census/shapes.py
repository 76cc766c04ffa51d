"""The standard shapes and steps of the census."""

from dataclasses import dataclass, field

from benchmark.common import models
from benchmark.common.output import Json

# The keys that are left out have these models' values as their defaults.
_QWEN3_NEXT_80B = {
    "model_type": "qwen3_next",
    "vocab_size": 151_936,
    "max_position_embeddings": 262_144,
    "rope_theta": 1e7,
}
_DEEPSEEK_V3: Json = {
    "model_type": "deepseek_v3",
    "quantization_config": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
    "vocab_size": 129_280,
    "max_position_embeddings": 163_840,
    "rope_theta": 1e4,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "hidden_size": 7168,
    "intermediate_size": 18_432,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
}
_NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
_GLM_5_2_NVFP4 = {
    "model_type": "glm_moe_dsa",
    "quantization_config": _NVFP4 | {"ignore": ["self_attn", "shared_experts", "layers.[012]"]},
    "rope_theta": 8e6,
    "index_topk_freq": 4,
    "index_skip_topk_offset": 3,
}
_DEEPSEEK_V4_FLASH = {
    "model_type": "deepseek_v4",
    "quantization_config": _DEEPSEEK_V3["quantization_config"],
    "expert_dtype": "fp4",
    "compress_ratios": [0, 0, *[4, 128] * 20, 4],
}
_H200_GIB = 139  # DeepSeek needs the same chip with more memory
# Each rank gets an eighth of both limits.
_DP8 = {
    "tp_size": 8,
    "dp_size": 8,
    "enable_dp_attention": True,
    "max_running_requests": 8 * 256,
    "chunked_prefill_size": 8 * 8192,
}


@dataclass(frozen=True)
class Shape:
    """A model, and the flags of the worker that serves it."""

    keys: Json  # of config.json
    flags: Json = field(default_factory=dict)
    memory_gib: int = 79  # what an H100 gives a process

    @property
    def has_deepep(self) -> bool:
        return self.flags.get("moe_a2a_backend") == "deepep"


@dataclass(frozen=True)
class Step:
    """A step in which each of some requests adds tokens to those that it has cached. All DP ranks run the same."""

    requests: int
    cached_tokens: int
    new_tokens: int


SHAPES = {
    "llama-3.1-8b": Shape(models.SHAPES["llama-3.1-8b"]),
    "llama-3.1-8b-fp8": Shape(models.SHAPES["llama-3.1-8b"], {"quantization": "fp8", "kv_cache_dtype": "fp8_e4m3"}),
    "llama-3.1-8b-nvfp4": Shape(models.SHAPES["llama-3.1-8b"] | {"quantization_config": _NVFP4}),
    "qwen3-0.6b": Shape(models.SHAPES["qwen3-0.6b"]),
    "qwen3-next-tp4": Shape(_QWEN3_NEXT_80B, {"tp_size": 4}),
    "deepseek-tp8": Shape(_DEEPSEEK_V3, {"tp_size": 8}, _H200_GIB),
    "deepseek-dp8": Shape(_DEEPSEEK_V3, _DP8, _H200_GIB),
    "deepseek-deepep": Shape(_DEEPSEEK_V3, _DP8 | {"moe_a2a_backend": "deepep"}, _H200_GIB),
    "glm-5.2-nvfp4-tp8": Shape(_GLM_5_2_NVFP4, {"tp_size": 8}),
    "deepseek-v4-flash-tp4": Shape(_DEEPSEEK_V4_FLASH, {"tp_size": 4, "context_length": 131_072}),
}
STEPS = {
    **{f"decode-{batch}": Step(batch, 1024, 1) for batch in (1, 32, 256)},
    # No graph has the size 1,500, so that prompt is padded.
    **{f"prompt-{tokens}": Step(1, 0, tokens) for tokens in (512, 1024, 1500, 8192)},
    "long-stream": Step(1, 32_768, 1),
}

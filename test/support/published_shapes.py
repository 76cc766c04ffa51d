"""A published model of every family. Those that `published` lacks have only the keys that shape their tensors."""

from support import published_recent as recent
from support.published import DEEPSEEK_V3_1, GEMMA3_27B, QWEN3_5_4B, QWEN3_5_35B, QWEN3_NEXT_80B


def _decoder(model_type, vocab, hidden, inner, heads, kv_heads, **others):
    return {
        "model_type": model_type,
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": 8192,
        "rope_theta": 10000,
        **others,
    }


def _unquantized(keys):
    return {key: value for key, value in keys.items() if key != "quantization_config"}


_LLAMA_8B = _decoder("llama", 128256, 4096, 14336, 32, 8)
_FP8_BY_CHANNEL = {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}

SHAPES = {
    "Llama-3.1-8B": _LLAMA_8B,
    "SmolLM2-135M": _decoder("llama", 49152, 576, 1536, 9, 3),
    "Mistral-7B-v0.1": _decoder("mistral", 32000, 4096, 14336, 32, 8, sliding_window=4096),
    "Qwen2.5-7B": _decoder("qwen2", 152064, 3584, 18944, 28, 4),
    "Qwen3-0.6B": _decoder("qwen3", 151936, 1024, 3072, 16, 8, head_dim=128),
    "Qwen3-30B-A3B": _decoder("qwen3_moe", 151936, 2048, 6144, 32, 4, head_dim=128)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    "Qwen3-Next-80B-A3B": QWEN3_NEXT_80B,
    "Qwen3.5-4B": QWEN3_5_4B,
    "Qwen3.5-35B-A3B": QWEN3_5_35B,
    "gemma-3-4b": _decoder("gemma3_text", 262208, 2560, 10240, 8, 4, head_dim=256, sliding_window=1024),
    "gemma-3-27b": GEMMA3_27B,
    "granite-3.1-8b": _decoder("granite", 49155, 4096, 12800, 32, 8),
    "granite-3.1-3b-a800m": _decoder("granitemoe", 49155, 1536, 512, 24, 8)
    | {"num_local_experts": 40, "num_experts_per_tok": 8},
    "DeepSeek-V2-Lite": _decoder("deepseek_v2", 102400, 2048, 10944, 16, 16, first_k_dense_replace=1)
    | {"q_lora_rank": None, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    | {"n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6, "moe_intermediate_size": 1408},
    "DeepSeek-V3.1": _unquantized(DEEPSEEK_V3_1),
    "DeepSeek-V3.2": recent.DEEPSEEK_V3_2,
    "DeepSeek-V4-Flash": recent.DEEPSEEK_V4_FLASH,
    "GLM-4.7": recent.GLM_4_7,
    "GLM-4.7-Flash": recent.GLM_4_7_FLASH,
    "GLM-5.2-NVFP4": recent.GLM_5_2_NVFP4,
    "gpt-oss-120b": recent.GPT_OSS_120B,
    "Kimi-K2.5": recent.KIMI_K2_5,
    "MiniMax-M2.7": recent.MINIMAX_M2_7,
    "SDAR-8B": _decoder("sdar", 151936, 4096, 12288, 32, 8, head_dim=128),
    "SDAR-30B-A3B": _decoder("sdar_moe", 151936, 2048, 6144, 32, 4, head_dim=128)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    "LLaDA2.0-mini": _decoder("llada2_moe", 157184, 2048, 5120, 16, 4, head_dim=128, partial_rotary_factor=0.5)
    | {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512, "n_group": 8, "topk_group": 4},
    "Llama-3.1-8B-NVFP4": _LLAMA_8B | {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}},
    "Llama-3.1-8B-AWQ": _LLAMA_8B | {"quantization_config": {"quant_method": "awq"}},
    "Llama-3.1-8B-GPTQ": _LLAMA_8B | {"quantization_config": {"quant_method": "gptq", "desc_act": True}},
    "Llama-3.1-8B-FP8-dynamic": _LLAMA_8B | {"quantization_config": _FP8_BY_CHANNEL},
}

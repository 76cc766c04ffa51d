"""The models that the selftest runs: a few layers each, with dummy weights."""

import json
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any

from baton.config.server_args import ServerArgs
from baton.models.config import ModelConfig, read_config
from baton.models.hf_config import ConfigFile

_GPU_CACHE_TOKENS, _CPU_CACHE_TOKENS = 16_384, 2048
_GPU_CHUNK_TOKENS, _CPU_CHUNK_TOKENS = 4096, 256
_PER_LAYER_KEYS = "layer_types", "mlp_layer_types", "indexer_types", "index_topk_pattern"


def built_in(folder: Path, is_gpu: bool) -> dict[str, Path]:
    """Writes the configs of models that together use every kernel. Heads have real sizes; a CPU's models are narrow."""
    width = 4096 if is_gpu else 512
    shared: dict[str, Any] = {
        "dtype": "bfloat16",
        "vocab_size": 8 * width,
        "max_position_embeddings": 32_768,
        "rms_norm_eps": 1e-6,
        "num_hidden_layers": 2,
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "rope_theta": 1e6,
        "num_attention_heads": width // 128,
        "num_key_value_heads": width // 512,
        "head_dim": 128,
    }
    experts = {"num_experts_per_tok": 4, "moe_intermediate_size": width // 4, "norm_topk_prob": True}
    configs: dict[str, dict[str, Any]] = {
        "qwen3": {},
        "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 200},
        "deepseek_v3": {
            **experts,
            "n_routed_experts": 32,
            "n_shared_experts": 1,
            "n_group": 4,
            "topk_group": 2,
            "first_k_dense_replace": 1,
            "num_key_value_heads": width // 128,
            "q_lora_rank": 512,
            "kv_lora_rank": 512,
            "qk_nope_head_dim": 128,
            "qk_rope_head_dim": 64,
            "v_head_dim": 128,
            "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
        },
        "deepseek_v4": {
            **experts,
            "n_routed_experts": 32,
            "num_hash_layers": 1,
            "compress_ratios": [128, 4],
            "num_key_value_heads": 1,
            "head_dim": 512,
            "q_lora_rank": 512,
            "o_groups": 2,
            "o_lora_rank": width // 4,
            "index_topk": width // 16,
            "quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        },
        "qwen3_next": {
            **experts,
            "num_experts": 32,
            "shared_expert_intermediate_size": width // 4,
            "full_attention_interval": 2,
            "head_dim": 256,
            "num_attention_heads": width // 256,
            "num_key_value_heads": 2,
            "linear_num_key_heads": width // 256,
            "linear_num_value_heads": width // 128,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "linear_conv_kernel_dim": 4,
        },
    }
    for model_type, own in configs.items():
        (folder / model_type).mkdir()
        (folder / model_type / "config.json").write_text(json.dumps({"model_type": model_type} | shared | own))
    return {model_type: folder / model_type for model_type in configs}


def first_layers(folder: Path, overrides: dict[str, Any]) -> dict[str, Any]:
    """Adds the overrides that keep only the first layers of a model, up to the last that is of a new kind."""
    config = read_config(folder, overrides)
    kinds = [_kind_of(config, layer) for layer in range(config.num_layers)]
    layers = min(config.num_layers, max(2, 1 + max(map(kinds.index, kinds))))
    cut: dict[str, Any] = {"num_hidden_layers": layers}
    for source in reversed(ConfigFile(folder / "config.json", overrides).sources):
        cut |= {key: source[key][:layers] for key in _PER_LAYER_KEYS if source.get(key)}
    return overrides | cut


def _kind_of(config: ModelConfig, layer: int) -> Hashable:
    moe, indexer, compression = config.moe, config.indexer, config.compression
    mlp = moe and (layer in moe.layers, layer in moe.hashed_layers)
    keys = indexer and layer in indexer.layers, compression and compression.ratios[layer]
    return config.layer_kinds[layer], keys, mlp


def worker_settings(args: ServerArgs, folder: Path, is_gpu: bool) -> ServerArgs:
    """The flags that run the `first_layers` of a model."""
    return replace(
        args,
        model_path=str(folder),
        json_model_override_args=json.dumps(first_layers(folder, args.config_overrides())),
        load_format="dummy",
        skip_tokenizer_init=True,
        max_total_tokens=args.max_total_tokens or (_GPU_CACHE_TOKENS if is_gpu else _CPU_CACHE_TOKENS),
        chunked_prefill_size=args.chunked_prefill_size or (_GPU_CHUNK_TOKENS if is_gpu else _CPU_CHUNK_TOKENS),
    )

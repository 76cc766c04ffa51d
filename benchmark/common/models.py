"""Model folders written from nothing, so that a benchmark needs no download."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from benchmark.common.vocabulary import word_tokenizer

_LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "tie_word_embeddings": False}
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-0.6b": {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "tie_word_embeddings": True,
        "dtype": "bfloat16",
        "vocab_size": 151_936,
        "num_hidden_layers": 28,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 40_960,
        "rope_theta": 1e6,
    },
    "llama-3.1-8b": {
        **_LLAMA,
        "dtype": "bfloat16",
        "vocab_size": 128_256,
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14_336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131_072,
        "rope_theta": 5e5,
        "rope_scaling": {
            "rope_type": "llama3",
            "original_max_position_embeddings": 8192,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
        },
    },
    "tiny": {
        **_LLAMA,
        "dtype": "float32",
        "vocab_size": 1024,
        "num_hidden_layers": 3,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 2048,
        "rope_theta": 1e4,
    },
}

# Over 1, so that attention is sharp: with the usual small weights, the next token hardly depends on the cache.
_WEIGHT_GAIN = 1.5


def write_shape(folder: Path, shape: str) -> Path:
    """A config and a tokenizer with a word for each id, which is all that dummy weights need."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(SHAPES[shape]))
    words = [f"w{token}" for token in range(SHAPES[shape]["vocab_size"])]
    (folder / "tokenizer.json").write_text(word_tokenizer(words))
    (folder / "chat_template.jinja").write_text("{% for message in messages %}{{ message.content }} {% endfor %}")
    return folder


def write_tiny_model(folder: Path, seed: int = 0) -> Path:
    """The tiny shape with random fp32 weights, which transformers can load too."""
    generator = np.random.default_rng(seed)

    def draw(*size: int) -> np.ndarray:
        values = generator.uniform(0.7, 1.3, size) if len(size) == 1 else generator.normal(0, _WEIGHT_GAIN, size)
        return (values if len(size) == 1 else values / size[1] ** 0.5).astype(np.float32)

    tensors = {f"{name}.weight": draw(*size) for name, size in llama_tensors(SHAPES["tiny"]).items()}
    save_file(tensors, write_shape(folder, "tiny") / "model.safetensors", metadata={"format": "pt"})
    return folder


def llama_tensors(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    hidden, inner, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    queries, keys = (config[heads] * config["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    layers = {f"model.layers.{i}.{name}": layer[name] for i in range(config["num_hidden_layers"]) for name in layer}
    return {"model.embed_tokens": (vocab, hidden), **layers, "model.norm": (hidden,), "lm_head": (vocab, hidden)}

"""Published draft heads and their targets: sizes, and the tensors that the code which trained them saves."""

from dataclasses import dataclass

from support.published_tensors import Stored


@dataclass(frozen=True)
class PublishedHead:
    """A published draft head, with its target."""

    algorithm: str
    target: dict
    config: dict
    stores_embedding: bool = True
    aux_layers: tuple = ()

    def tensors(self):
        config, is_eagle3 = self.config, self.algorithm == "eagle3"
        hidden, inner, vocab_size = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
        keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
        outputs, inputs = {"q": hidden, "k": keys, "v": keys}, hidden * (1 + is_eagle3)
        layer = {f"self_attn.{part}_proj.weight": (rows, inputs) for part, rows in outputs.items()}
        if config.get("qkv_bias"):
            layer |= {f"self_attn.{part}_proj.bias": (rows,) for part, rows in outputs.items()}
        layer |= {"self_attn.o_proj.weight": (hidden, hidden), "post_attention_layernorm.weight": (hidden,)}
        layer |= {f"mlp.{part}_proj.weight": (inner, hidden) for part in ("gate", "up")}
        layer |= {"mlp.down_proj.weight": (hidden, inner)}
        shapes = {"embed_tokens.weight": (vocab_size, hidden)} if self.stores_embedding else {}
        shapes |= {"fc.weight": (hidden, hidden * (2 + is_eagle3))}
        others = {}
        if is_eagle3:
            layer |= {"input_layernorm.weight": (hidden,), "hidden_norm.weight": (hidden,)}
            shapes |= {"norm.weight": (hidden,), "lm_head.weight": (config["draft_vocab_size"], hidden)}
            others = {"d2t": Stored((config["draft_vocab_size"],), "I64"), "t2d": Stored((vocab_size,), "BOOL")}
        elif config.get("bias", True):
            shapes |= {"fc.bias": (hidden,)}
        shapes |= {f"{'midlayer' if is_eagle3 else 'layers.0'}.{name}": shape for name, shape in layer.items()}
        return {name: Stored(shape, "F16") for name, shape in shapes.items()} | others


_LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_size": 4096, "num_attention_heads": 32}
_LLAMA_2 = _LLAMA | {"intermediate_size": 11008, "num_key_value_heads": 32, "vocab_size": 32000}
_LLAMA_3 = _LLAMA | {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
_QWEN_2 = {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_attention_heads": 28,
    "num_hidden_layers": 28,
    "num_key_value_heads": 4,
    "rope_theta": 1000000.0,
    "vocab_size": 152064,
}
_ONE = {"num_hidden_layers": 1}
_EAGLE3 = _LLAMA_3 | _ONE | {"draft_vocab_size": 32000}

PUBLISHED_HEADS = {
    "yuhuili/EAGLE-llama2-chat-7B": PublishedHead("eagle", _LLAMA_2, _LLAMA_2 | _ONE),
    "yuhuili/EAGLE-Qwen2-7B-Instruct": PublishedHead("eagle", _QWEN_2, _QWEN_2 | _ONE | {"qkv_bias": True}),
    "lmsys/sglang-EAGLE-LLaMA3-Instruct-8B": PublishedHead(
        "eagle", _LLAMA_3, _LLAMA_3 | _ONE | {"architectures": ["LlamaForCausalLMEagle"], "bias": False}
    ),
    "yuhuili/EAGLE3-LLaMA3.1-Instruct-8B": PublishedHead("eagle3", _LLAMA_3, _EAGLE3, False, (2, 16, 29)),
    "SpecForge's llama3-8B-eagle3": PublishedHead(
        "eagle3", _LLAMA_3, _EAGLE3 | {"architectures": ["LlamaForCausalLMEagle3"]}, False, (2, 16, 29)
    ),
}

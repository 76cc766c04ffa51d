"""Tiny draft checkpoints in the published formats, for the tiny targets of `checkpoints`."""

import json
import re
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file

from support.variants import read_tensors, rewrite

_NUMBERING_ON = ("deepseek_v3", "deepseek_v32", "glm_moe_dsa", "glm4_moe", "glm4_moe_lite")
MTP_FAMILIES = (*_NUMBERING_ON, "deepseek_v4", "qwen3_next", "qwen3_5", "qwen3_5_moe")

_SPREAD = 0.15
_DAMPING = 0.004  # of the layers that a good head does not copy: enough is left for it to be wrong at times
_LAYER_KEYS = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")


class Pair(NamedTuple):
    """A target, and a draft for it."""

    algorithm: str
    target: Path
    draft: Path | None = None

    @property
    def flags(self):
        path = {"speculative_draft_model_path": str(self.draft)} if self.draft else {}
        return {"speculative_algorithm": self.algorithm, **path}


def saved_config(folder):
    saved = json.loads((folder / "config.json").read_text())
    return saved.get("text_config", saved)


def under(prefix, tensors):
    """The tensors whose names start with a match of `prefix`, less that."""
    return {name[match.end() :]: tensor for name, tensor in tensors.items() if (match := re.match(prefix, name))}


def _within(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def _text_tensors(folder):
    return under(r"(model\.|language_model\.)*", read_tensors(folder))


def _last_layer(folder):
    return under(rf"layers\.{saved_config(folder)['num_hidden_layers'] - 1}\.", _text_tensors(folder))


class _Noise:
    def __init__(self, seed):
        self._generator = torch.Generator().manual_seed(seed)

    def matrix(self, *shape):
        return torch.randn(shape, generator=self._generator) * _SPREAD

    def gains(self, size):
        return 0.7 + 0.6 * torch.rand(size, generator=self._generator)

    def order(self, count):
        return torch.randperm(count, generator=self._generator)

    def like(self, tensor):
        return tensor.flatten()[self.order(tensor.numel())].view(tensor.shape)


def with_mtp(source, target_folder, seed=0):
    """A copy of a model of MTP_FAMILIES, with a random multi-token-prediction layer where the real ones keep it."""
    noise, tensors, hidden = _Noise(seed), _text_tensors(source), saved_config(source)["hidden_size"]
    layer = {name: noise.like(tensor) for name, tensor in _last_layer(source).items()}
    norms = [noise.like(tensors["norm.weight"]) for _ in range(3)]
    return _add_predictor(source, target_folder, layer, noise.matrix(hidden, 2 * hidden), *norms)


def _add_predictor(source, folder, layer, joint, token_norm, hidden_norm, last_norm):
    config, tensors = saved_config(source), read_tensors(source)
    if config["model_type"] == "deepseek_v4":
        own = dict(zip(("e_proj", "h_proj"), joint.chunk(2, dim=1), strict=True))
        own |= {"enorm": token_norm, "hnorm": hidden_norm, "norm": last_norm}
        prefix, layer = "mtp.0.", layer | _within("hc_head_", under(r"model\.hc_head\.hc_", tensors))
    elif config["model_type"] in _NUMBERING_ON:
        own = {"eh_proj": joint, "enorm": token_norm, "hnorm": hidden_norm, "shared_head.norm": last_norm}
        own |= {"embed_tokens": tensors["model.embed_tokens.weight"], "shared_head.head": tensors["lm_head.weight"]}
        prefix = f"model.layers.{config['num_hidden_layers']}."
    else:
        own = {"fc": joint, "pre_fc_norm_embedding": token_norm, "pre_fc_norm_hidden": hidden_norm, "norm": last_norm}
        prefix, layer = "mtp.", _within("layers.0.", layer)
    predictor = layer | {f"{name}.weight": tensor.contiguous() for name, tensor in own.items()}
    return rewrite(source, folder, tensors | _within(prefix, predictor))


def export_nextn(source, folder):
    """The layer of a DeepSeek-V3 `with_mtp` in a folder of its own, as lmsys/DeepSeek-V3-NextN has it."""
    config = saved_config(source)
    layer = under(rf"model\.layers\.{config['num_hidden_layers']}\.(?!embed|shared_head\.head)", read_tensors(source))
    config |= {"architectures": ["DeepseekV3ForCausalLMNextN"], "num_hidden_layers": 1}
    return _save(folder, config, _within("model.layers.0.", layer), "nextn_layer_parameters.safetensors")


def _save(folder, config, tensors, file="model.safetensors"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    (torch.save if file.endswith(".bin") else save_file)(copies, folder / file)
    return folder


def _head_config(target, **keys):
    sizes = {key: saved_config(target)[key] for key in _LAYER_KEYS}
    plain = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 1, "rms_norm_eps": 1e-5}
    # Like the published heads, it claims a far shorter context than it is used with.
    return plain | sizes | {"head_dim": 16, "max_position_embeddings": 8, "rope_theta": 3000.0} | keys


def _random_layer(config, inputs, noise):
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    queries, keys = (config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value"))
    attention = {"q": (queries, inputs), "k": (keys, inputs), "v": (keys, inputs), "o": (hidden, queries)}
    mlp = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    layer = {"post_attention_layernorm.weight": noise.gains(hidden)}
    layer |= {f"self_attn.{part}_proj.weight": noise.matrix(*shape) for part, shape in attention.items()}
    layer |= {f"mlp.{part}_proj.weight": noise.matrix(*shape) for part, shape in mlp.items()}
    if config.get("qkv_bias"):
        layer |= {f"self_attn.{part}_proj.bias": noise.matrix(attention[part][0]) for part in "qkv"}
    return layer


def build_eagle(target, folder, *, seed=0, file="model.safetensors", **keys):
    """As yuhuili/EAGLE-*. `keys` go into config.json; those for Qwen2 have `qkv_bias`, and for Llama 3 no `bias`."""
    config, noise = _head_config(target, **keys), _Noise(seed)
    hidden = config["hidden_size"]
    tensors = {"embed_tokens.weight": _text_tensors(target)["embed_tokens.weight"]}
    tensors |= {"fc.weight": noise.matrix(hidden, 2 * hidden) / 2}
    if config.get("bias", True):
        tensors["fc.bias"] = noise.matrix(hidden)
    for number in range(config["num_hidden_layers"]):
        norm = {"input_layernorm.weight": noise.gains(hidden)} if number else {}
        tensors |= _within(f"layers.{number}.", _random_layer(config, hidden, noise) | norm)
    return _save(folder, config, tensors, file)


def build_eagle3(target, folder, *, seed=0, file="model.safetensors", embedding=None, speculators=False, **keys):
    """As yuhuili/EAGLE3-*, SpecForge or speculators save it. It stores no `embedding`, a "copy", or its "own"."""
    sizes, noise = saved_config(target), _Noise(seed)
    config = _head_config(target, **{"draft_vocab_size": 200} | keys)
    if sizes["num_hidden_layers"] < 6:  # too few for the default auxiliary layers
        config.setdefault("eagle_aux_hidden_state_layer_ids", [0, 1, sizes["num_hidden_layers"]])
    hidden, vocab_size, count = config["hidden_size"], config["vocab_size"], config["draft_vocab_size"]
    layer = _random_layer(config, 2 * hidden, noise)
    layer |= {"input_layernorm.weight": noise.gains(hidden), "hidden_norm.weight": noise.gains(hidden)}
    tensors = _within("layers.0." if speculators else "midlayer.", layer)
    tensors |= {"fc.weight": noise.matrix(hidden, 3 * sizes["hidden_size"]) / 2, "norm.weight": noise.gains(hidden)}
    tensors |= _vocabulary(noise.matrix(vocab_size, hidden), noise.order(vocab_size)[:count])
    if embedding:
        copy = _text_tensors(target)["embed_tokens.weight"]
        tensors["embed_tokens.weight"] = copy if embedding == "copy" else noise.matrix(vocab_size, hidden)
    if speculators:
        outer = {key: config.pop(key) for key in ("draft_vocab_size", "eagle_aux_hidden_state_layer_ids")}
        outer |= {"architectures": ["Eagle3Speculator"], "speculators_model_type": "eagle3"}
        config = outer | {"norm_before_residual": True, "target_hidden_size": None, "transformer_layer_config": config}
    return _save(folder, config, tensors, file)


def _vocabulary(head, tokens):
    tokens = tokens.sort().values
    is_drafted = torch.isin(torch.arange(len(head)), tokens)
    return {"lm_head.weight": head[tokens], "d2t": tokens - torch.arange(len(tokens)), "t2d": is_drafted}


def good_pair(algorithm, source, folder):
    """A target in which the last layer does most of the work, and a head that is made of that layer.

    The head sees one token further, and so predicts the target, but only through its own attention over earlier
    tokens. `source` is a Llama for "eagle" and "eagle3", and one of MTP_FAMILIES for "nextn".
    """
    target = _led_by_last_layer(source, folder / "target")
    if algorithm == "nextn":
        return Pair(algorithm, _good_mtp(target, folder / "with_mtp"))
    return Pair(algorithm, target, {"eagle": _good_eagle, "eagle3": _good_eagle3}[algorithm](target, folder / "draft"))


def _unit_gains(config):
    return torch.full([config["hidden_size"]], 0.0 if config["model_type"].startswith("qwen3_") else 1.0)


def _led_by_last_layer(source, folder):
    config, tensors = saved_config(source), read_tensors(source)
    last = f".layers.{config['num_hidden_layers'] - 1}."
    for name, tensor in tensors.items():
        if re.search(r"\.((o|out|down)_proj|wo_b|w2)", name) and last not in name:
            tensors[name] = tensor * _DAMPING
        elif name.endswith("embed_tokens.weight"):  # rows of one length, so that normalising them is linear
            tensors[name] = torch.nn.functional.rms_norm(tensor, tensor.shape[1:]) * _SPREAD
        elif name.endswith(("model.norm.weight", f"{last}input_layernorm.weight", f"{last}attn_norm.weight")):
            tensors[name] = _unit_gains(config)
    return rewrite(source, folder, tensors)


def _token_only(matrix):
    return torch.cat((matrix, torch.zeros_like(matrix)), dim=1)


def _good_mtp(target, folder):
    gains = _unit_gains(saved_config(target))
    joint = _token_only(torch.eye(len(gains)) * _SPREAD)
    return _add_predictor(target, folder, _last_layer(target), joint, gains, gains, gains)


def _good_eagle(target, folder):
    config, layer = saved_config(target) | {"num_hidden_layers": 1}, _last_layer(target)
    del layer["input_layernorm.weight"]
    layer |= {f"self_attn.{part}_proj.weight": layer[f"self_attn.{part}_proj.weight"] / _SPREAD for part in "qkv"}
    joint = _token_only(torch.eye(config["hidden_size"]))
    return _save(folder, config, _within("layers.0.", layer) | {"fc.weight": joint})


def _good_eagle3(target, folder):
    """Its stream starts from the features. More heads, which attend to their own position, put the token in place."""
    config, layer, tensors = saved_config(target), _last_layer(target), _text_tensors(target)
    hidden, heads, dim = config["hidden_size"], config["num_attention_heads"], config["head_dim"]
    eye, repeats = torch.eye(hidden), heads // config["num_key_value_heads"]
    q, k, v, o = (layer[f"self_attn.{part}_proj.weight"] for part in "qkvo")
    k, v = (weight.view(-1, dim, hidden).repeat_interleave(repeats, 0).flatten(0, 1) for weight in (k, v))
    stacks = {
        "q": _token_only(torch.cat((q, 10 * eye))),
        "k": _token_only(torch.cat((k, 10 * eye))),
        "v": torch.cat((_token_only(v), torch.cat((_SPREAD * eye, -eye), dim=1))),
        "o": torch.cat((o, eye), dim=1),
    }
    layer |= {f"self_attn.{part}_proj.weight": stack for part, stack in stacks.items()}
    head = _within("midlayer.", layer | {"hidden_norm.weight": torch.ones(hidden)})
    head |= {"fc.weight": _Noise(0).matrix(hidden, 3 * hidden), "norm.weight": tensors["norm.weight"]}
    head |= _vocabulary(tensors["lm_head.weight"], torch.arange(8, config["vocab_size"]))
    config |= {"num_attention_heads": heads + hidden // dim, "num_key_value_heads": heads + hidden // dim}
    config |= {"eagle_aux_hidden_state_layer_ids": [0, 1, 2], "draft_vocab_size": len(head["d2t"])}
    return _save(folder, config | {"num_hidden_layers": 1, "norm_before_residual": True}, head)

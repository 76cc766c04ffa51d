"""What each kind of head should predict, on transformers' layers: whole sequences, no cache, and nothing of Baton's."""

import copy
import functools
import math
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from torch.nn.functional import linear, rms_norm
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRotaryEmbedding

from support.drafts import saved_config, under
from support.oracle import Oracle, oracle_for
from support.variants import read_tensors, rewrite


@functools.cache
def plain_head(pair):
    nextn = PlainHyperNextN if "hc_mult" in saved_config(pair.target) else PlainNextN
    return {"eagle": PlainEagle, "eagle3": PlainEagle3, "nextn": nextn}[pair.algorithm](pair)


class _PlainHead:
    def __init__(self, pair):
        self.target = oracle_for(pair.target).model
        self.embedding = self.target.get_input_embeddings().weight

    def features(self, tokens):
        return self.target.model(torch.tensor([tokens])).last_hidden_state[0]

    def logits(self, features):
        return self.target.lm_head(features)

    def context(self, count, first):
        """The arguments of a layer besides its input."""
        angles = self.rotary(self.embedding, torch.arange(first, first + count)[None])
        return {"attention_mask": torch.full((1, 1, count, count), -math.inf).triu(1), "position_embeddings": angles}

    @torch.inference_mode()
    def chain(self, tokens, steps, first=0):
        """Logits for each of the next `steps` tokens, each after the likeliest before it.

        The last of `tokens` has been sampled, and not yet run. The head has no entries before the position `first`.
        """
        features, following, rows = self.features(tokens[:-1])[first:], list(tokens[first + 1 :]), []
        for _ in range(steps):
            context = self.context(len(following), first)
            output = self.step(self.embedding[following][None], features[None], context)[0, -1:]
            rows.append(self.logits(output)[0])
            features, following = torch.cat((features, output)), [*following, int(rows[-1].argmax())]
        return torch.stack(rows)

    def drafts(self, tokens, steps, first=0):
        return self.chain(tokens, steps, first).argmax(-1).tolist()


class _LlamaHead(_PlainHead):
    def __init__(self, pair):
        super().__init__(pair)
        pickled, self.keys = pair.draft / "pytorch_model.bin", saved_config(pair.draft)
        self.tensors = torch.load(pickled) if pickled.exists() else read_tensors(pair.draft)
        layer_keys = self.keys.get("transformer_layer_config", self.keys) | {"model_type": "llama"}
        self.config = transformers.LlamaConfig.from_dict(layer_keys, attn_implementation="eager")
        self.rotary = LlamaRotaryEmbedding(self.config)

    def layer(self, tensors):
        """Each projection takes the shape, and any bias, of what is stored."""
        layer = LlamaDecoderLayer(self.config, 0)
        for name, tensor in tensors.items():
            module, _, parameter = name.rpartition(".")
            setattr(layer.get_submodule(module), parameter, torch.nn.Parameter(tensor))
        return layer


class PlainEagle(_LlamaHead):
    def __init__(self, pair):
        super().__init__(pair)
        self.layers = [self.layer(under(rf"layers\.{n}\.", self.tensors)) for n in range(self.config.num_hidden_layers)]
        self.layers[0].input_layernorm = torch.nn.Identity()

    def step(self, embedded, features, context):
        x = linear(torch.cat((embedded, features), -1), self.tensors["fc.weight"], self.tensors.get("fc.bias"))
        for layer in self.layers:
            x = layer(x, **context)
        return x


class PlainEagle3(_LlamaHead):
    def __init__(self, pair):
        super().__init__(pair)
        tensors = under(r"(midlayer|layers\.0)\.", self.tensors)
        self.hidden_gains = tensors.pop("hidden_norm.weight")
        self.midlayer = self.layer(tensors)
        self.embedding = self.tensors.get("embed_tokens.weight", self.embedding)

    def features(self, tokens):
        layers, streams = self.target.model.layers, []
        hooks = [
            module.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0][0]))
            for module in (*layers, self.target.model.norm)
        ]
        super().features(tokens)
        for hook in hooks:
            hook.remove()
        if "eagle_config" in self.keys:
            tapped = [streams[1:][layer] for layer in self.keys["eagle_config"]["eagle_aux_hidden_state_layer_ids"]]
        else:
            numbers = self.keys.get("eagle_aux_hidden_state_layer_ids", (2, len(layers) // 2, len(layers) - 3))
            tapped = [streams[number] for number in numbers]
        return linear(torch.cat(tapped, -1), self.tensors["fc.weight"])

    def step(self, embedded, features, context):
        layer, normed = self.midlayer, self._norm(features, self.hidden_gains)
        attended, _ = layer.self_attn(torch.cat((layer.input_layernorm(embedded), normed), -1), **context)
        x = attended + (normed if self.keys.get("norm_before_residual") else features)
        return x + layer.mlp(layer.post_attention_layernorm(x))

    def logits(self, features):
        own = linear(self._norm(features, self.tensors["norm.weight"]), self.tensors["lm_head.weight"])
        logits = torch.full((len(own), len(self.tensors["t2d"])), -math.inf)
        logits[:, self.tensors["t2d"]] = own
        return logits

    def _norm(self, x, gains):
        return rms_norm(x, gains.shape, gains, self.config.rms_norm_eps)


class PlainNextN(_PlainHead):
    def __init__(self, pair):
        super().__init__(pair)
        model, stored = self.target.model, load_file(pair.target / "model.safetensors")
        if tensors := under(r"mtp\.", stored):
            own, layer = ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"), under(r"layers\.0\.", tensors)
        else:
            own = "eh_proj", "enorm", "hnorm", "shared_head.norm"
            tensors = layer = under(rf"model\.layers\.{len(model.layers)}\.", stored)
        self.joint, *gains = (tensors[f"{name}.weight"] for name in own)
        self.token_norm, self.hidden_norm, self.last_norm = (_refilled(model.norm, {"weight": g}) for g in gains)
        self.layer = _refilled(model.layers[-1], layer | _stacked_experts(layer))

    def context(self, count, first):
        """What the model gives its own last layer."""
        given, model = {}, self.target.model
        with model.layers[-1].register_forward_pre_hook(lambda _, __, named: given.update(named), with_kwargs=True):
            positions = torch.arange(first, first + count)[None]
            model(torch.zeros_like(positions), position_ids=positions, use_cache=False)
        return given

    def step(self, embedded, features, context):
        x = linear(torch.cat((self.token_norm(embedded), self.hidden_norm(features)), -1), self.joint)
        output = self.layer(x, **context)
        return self.last_norm(output[0] if isinstance(output, tuple) else output)


class PlainHyperNextN(PlainNextN):
    """DeepSeek-V4's. Its layer is loaded by transformers, as the last of a model."""

    def __init__(self, pair):
        _PlainHead.__init__(self, pair)
        stored, last = read_tensors(pair.target), len(self.target.model.layers) - 1
        self.tensors = under(r"mtp\.0\.", stored)
        moved = {f"model.layers.{last}.{name}": tensor for name, tensor in self.tensors.items()}
        with tempfile.TemporaryDirectory() as folder:
            tensors = {name: moved.get(name, tensor) for name, tensor in stored.items() if "mtp." not in name}
            self.model = Oracle(rewrite(pair.target, Path(folder), tensors)).model.model

    def features(self, tokens):
        streams = []
        with self.target.model.hc_head.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0][0])):
            super().features(tokens)
        return streams[0]

    def step(self, embedded, features, context):
        token, streams = (self._norm(x, name) for x, name in ((embedded, "enorm"), (features, "hnorm")))
        x = linear(token, self.tensors["e_proj.weight"])[:, :, None] + linear(streams, self.tensors["h_proj.weight"])
        return self.model.layers[-1](x, **context)

    def logits(self, features):
        return super().logits(self._norm(self.model.hc_head(features[None])[0], "norm"))

    def _norm(self, x, name):
        return rms_norm(x, x.shape[-1:], self.tensors[f"{name}.weight"], self.target.config.rms_norm_eps)


def _refilled(module, tensors):
    module = copy.deepcopy(module)
    module.load_state_dict({name: tensors[name] for name in module.state_dict()})
    return module


def _stacked_experts(layer):
    """As transformers holds them."""
    if not (count := len(under(r"mlp\.experts\.(?=\d)", layer)) // 3):
        return {}
    gate, up, down = (
        torch.stack([layer[f"mlp.experts.{expert}.{part}_proj.weight"] for expert in range(count)])
        for part in ("gate", "up", "down")
    )
    return {"mlp.experts.gate_up_proj": torch.cat((gate, up), dim=1), "mlp.experts.down_proj": down}

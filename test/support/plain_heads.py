"""What each kind of head should predict, on transformers' layers: whole sequences, no cache, and nothing of Baton's."""

import copy
import functools
import math

import torch
import transformers
from safetensors.torch import load_file
from torch.nn.functional import linear, rms_norm
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRotaryEmbedding

from support.drafts import saved_config, under
from support.oracle import oracle_for
from support.variants import read_tensors


@functools.cache
def plain_head(pair):
    return {"eagle": PlainEagle, "eagle3": PlainEagle3, "nextn": PlainNextN}[pair.algorithm](pair)


class _PlainHead:
    def __init__(self, pair):
        self.target = oracle_for(pair.target).model
        self.embedding = self.target.get_input_embeddings().weight

    def features(self, tokens):
        return self.target.model(torch.tensor([tokens])).last_hidden_state[0]

    def logits(self, features):
        return self.target.lm_head(features)

    @torch.inference_mode()
    def chain(self, tokens, steps, first=0):
        """Logits for each of the next `steps` tokens, each after the likeliest before it.

        The last of `tokens` has been sampled, and not yet run. The head has no entries before the position `first`.
        """
        features, following, rows = self.features(tokens[:-1])[first:], list(tokens[first + 1 :]), []
        for _ in range(steps):
            count = len(following)
            mask = torch.full((1, 1, count, count), -math.inf).triu(1)
            angles = self.rotary(features[None], torch.arange(first, first + count)[None])
            context = {"attention_mask": mask, "position_embeddings": angles}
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
        self.layer, self.rotary = _refilled(model.layers[-1], layer | _stacked_experts(layer)), model.rotary_emb

    def step(self, embedded, features, context):
        x = linear(torch.cat((self.token_norm(embedded), self.hidden_norm(features)), -1), self.joint)
        return self.last_norm(self.layer(x, **context))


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

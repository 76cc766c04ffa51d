"""The dense decoder, and the families that differ in no more than its options: Llama, Qwen2 and Qwen3."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import embedding

from baton.core.layout import CacheGroup, Field
from baton.errors import StartupError
from baton.layers.attention.base import AttentionShape
from baton.layers.batch import Batch
from baton.layers.rope import rope_table
from baton.models.base import Blueprint


@dataclass(frozen=True)
class DenseOptions:
    qkv_bias: bool = False
    qk_norm: bool = False


def llama(blueprint: Blueprint) -> "DenseDecoder":
    return DenseDecoder(blueprint, DenseOptions())


def qwen2(blueprint: Blueprint) -> "DenseDecoder":
    return DenseDecoder(blueprint, DenseOptions(qkv_bias=True))


def qwen3(blueprint: Blueprint) -> "DenseDecoder":
    return DenseDecoder(blueprint, DenseOptions(qk_norm=True))


class SelfAttention:
    def __init__(self, blueprint: Blueprint, options: DenseOptions, name: str, layer: int, rope: Tensor) -> None:
        config, parameters = blueprint.config, blueprint.parameters
        queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        widths = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        self._qkv = parameters.linear(config.hidden_size, widths, bias=options.qkv_bias or config.attention_bias)
        self._output = parameters.linear(queries, {f"{name}.o_proj": config.hidden_size}, bias=config.attention_bias)
        self._q_norm = parameters.tensor(f"{name}.q_norm.weight", config.head_dim) if options.qk_norm else None
        self._k_norm = parameters.tensor(f"{name}.k_norm.weight", config.head_dim) if options.qk_norm else None
        self._rope_and_cache = blueprint.kernels.rope_and_cache
        self._eps = config.rms_norm_eps
        self._rope = rope
        self._layer = layer

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        group = batch.groups[0]
        keys, values = group.fields["kv"][self._layer]
        queries = self._rope_and_cache(
            self._qkv(x), batch.positions, self._rope, self._q_norm, self._k_norm, self._eps, keys, values, group.slots
        )
        return self._output(group.attend(queries, keys, values).flatten(1))


class GatedMlp:
    def __init__(self, blueprint: Blueprint, name: str) -> None:
        config, parameters = blueprint.config, blueprint.parameters
        hidden, inner, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        self._gate_up = parameters.linear(hidden, {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, bias=bias)
        self._down = parameters.linear(inner, {f"{name}.down_proj": hidden}, bias=bias)
        self._silu_and_mul = blueprint.kernels.silu_and_mul

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._silu_and_mul(self._gate_up(x)))


class AddNorm:
    """Adds a sublayer's output to the residual stream, and normalises the sum for the next sublayer."""

    def __init__(self, blueprint: Blueprint, name: str) -> None:
        self._weight = blueprint.parameters.tensor(f"{name}.weight", blueprint.config.hidden_size)
        self._eps = blueprint.config.rms_norm_eps
        self._add_rms_norm = blueprint.kernels.add_rms_norm

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        return self._add_rms_norm(x, residual, self._weight, self._eps)


class DecoderLayer:
    def __init__(self, blueprint: Blueprint, options: DenseOptions, layer: int, rope: Tensor) -> None:
        name = f"model.layers.{layer}"
        self._attention_norm = AddNorm(blueprint, f"{name}.input_layernorm")
        self._attention = SelfAttention(blueprint, options, f"{name}.self_attn", layer, rope)
        self._mlp_norm = AddNorm(blueprint, f"{name}.post_attention_layernorm")
        self._mlp = GatedMlp(blueprint, f"{name}.mlp")

    def __call__(self, x: Tensor, residual: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        x, residual = self._attention_norm(x, residual)
        x, residual = self._mlp_norm(self._attention(x, batch), residual)
        return self._mlp(x), residual


class DenseDecoder:
    def __init__(self, blueprint: Blueprint, options: DenseOptions) -> None:
        config, parameters = blueprint.config, blueprint.parameters
        if config.hidden_act not in ("silu", "swish"):
            raise StartupError(f"config.json sets hidden_act to {config.hidden_act!r}; Baton supports only silu.")
        if config.sliding_window is not None and config.sliding_window < blueprint.context_length:
            raise StartupError(
                f"config.json turns on a sliding window, which Baton lacks; "
                f"pass --context-length {config.sliding_window} to stay within it."
            )
        rope = rope_table(config.rope, config.head_dim, blueprint.context_length).to(parameters.device)
        self._embedding = parameters.tensor("model.embed_tokens.weight", config.vocab_size, config.hidden_size)
        self._layers = [DecoderLayer(blueprint, options, layer, rope) for layer in range(config.num_layers)]
        self._norm = AddNorm(blueprint, "model.norm")
        if config.tie_word_embeddings:
            self._head = parameters.linear_over(self._embedding)
        else:
            self._head = parameters.linear(config.hidden_size, {"lm_head": config.vocab_size})

        layers, heads = tuple(range(config.num_layers)), tuple(range(config.num_kv_heads))
        kv = Field("kv", layers, heads, parts=2, token_bytes=config.head_dim * parameters.dtype.itemsize)
        self.cache_groups = (CacheGroup("full", (kv,)),)
        self.attention_shape = AttentionShape(config.num_heads, config.num_kv_heads, config.head_dim, parameters.dtype)

    def forward(self, batch: Batch) -> Tensor:
        x, residual = embedding(batch.tokens, self._embedding), None
        for layer in self._layers:
            x, residual = layer(x, residual, batch)
        return self._norm(x, residual)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)

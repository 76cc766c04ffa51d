"""MLA (multi-head latent attention), as in DeepSeek's models."""

from dataclasses import replace

from torch import Tensor

from baton.layers.attention.base import AttentionShape, MlaShape
from baton.layers.forward_batch import ForwardBatch
from baton.layers.fused_linear import FusedLinear
from baton.models.architecture import MlaConfig, ModelConfig
from baton.models.context import BuildContext
from baton.models.decoder.attention import GqaAttention
from baton.models.decoder.common import Norm, fused_linear, kv_scales, norm_weight, output_projection
from baton.models.mixers import AttentionMixer, CacheTypes, FieldSpec
from baton.models.parameters import scaled, shard_of
from baton.parallel.topology import Shard


def mla_of(config: ModelConfig) -> MlaConfig:
    assert config.mla is not None
    return config.mla


class MlaWeights:
    """MLA's weights on the side of the latent: its norm, its expansion to this rank's heads, and the output."""

    def __init__(self, context: BuildContext, module: str) -> None:
        config, mla, heads = context.config, mla_of(context.config), context.shard.of(context.config.num_heads)
        self.latent_norm = norm = norm_weight(context, f"{module}.kv_a_layernorm", mla.rank)
        # Never quantized: decoding multiplies by it from either side, head by head.
        up_rows = mla.nope_dim + mla.value_dim
        self.up = context.parameters.tensor(
            f"{module}.kv_b_proj.weight", config.num_heads * up_rows, mla.rank, taken=[scaled(heads, up_rows)]
        ).view(len(heads), up_rows, mla.rank)
        width, taken = config.num_heads * mla.value_dim, scaled(heads, mla.value_dim)
        self._output = output_projection(context, f"{module}.o_proj", width, taken, config.output_bias)
        self._cache_scale = None
        if scales := kv_scales(context, module):  # the keys' serves the whole latent
            self._cache_scale, self.latent_norm = scales[0], context.parameters.derived(lambda: norm / scales[0])

    def scale_for_cache(self, queries: Tensor, kv: Tensor) -> None:
        """Folds an FP8 cache's scale into the queries and rotary keys, so that no kernel needs to know of it."""
        if self._cache_scale is not None:
            queries.mul_(self._cache_scale)
            kv[:, len(self.latent_norm) :].div_(self._cache_scale)

    def project(self, attended: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor | None]:
        return self._output(attended if self._cache_scale is None else attended.mul_(self._cache_scale), residual)


class MlaAttention(AttentionMixer):
    """An MLA layer. Every rank caches the same latent, and attends to it with its own heads."""

    def __init__(
        self, context: BuildContext, module: str, layer: int, rope: Tensor, inputs: int, norm: Norm | None
    ) -> None:
        mla = mla_of(context.config)
        config, parameters = context.config, context.parameters
        heads = context.shard.of(config.num_heads)
        self._kv_width = mla.rank + config.rotary_dim
        kv = shard_of(f"{module}.kv_a_proj_with_mqa", self._kv_width)
        self._expand_queries: FusedLinear | None = None
        if mla.query_rank is None:
            queries = shard_of(f"{module}.q_proj", config.num_heads, config.head_dim, heads)
        else:
            queries = shard_of(f"{module}.q_a_proj", mla.query_rank)
            expanded = shard_of(f"{module}.q_b_proj", config.num_heads, config.head_dim, heads)
            query_norm = Norm(context, f"{module}.q_a_layernorm", mla.query_rank, mla.norm_eps)
            self._expand_queries = fused_linear(context, parameters.linear(mla.query_rank, [expanded]), query_norm)
        self._project = fused_linear(context, parameters.linear(inputs, [queries, kv], bias=config.qkv_bias), norm)
        self._weights = MlaWeights(context, module)
        self._kernels = context.kernels
        self._value_dim = mla.value_dim
        self._settings = mla.norm_eps, mla.interleaved
        self._rope = rope
        self._layer = layer

    @staticmethod
    def cache_fields(config: ModelConfig, shard: Shard, types: CacheTypes) -> tuple[FieldSpec, ...]:
        width = mla_of(config).rank + config.rotary_dim
        return (FieldSpec("latent", types.pages, range(1), (width,), row_elements=width),)

    @staticmethod
    def attention_shape(config: ModelConfig, shard: Shard, types: CacheTypes, window: int | None) -> AttentionShape:
        mla = mla_of(config)
        shape = MlaShape(mla.rank, mla.nope_dim, config.rotary_dim, mla.value_dim)
        return replace(GqaAttention.attention_shape(config, shard, types, window), mla=shape)

    @staticmethod
    def multiplications(config: ModelConfig) -> tuple[int, int]:
        mla, hidden, heads = mla_of(config), config.hidden_size, config.num_heads
        width = heads * config.head_dim
        queries = hidden * width if mla.query_rank is None else mla.query_rank * (hidden + width)
        down, up = hidden * (mla.rank + config.rotary_dim), mla.rank * heads * (mla.nope_dim + mla.value_dim)
        return queries + down + up + heads * mla.value_dim * hidden, width + heads * mla.value_dim

    def __call__(self, x: Tensor, residual: Tensor | None, batch: ForwardBatch) -> tuple[Tensor, Tensor | None]:
        pages = batch.pages[self._layer]
        (cache,), slots = pages.fields["latent"], batch.slots[pages.table]
        projected, residual = self._project(x, residual)
        queries, kv = projected[:, : -self._kv_width], projected[:, -self._kv_width :]
        if self._expand_queries is not None:
            queries, _ = self._expand_queries(queries)
        weights = self._weights
        weights.scale_for_cache(queries := queries.view(len(x), len(weights.up), -1), kv)
        queries = self._kernels.latent_rope_and_cache(
            queries, kv, batch.positions, self._rope, weights.latent_norm, *self._settings, cache, slots
        )
        return weights.project(batch.attend(pages.table, queries, cache, weights.up, self._value_dim), residual)

"""DeepSeek sparse attention (DSA): MLA over the few tokens that a light indexer has chosen for each query."""

from dataclasses import replace

import torch
from torch import Tensor

from baton.layers.attention.mla import absorb_queries, expand_values
from baton.layers.attention.sparse import choose_keys, swapped_in
from baton.layers.forward_batch import ForwardBatch, StepMetadata
from baton.models.architecture import IndexerConfig, ModelConfig
from baton.models.context import BuildContext
from baton.models.decoder.common import Norm, fused_linear
from baton.models.decoder.mla import MlaAttention, MlaWeights, mla_of
from baton.models.mixers import AttentionMixer, CacheTypes, FieldSpec
from baton.models.parameters import shard_of
from baton.parallel.topology import Shard
from baton_kernel.paged_field import PagedField, Places
from baton_kernel.rotate_heads.reference import HeadNorm, Rope
from baton_kernel.sparse_attention.reference import KeySet

_CHOSEN = "chosen keys"
_KEY_NORM_EPS = 1e-6


def indexer_of(config: ModelConfig) -> IndexerConfig:
    assert config.indexer is not None
    return config.indexer


class SparseMlaAttention(AttentionMixer):
    """A DSA layer. Every rank runs the whole indexer. A layer without one takes the last choice of those before it."""

    def __init__(
        self, context: BuildContext, module: str, layer: int, rope: Tensor, inputs: int, norm: Norm | None
    ) -> None:
        config, parameters = context.config, context.parameters
        mla, indexer, heads = mla_of(config), indexer_of(config), context.shard.of(config.num_heads)
        assert mla.query_rank is not None
        down = [shard_of(f"{module}.q_a_proj", mla.query_rank)]
        down.append(shard_of(f"{module}.kv_a_proj_with_mqa", mla.rank + config.rotary_dim))
        up = [shard_of(f"{module}.q_b_proj", config.num_heads, config.head_dim, heads)]
        self._head_weights = None
        if layer in indexer.layers:
            down.append(shard_of(f"{module}.indexer.wk", indexer.dim))
            up.append(shard_of(f"{module}.indexer.wq_b", indexer.heads, indexer.dim))
            weights = [shard_of(f"{module}.indexer.weights_proj", indexer.heads)]
            self._head_weights = fused_linear(context, parameters.linear(inputs, weights, quantizable=False))
            gains = (parameters.tensor(f"{module}.indexer.k_norm.{name}", indexer.dim) for name in ("weight", "bias"))
            self._key_norm = HeadNorm(_KEY_NORM_EPS, *gains)
        self._down_sizes, self._up_sizes = ([len(rows.taken) for rows in outputs] for outputs in (down, up))
        self._input_norm = norm  # apart, since two GEMMs take its result
        self._down = fused_linear(context, parameters.linear(inputs, down))
        query_norm = Norm(context, f"{module}.q_a_layernorm", mla.query_rank, mla.norm_eps)
        self._up = fused_linear(context, parameters.linear(mla.query_rank, up), query_norm)
        self._weights = MlaWeights(context, module)
        self._ropes = Rope(rope, 0, mla.interleaved), Rope(rope, mla.rank, mla.interleaved)
        self._index_rope = Rope(rope, 0, indexer.interleaved)
        self._mla, self._indexer, self._scale = mla, indexer, config.attention_scale
        self._kernels = context.kernels
        self._layer = layer

    @staticmethod
    def cache_fields(config: ModelConfig, shard: Shard, types: CacheTypes) -> tuple[FieldSpec, ...]:
        dim, layers = indexer_of(config).dim, indexer_of(config).layers
        index_keys = FieldSpec("index_keys", types.pages, range(1), (dim,), row_elements=dim, layers=layers)
        (latent,) = MlaAttention.cache_fields(config, shard, types)
        return replace(latent, is_sparse=True), index_keys

    @staticmethod
    def attention_shape(config: ModelConfig, shard: Shard, types: CacheTypes, window: int | None) -> None:
        return None

    @staticmethod
    def multiplications(config: ModelConfig) -> tuple[int, int]:
        """Attention's own cost stops growing at the top-k, and so counts among the projections."""
        mla, indexer = mla_of(config), indexer_of(config)
        attention = indexer.top_k * config.num_heads * (2 * mla.rank + config.rotary_dim)
        scoring = indexer.heads * indexer.dim * len(indexer.layers) // config.num_layers
        return MlaAttention.multiplications(config)[0] + attention, scoring

    @staticmethod
    def activations_per_token(config: ModelConfig) -> int:
        mla, indexer = mla_of(config), indexer_of(config)
        for_heads = config.num_heads * (2 * (config.head_dim + mla.value_dim + mla.rank))
        return for_heads + 2 * indexer.heads * indexer.dim + 10 * indexer.top_k  # three choices, slots and misses

    def __call__(self, x: Tensor, residual: Tensor | None, batch: ForwardBatch) -> tuple[Tensor, Tensor | None]:
        if self._input_norm is not None:
            x, residual = self._input_norm(x, residual)
        query_latents, kv, *index_keys = self._down(x)[0].split_with_sizes(self._down_sizes, dim=1)
        queries, *index_queries = self._up(query_latents)[0].split_with_sizes(self._up_sizes, dim=1)
        indexing = () if self._head_weights is None else (*index_queries, *index_keys, self._head_weights(x)[0])
        pages, weights = batch.pages[self._layer], self._weights
        weights.scale_for_cache(queries, kv)
        norm = HeadNorm(self._mla.norm_eps, weights.latent_norm)

        def attend(step: StepMetadata, out: Tensor | None, queries: Tensor, kv: Tensor, *indexing: Tensor) -> Tensor:
            assert step.places is not None
            if indexing:
                step.shared[_CHOSEN] = self._choose(step.places, step.reached(pages.paged)["index_keys"], *indexing)
            keys = KeySet(pages.paged["latent"], step.shared[_CHOSEN])
            self._kernels.rotate_heads(kv[:, None], step.places, self._ropes[1], norm, keys.field)
            keys = swapped_in(self._kernels, keys, step.places, pages.hot.get("latent"))
            return self._attend(step.places, keys, torch.unflatten(queries, 1, (len(weights.up), -1)), out)

        attended = batch.eagerly(attend, (len(weights.up), self._mla.value_dim), queries, kv, *indexing)
        return weights.project(attended.flatten(1), residual)

    def _choose(self, places: Places, field: PagedField, queries: Tensor, keys: Tensor, head_weights: Tensor) -> Tensor:
        rotate = self._kernels.rotate_heads
        rotate(keys[:, None], places, self._index_rope, self._key_norm, field)
        queries = rotate(torch.unflatten(queries, 1, (self._indexer.heads, -1)), places, self._index_rope, None, None)
        return choose_keys(self._kernels, queries, head_weights, places, field, self._indexer.top_k)

    def _attend(self, places: Places, keys: KeySet, queries: Tensor, out: Tensor | None) -> Tensor:
        """MLA's absorbed path. The other would expand every cached token, chosen or not."""
        kernels, nope_dim, up = self._kernels, self._mla.nope_dim, self._weights.up
        q_rope = kernels.rotate_heads(queries[..., nope_dim:], places, self._ropes[0], None, None)
        q_latent = absorb_queries(queries[..., :nope_dim], up)
        latents = kernels.sparse_attention(q_latent, q_rope, places, self._scale, None, keys, None)
        out = queries.new_empty((*queries.shape[:2], self._mla.value_dim)) if out is None else out
        return expand_values(latents, up, out)

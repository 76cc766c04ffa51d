"""DeepSeek-V4's attention: a sliding window, together with compressed keys that each stand for a group of tokens.

One vector is both key and value for every head. Where groups are short they overlap, and an indexer chooses among them
(CSA); where they are long, all are seen (HCA).

An unfinished group needs no state of its own. The compressor's inputs are cached for each token, in fields whose window
is as long as a group reaches, and a key is computed from those when its last token runs. Hand-offs, prefix hits,
preemption and rejected drafts thus treat them as they treat any sliding window.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from baton.layers.attention.sparse import choose_keys, swapped_in
from baton.layers.forward_batch import ForwardBatch, StepMetadata
from baton.layers.fused_linear import FusedLinear
from baton.models.architecture import CompressionConfig, ModelConfig
from baton.models.context import BuildContext
from baton.models.decoder.common import Norm, fused_linear, norm_weight, output_projection
from baton.models.decoder.sparse_mla import indexer_of
from baton.models.mixers import AttentionMixer, CacheTypes, FieldSpec
from baton.models.parameters import scaled, shard_of
from baton.parallel.topology import Shard
from baton_kernel.paged_field import PagedField, Places
from baton_kernel.rotate_heads.reference import HeadNorm, Rope
from baton_kernel.sparse_attention.reference import KeySet
from baton_kernel.swap_in.reference import HotBuffer

_Fields = Mapping[str, PagedField]
_HotBuffers = Mapping[str, HotBuffer | None]


def _compression_of(config: ModelConfig) -> CompressionConfig:
    assert config.compression is not None
    return config.compression


def _visible_span(config: ModelConfig, places: Places) -> tuple[Places, int | None]:
    """The last position that each token sees, and how many up to there.

    A block draft runs whole blocks, end to end. Each token sees all of its own, and a whole window before that.
    """
    if config.blocks is None or config.sliding_window is None:
        return places, config.sliding_window
    count, size = len(places.positions), config.blocks.size
    tokens = torch.arange(count, device=places.positions.device)
    lasts = (tokens + ~tokens % size).clamp(max=count - 1)  # a graph's padding need not be whole blocks
    return places._replace(positions=places.positions.index_select(0, lasts)), config.sliding_window + size


class _Compressor:
    """Pools each group of a layer's tokens into one key of the field `name`."""

    def __init__(
        self, context: BuildContext, module: str, name: str, dim: int, ratio: int, overlaps: bool, cos_sin: Tensor
    ) -> None:
        self._name, self._dim = name, dim
        self.projections = [shard_of(f"{module}.{part}_proj", 1 + overlaps, dim) for part in ("kv", "gate")]
        self._bias = context.parameters.tensor(f"{module}.position_bias", ratio, (1 + overlaps) * dim, wide=True)
        self._norm = HeadNorm(context.config.rms_norm_eps, norm_weight(context, f"{module}.kv_norm", dim))
        self.rope = Rope(cos_sin, dim - context.config.rotary_dim, interleaved=True)
        self._kernels = context.kernels

    @staticmethod
    def cache_fields(
        name: str, dim: int, ratio: int, overlaps: bool, layers: tuple[int, ...], types: CacheTypes
    ) -> list[FieldSpec]:
        keys = FieldSpec(name, types.pages, range(1), (dim,), row_elements=dim, layers=layers, ratio=ratio)
        inputs = replace(keys, dtype=types.activations, window=ratio * (1 + overlaps), ratio=1)
        # Apart, they are small enough to fill the blocks.
        return [
            replace(keys, is_sparse=name == "csa"),
            *(replace(inputs, name=f"{name}_input_{number}") for number in range(2 * (1 + overlaps))),
        ]

    def __call__(self, inputs: Tensor, places: Places, fields: _Fields) -> PagedField:
        inputs, keys = torch.unflatten(inputs, 1, (-1, self._dim)), fields[self._name]
        kept = tuple(fields[f"{self._name}_input_{number}"] for number in range(inputs.shape[1]))
        pooled = self._kernels.compress(inputs, self._bias, places, kept)
        self._kernels.rotate_heads(pooled[:, None], places, self.rope, self._norm, keys)
        return keys


class CompressedAttention(AttentionMixer):
    """A layer of DeepSeek-V4. Every rank caches the same keys and runs the whole indexer, and has its own heads."""

    def __init__(
        self, context: BuildContext, module: str, layer: int, rope: Tensor, inputs: int, norm: Norm | None
    ) -> None:
        config, parameters = context.config, context.parameters
        sizes, indexer, dim = _compression_of(config), indexer_of(config), config.head_dim
        ratio, heads = sizes.ratios[layer], context.shard.of(config.num_heads)
        up, pooled = [shard_of(f"{module}.q_b_proj", config.num_heads, dim, heads)], []
        self._compressor = self._index_compressor = None
        if ratio:
            name, is_indexed = f"{module}.compressor", layer in indexer.layers
            self._compressor = _Compressor(context, name, "csa" if is_indexed else "hca", dim, ratio, is_indexed, rope)
            pooled += self._compressor.projections
            if is_indexed:
                self._index_compressor = _Compressor(
                    context, f"{name}.indexer", "index", indexer.dim, ratio, True, rope
                )
                pooled += self._index_compressor.projections
                pooled.append(shard_of(f"{name}.indexer.scorer.weights_proj", indexer.heads))
                up.append(shard_of(f"{name}.indexer.q_b_proj", indexer.heads, indexer.dim))
        self._input_norm = norm  # apart, since two GEMMs take its result
        down = [shard_of(f"{module}.q_a_proj", sizes.query_rank), shard_of(f"{module}.kv_proj", dim)]
        self._down = fused_linear(context, parameters.linear(inputs, down))
        self._to_pool = fused_linear(context, parameters.linear(inputs, pooled, quantizable=False)) if pooled else None
        query_norm = Norm(context, f"{module}.q_a_norm", sizes.query_rank)
        self._up = fused_linear(context, parameters.linear(sizes.query_rank, up), query_norm)
        self._key_norm = HeadNorm(config.rms_norm_eps, norm_weight(context, f"{module}.kv_norm", dim))
        self._sinks = parameters.tensor(f"{module}.sinks", config.num_heads, taken=[heads], wide=True)
        self._rope = Rope(rope, dim - config.rotary_dim, interleaved=True)
        self._groups, self._output = _output_layers(context, module, heads)
        self._config, self._indexer, self._shape = config, indexer, (len(heads), dim)
        self._kernels = context.kernels
        self._layer = layer
        parameters.skipped.update(f"{module}.{part}_scale" for part in "kv")  # its keys are normalised, and need none

    @staticmethod
    def cache_fields(config: ModelConfig, shard: Shard, types: CacheTypes) -> tuple[FieldSpec, ...]:
        ratios, indexer, dim = _compression_of(config).ratios, indexer_of(config), config.head_dim
        recent = FieldSpec("recent", types.pages, range(1), (dim,), row_elements=dim, window=config.sliding_window)
        # A hot buffer would keep a block's keys after `write_cache` has replaced them.
        fields = [replace(recent, is_sparse=config.blocks is None)]
        unindexed = tuple(layer for layer, ratio in enumerate(ratios) if ratio and layer not in indexer.layers)
        kinds = ("csa", dim, indexer.layers), ("hca", dim, unindexed), ("index", indexer.dim, indexer.layers)
        for name, width, layers in kinds:
            if layers:
                fields += _Compressor.cache_fields(name, width, ratios[layers[0]], name != "hca", layers, types)
        return tuple(fields)

    @staticmethod
    def attention_shape(config: ModelConfig, shard: Shard, types: CacheTypes, window: int | None) -> None:
        return None

    @staticmethod
    def multiplications(config: ModelConfig) -> tuple[int, int]:
        """The window and the chosen keys stop growing, and so count among the projections."""
        sizes, indexer, width = _compression_of(config), indexer_of(config), config.num_heads * config.head_dim
        projections = (config.hidden_size + width) * sizes.query_rank + 4 * config.hidden_size * config.head_dim
        projections += (width + sizes.output_groups * config.hidden_size) * sizes.output_rank
        attended = (config.sliding_window or 0) + indexer.top_k * len(indexer.layers) // config.num_layers
        growing = [
            (indexer.heads * indexer.dim if layer in indexer.layers else 2 * width) // ratio
            for layer, ratio in enumerate(sizes.ratios)
            if ratio
        ]
        return projections + 2 * width * attended, sum(growing) // max(1, len(growing))

    @staticmethod
    def activations_per_token(config: ModelConfig) -> int:
        indexer = indexer_of(config)
        return (5 * config.num_heads + 12) * config.head_dim + 2 * indexer.heads * indexer.dim + 8 * indexer.top_k

    def __call__(self, x: Tensor, residual: Tensor | None, batch: ForwardBatch) -> tuple[Tensor, Tensor | None]:
        if self._input_norm is not None:
            x, residual = self._input_norm(x, residual)
        down, dim, pages = self._down(x)[0], self._shape[1], batch.pages[self._layer]
        inputs = self._up(down[:, :-dim])[0], down[:, -dim:], *(self._to_pool(x)[:1] if self._to_pool else ())

        def attend(step: StepMetadata, out: Tensor | None, *inputs: Tensor) -> Tensor:
            assert step.places is not None
            return self._attend(step.places, step.reached(pages.paged), pages.hot, *inputs)

        by_group = batch.eagerly(attend, self._shape, *inputs).view(len(x), len(self._groups), -1)
        reduced = [layer(by_group[:, number])[0] for number, layer in enumerate(self._groups)]
        return self._output(torch.cat(reduced, dim=1) if len(reduced) > 1 else reduced[0], residual)

    def write_cache(self, normed: Tensor, batch: ForwardBatch) -> None:
        """Writes the window's keys of inputs that need no norm, and attends to nothing."""
        assert batch.step.places is not None and self._compressor is None
        key = self._down(normed)[0][:, -self._shape[1] :]
        self._write_recent(key, batch.step.places, batch.pages[self._layer].paged)

    def _write_recent(self, key: Tensor, places: Places, fields: _Fields) -> None:
        self._kernels.rotate_heads(key[:, None], places, self._rope, self._key_norm, fields["recent"])

    def _attend(
        self, places: Places, fields: _Fields, hot: _HotBuffers, up: Tensor, key: Tensor, to_pool: Tensor | None = None
    ) -> Tensor:
        config, rotate, (heads, dim) = self._config, self._kernels.rotate_heads, self._shape
        self._write_recent(key, places, fields)
        ends, window = _visible_span(config, places)
        recent = swapped_in(self._kernels, KeySet(fields["recent"], window=window), ends, hot.get("recent"))
        compressed = None if to_pool is None else self._compress(places, fields, hot, up[:, heads * dim :], to_pool)
        queries = rotate(
            torch.unflatten(up[:, : heads * dim], 1, self._shape),
            places,
            self._rope,
            HeadNorm(config.rms_norm_eps),
            None,
        )
        attended = self._kernels.sparse_attention(
            queries, None, ends, config.attention_scale, self._sinks, recent, compressed
        )
        # The values are rotated too, being the keys. Turning the result back leaves it relative to the query.
        return rotate(attended, places, self._rope._replace(is_inverse=True), None, None)

    def _compress(
        self, places: Places, fields: _Fields, hot: _HotBuffers, index_queries: Tensor, to_pool: Tensor
    ) -> KeySet:
        assert self._compressor is not None
        if self._index_compressor is None:
            return KeySet(self._compressor(to_pool, places, fields))
        indexer = self._indexer
        own, for_index, weights = to_pool.split_with_sizes([4 * self._shape[1], 4 * indexer.dim, indexer.heads], dim=1)
        index_keys, queries = (
            self._index_compressor(for_index, places, fields),
            torch.unflatten(index_queries, 1, (indexer.heads, -1)),
        )
        queries = self._kernels.rotate_heads(queries, places, self._index_compressor.rope, None, None)
        chosen = choose_keys(self._kernels, queries, weights, places, index_keys, indexer.top_k)
        return swapped_in(self._kernels, KeySet(self._compressor(own, places, fields), chosen), places, hot.get("csa"))


def _output_layers(context: BuildContext, module: str, heads: range) -> tuple[list[FusedLinear], FusedLinear]:
    """The projection of each group of heads to a low rank, and that of all groups on. Ranks may share a group."""
    config, sizes = context.config, _compression_of(context.config)
    count, rank, groups = sizes.output_groups, sizes.output_rank, context.shard.of(sizes.output_groups)
    each = config.num_heads // count
    columns = scaled(range(heads.start % each, heads.start % each + min(each, len(heads))), config.head_dim)
    shards = ([shard_of(f"{module}.o_a_proj", count, rank, range(group, group + 1))] for group in groups)
    reductions = (context.parameters.linear(each * config.head_dim, rows, columns=columns) for rows in shards)
    layers = [fused_linear(context, linear) for linear in reductions]
    return layers, output_projection(context, f"{module}.o_b_proj", count * rank, scaled(groups, rank))

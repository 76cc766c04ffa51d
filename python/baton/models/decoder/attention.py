"""GQA (grouped-query attention), over all tokens or a sliding window."""

from itertools import accumulate

import torch
from torch import Tensor

from baton.layers.attention.base import AttentionShape
from baton.layers.forward_batch import ForwardBatch
from baton.models.architecture import ModelConfig
from baton.models.context import BuildContext
from baton.models.decoder.common import Norm, fused_linear, kv_scales, norm_weight, output_projection
from baton.models.mixers import AttentionMixer, CacheTypes, FieldSpec
from baton.models.parameters import WeightShard, scaled, shard_of
from baton.parallel.topology import Shard
from baton_kernel.add_rms_norm.reference import inverse_root


class GqaAttention(AttentionMixer):
    """A GQA layer, which includes MHA and MQA. Its KV cache is one field of keys and values."""

    def __init__(
        self, context: BuildContext, module: str, layer: int, rope: Tensor, inputs: int, norm: Norm | None
    ) -> None:
        config, parameters, shard = context.config, context.parameters, context.shard
        dim, heads, kv_heads = config.head_dim, shard.of(config.num_heads), shard.of(config.num_kv_heads)
        queries, gates = [shard_of(f"{module}.q_proj", config.num_heads, dim, heads)], []
        if config.output_gate:
            name, total = queries[0].name, 2 * queries[0].total
            queries, gates = (
                [WeightShard(name, total, scaled(range(1), dim, (2 * h + n) * dim)) for h in heads] for n in (0, 1)
            )
        kv = [shard_of(f"{module}.{part}_proj", config.num_kv_heads, dim, kv_heads) for part in "kv"]
        parts = _within(f"{module}.qkv_proj", queries + kv) if config.fused_qkv else queries + kv + gates
        self._qkv = qkv = parameters.linear(inputs, parts, bias=config.qkv_bias)
        self._project, self._gate_width = fused_linear(context, qkv, norm), len(gates) * dim
        width, taken = config.num_heads * dim, scaled(heads, dim)
        self._output = output_projection(context, f"{module}.o_proj", width, taken, config.output_bias)
        self._spanning_norm = _SpanningNorm(context, module) if config.qk_norm_spans_heads else None
        self._q_norm, self._k_norm = (
            norm_weight(context, f"{module}.{part}_norm", dim) if config.qk_norm and not self._spanning_norm else None
            for part in "qk"
        )
        self._sinks: tuple[Tensor, ...] = ()
        if config.has_sinks:
            self._sinks = (parameters.tensor(f"{module}.sinks", config.num_heads, taken=[heads], wide=True),)
        self._gains: tuple[Tensor, Tensor] | None = None  # of the projected row, and of the result
        if scales := kv_scales(context, module):
            self._scale_for_cache(context, *scales, len(heads) * dim, len(kv_heads) * dim)
        self._kernels = context.kernels
        self._eps = config.rms_norm_eps
        self._rope = rope
        self._layer = layer

    def _scale_for_cache(self, context: BuildContext, k: Tensor, v: Tensor, q_width: int, kv_width: int) -> None:
        """Folds an FP8 cache's scales into the projections' outputs, so that no kernel needs to know of them."""
        derived, q_norm, k_norm, outer = context.parameters.derived, self._q_norm, self._k_norm, k
        if q_norm is not None and k_norm is not None:  # they would undo a scale that came before them
            self._q_norm, self._k_norm, outer = (
                derived(lambda: q_norm * k),
                derived(lambda: k_norm / k),
                torch.ones_like(k),
            )
        self._gains = (
            derived(lambda: torch.cat((outer.expand(q_width), 1 / outer.expand(kv_width), 1 / v.expand(kv_width)))),
            v,
        )

    @staticmethod
    def cache_fields(config: ModelConfig, shard: Shard, types: CacheTypes) -> tuple[FieldSpec, ...]:
        dim = config.head_dim
        return (FieldSpec("kv", types.pages, shard.of(config.num_kv_heads), (dim,), parts=2, row_elements=dim),)

    @staticmethod
    def attention_shape(config: ModelConfig, shard: Shard, types: CacheTypes, window: int | None) -> AttentionShape:
        heads, kv_heads = (len(shard.of(count)) for count in (config.num_heads, config.num_kv_heads))
        dtypes = types.activations, types.pages
        return AttentionShape(
            heads, kv_heads, config.head_dim, *dtypes, config.attention_scale, window, None, config.has_sinks
        )

    @staticmethod
    def multiplications(config: ModelConfig) -> tuple[int, int]:
        heads, dim = config.num_heads, config.head_dim
        return 2 * config.hidden_size * (heads + config.num_kv_heads) * dim, 2 * heads * dim

    def __call__(self, x: Tensor, residual: Tensor | None, batch: ForwardBatch) -> tuple[Tensor, Tensor | None]:
        (qkv, residual), gate = self._project(x, residual), None
        if self._gate_width:
            qkv, gate = qkv[:, : -self._gate_width], qkv[:, -self._gate_width :]
        queries, pages = self._rotate_and_cache(qkv, batch), batch.pages[self._layer]
        keys, values = pages.fields["kv"]
        attended = batch.attend(pages.table, queries, keys, values, queries.shape[2], *self._sinks)
        if self._gains is not None:
            attended = attended.mul_(self._gains[1])
        return self._output(attended if gate is None else attended * gate.sigmoid(), residual)

    def write_cache(self, normed: Tensor, batch: ForwardBatch) -> None:
        """Writes the keys and values of inputs that need no norm, and attends to nothing."""
        self._rotate_and_cache(self._qkv(normed), batch)

    def _rotate_and_cache(self, qkv: Tensor, batch: ForwardBatch) -> Tensor:
        """Applies RoPE, writes the keys and values to the KV cache, and returns the queries."""
        pages = batch.pages[self._layer]
        (keys, values), slots = pages.fields["kv"], batch.slots[pages.table]
        if self._spanning_norm is not None:
            self._spanning_norm(qkv)
        if self._gains is not None:
            qkv.mul_(self._gains[0])
        return self._kernels.rope_and_cache(
            qkv, batch.positions, self._rope, self._q_norm, self._k_norm, self._eps, keys, values, slots
        )


def _within(module: str, parts: list[WeightShard]) -> list[WeightShard]:
    """The shards of separate projections, as shards of one fused matrix that has them one after the other."""
    *starts, total = accumulate((part.total for part in parts), initial=0)
    taken = (range(at + part.taken.start, at + part.taken.stop) for at, part in zip(starts, parts, strict=True))
    return [WeightShard(f"{module}.weight", total, rows) for rows in taken]


class _SpanningNorm:
    """RMSNorms over all of a token's query heads together, and over all its key heads, whichever ranks hold them."""

    def __init__(self, context: BuildContext, module: str) -> None:
        config, dim = context.config, context.config.head_dim
        self._weights = [
            context.parameters.tensor(
                f"{module}.{part}_norm.weight", heads * dim, taken=[scaled(context.shard.of(heads), dim)]
            )
            for part, heads in (("q", config.num_heads), ("k", config.num_kv_heads))
        ]
        self._group, self._eps = context.group, config.rms_norm_eps

    def __call__(self, qkv: Tensor) -> None:
        """Normalises in place."""
        sizes = [len(weight) for weight in self._weights]
        parts = qkv[:, : sum(sizes)].split_with_sizes(sizes, dim=1)
        means = self._group.all_reduce(torch.stack([part.float().square().mean(1, keepdim=True) for part in parts]))
        for part, weight, scale in zip(
            parts, self._weights, inverse_root(means / self._group.size + self._eps), strict=True
        ):
            part.mul_(scale).mul_(weight)

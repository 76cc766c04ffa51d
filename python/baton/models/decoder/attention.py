"""GQA (grouped-query attention), over all tokens or a sliding window."""

from torch import Tensor

from baton.layers.attention.base import AttentionShape
from baton.layers.forward_batch import ForwardBatch
from baton.models.architecture import ModelConfig
from baton.models.context import BuildContext
from baton.models.decoder.common import Norm, fused_linear, norm_weight, output_projection
from baton.models.mixers import AttentionMixer, CacheTypes, FieldSpec
from baton.models.parameters import WeightShard, scaled, shard_of
from baton.parallel.topology import Shard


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
        qkv = parameters.linear(inputs, queries + kv + gates, bias=config.qkv_bias)
        self._project, self._gate_width = fused_linear(context, qkv, norm), len(gates) * dim
        width, taken = config.num_heads * dim, scaled(heads, dim)
        self._output = output_projection(context, f"{module}.o_proj", width, taken, config.output_bias)
        self._q_norm, self._k_norm = (
            norm_weight(context, f"{module}.{part}_norm", dim) if config.qk_norm else None for part in "qk"
        )
        self._kernels = context.kernels
        self._eps = config.rms_norm_eps
        self._rope = rope
        self._layer = layer

    @staticmethod
    def cache_fields(config: ModelConfig, shard: Shard, types: CacheTypes) -> tuple[FieldSpec, ...]:
        dim = config.head_dim
        return (FieldSpec("kv", types.pages, shard.of(config.num_kv_heads), (dim,), parts=2, row_elements=dim),)

    @staticmethod
    def attention_shape(config: ModelConfig, shard: Shard, types: CacheTypes, window: int | None) -> AttentionShape:
        heads, kv_heads = (len(shard.of(count)) for count in (config.num_heads, config.num_kv_heads))
        dtypes = types.activations, types.pages
        return AttentionShape(heads, kv_heads, config.head_dim, *dtypes, config.attention_scale, window)

    @staticmethod
    def multiplications(config: ModelConfig) -> tuple[int, int]:
        heads, dim = config.num_heads, config.head_dim
        return 2 * config.hidden_size * (heads + config.num_kv_heads) * dim, 2 * heads * dim

    def __call__(self, x: Tensor, residual: Tensor | None, batch: ForwardBatch) -> tuple[Tensor, Tensor | None]:
        pages = batch.pages[self._layer]
        (keys, values), slots = pages.fields["kv"], batch.slots[pages.table]
        (qkv, residual), gate = self._project(x, residual), None
        if self._gate_width:
            qkv, gate = qkv[:, : -self._gate_width], qkv[:, -self._gate_width :]
        queries = self._kernels.rope_and_cache(
            qkv, batch.positions, self._rope, self._q_norm, self._k_norm, self._eps, keys, values, slots
        )
        attended = batch.attend(pages.table, queries, keys, values, queries.shape[2])
        return self._output(attended if gate is None else attended * gate.sigmoid(), residual)

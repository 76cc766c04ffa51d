"""Multi-head latent attention. Every rank caches the same latent, and attends to it with its own heads."""

from torch import Tensor

from baton.layers.forward_batch import Batch
from baton.layers.fused_linear import Chain
from baton.models.architecture import LatentConfig
from baton.models.context import Blueprint
from baton.models.decoder.common import Norm, chain_of, norm_weight
from baton.models.parameters import rows_of, scaled


class LatentAttention:
    def __init__(
        self, blueprint: Blueprint, latent: LatentConfig, module: str, layer: int, rope: Tensor, norm: Norm | None
    ) -> None:
        config, parameters = blueprint.config, blueprint.parameters
        heads, hidden = blueprint.place.shard.of(config.num_heads), config.hidden_size
        self._kv_width = latent.rank + config.rotary_dim
        kv = rows_of(f"{module}.kv_a_proj_with_mqa", self._kv_width)
        self._expand_queries: Chain | None = None
        if latent.query_rank is None:
            queries = rows_of(f"{module}.q_proj", config.num_heads, config.head_dim, heads)
        else:
            queries = rows_of(f"{module}.q_a_proj", latent.query_rank)
            expanded = rows_of(f"{module}.q_b_proj", config.num_heads, config.head_dim, heads)
            query_norm = Norm(blueprint, f"{module}.q_a_layernorm", latent.query_rank, latent.norm_eps)
            self._expand_queries = chain_of(blueprint, parameters.linear(latent.query_rank, [expanded]), query_norm)
        self._project = chain_of(blueprint, parameters.linear(hidden, [queries, kv], bias=config.qkv_bias), norm)
        self._kv_norm = norm_weight(blueprint, f"{module}.kv_a_layernorm", latent.rank)
        # Never FP8: decoding multiplies by it from either side, head by head.
        up_rows = latent.plain_dim + latent.value_dim
        self._up = parameters.tensor(
            f"{module}.kv_b_proj.weight", config.num_heads * up_rows, latent.rank, taken=[scaled(heads, up_rows)]
        ).view(len(heads), up_rows, latent.rank)
        output = parameters.linear(
            config.num_heads * latent.value_dim,
            [rows_of(f"{module}.o_proj", hidden)],
            columns=scaled(heads, latent.value_dim),
            bias=config.output_bias,
        )
        self._output = chain_of(blueprint, output)
        self._kernels = blueprint.kernels
        self._settings = latent.norm_eps, latent.interleaved
        self._rope = rope
        self._layer = layer

    def __call__(self, x: Tensor, residual: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor | None]:
        pages = batch.pages[self._layer]
        (cache,), slots = pages.parts, batch.slots[pages.table]
        projected, residual = self._project(x, residual)
        queries, kv = projected[:, : -self._kv_width], projected[:, -self._kv_width :]
        if self._expand_queries is not None:
            queries, _ = self._expand_queries(queries)
        queries = queries.view(len(x), len(self._up), -1)
        queries = self._kernels.latent_rope_and_cache(
            queries, kv, batch.positions, self._rope, self._kv_norm, *self._settings, cache, slots
        )
        return self._output(batch.attends[pages.table](queries, cache, self._up).flatten(1), residual)

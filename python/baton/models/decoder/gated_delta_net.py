"""The gated delta net: a short convolution, then a recurrent state for each head."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from baton.layers.forward_batch import ForwardBatch, RecurrentMetadata, StepMetadata
from baton.models.architecture import GatedDeltaConfig, ModelConfig
from baton.models.context import BuildContext
from baton.models.decoder.common import Norm, fused_linear, output_projection
from baton.models.mixers import CacheTypes, FieldSpec, RecurrentMixer, StateView
from baton.models.parameters import WeightShard, scaled, shard_of
from baton.parallel.topology import Shard

_DeltaArguments = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, int, int]


@dataclass(frozen=True)
class DeltaState:
    """One layer's recurrent state. The first two fields are the (pool, table, offsets) that its kernels take."""

    delta: tuple[Tensor, Tensor, Tensor]
    conv: tuple[Tensor, Tensor, Tensor]
    # Drafts do not change the state. Their inputs (qkv, ba) are kept here, and those that are accepted are run again.
    draft_inputs: tuple[Tensor, Tensor]


def _delta_of(config: ModelConfig) -> GatedDeltaConfig:
    assert config.delta is not None
    return config.delta


class GatedDeltaNet(RecurrentMixer):
    """A gated delta net layer, the linear attention of Qwen3-Next and Qwen3.5."""

    def __init__(self, context: BuildContext, module: str, layer: int, norm: Norm) -> None:
        delta = _delta_of(context.config)
        config, parameters, shard = context.config, context.parameters, context.shard
        keys, values = shard.of(delta.key_heads), shard.of(delta.value_heads)
        key_width, value_width = delta.key_heads * delta.key_dim, delta.value_heads * delta.value_dim
        channels = 2 * key_width + value_width
        taken = [scaled(keys, delta.key_dim, start) for start in (0, key_width)]
        taken.append(scaled(values, delta.value_dim, 2 * key_width))
        if delta.grouped_projections:
            qkvz, ba = _grouped_by_key_head(delta, module, keys, values)
        else:
            qkvz = [WeightShard(f"{module}.in_proj_qkv.weight", channels, rows) for rows in taken]
            qkvz.append(shard_of(f"{module}.in_proj_z", delta.value_heads, delta.value_dim, values))
            ba = [shard_of(f"{module}.in_proj_{part}", delta.value_heads, taken=values) for part in "ba"]
        self._input_norm = norm  # apart, since two GEMMs take its result
        self._qkvz = fused_linear(context, parameters.linear(config.hidden_size, qkvz))
        self._ba = fused_linear(context, parameters.linear(config.hidden_size, ba, quantizable=False))
        self._conv = parameters.tensor(f"{module}.conv1d.weight", channels, 1, delta.conv_width, taken=taken)[:, 0]
        self._a_log, self._dt_bias = (
            parameters.tensor(f"{module}.{name}", delta.value_heads, taken=[values], wide=True)
            for name in ("A_log", "dt_bias")
        )
        self._norm = parameters.tensor(f"{module}.norm.weight", delta.value_dim)
        self._output = output_projection(context, f"{module}.out_proj", value_width, scaled(values, delta.value_dim))
        self._keys, self._values = (len(keys), delta.key_dim), (len(values), delta.value_dim)
        self._kernels = context.kernels
        self._eps = config.rms_norm_eps
        self._layer = layer

    @staticmethod
    def cache_fields(config: ModelConfig, shard: Shard, types: CacheTypes) -> tuple[FieldSpec, ...]:
        """The convolution's tail is split by the heads that its channels belong to, which are sharded apart."""
        delta = _delta_of(config)
        keys, values, tail = shard.of(delta.key_heads), shard.of(delta.value_heads), delta.conv_width - 1
        return (
            FieldSpec("delta", types.state, values, (delta.value_dim, delta.key_dim), row_elements=delta.key_dim),
            FieldSpec("conv_qk", types.activations, keys, (delta.key_dim, tail), parts=2),
            FieldSpec("conv_v", types.activations, values, (delta.value_dim, tail)),
        )

    @staticmethod
    def activations_per_token(config: ModelConfig) -> int:
        delta = _delta_of(config)
        return 12 * delta.value_heads * max(delta.key_dim, delta.value_dim)

    @staticmethod
    def draft_elements(config: ModelConfig, shard: Shard) -> int:
        delta = _delta_of(config)
        keys, values = len(shard.of(delta.key_heads)), len(shard.of(delta.value_heads))
        return 2 * keys * delta.key_dim + values * delta.value_dim + 2 * values

    @staticmethod
    def bind(config: ModelConfig, views: Mapping[str, StateView], draft_inputs: Tensor) -> DeltaState:
        delta, matrices, conv = _delta_of(config), views["delta"], views["conv_qk"]
        # The convolution's channels are those of every query head, every key head, and every value head.
        segments = (conv.offsets.T, delta.key_dim), (views["conv_v"].offsets, delta.value_dim)
        starts = [heads[..., None] + (delta.conv_width - 1) * np.arange(dim) for heads, dim in segments]
        channels = np.concatenate(starts, axis=None)

        def arguments(view: StateView, offsets: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
            return view.pool, view.table, torch.from_numpy(offsets.astype(np.int32)).to(view.table.device)

        inputs = draft_inputs[:, : len(channels)], draft_inputs[:, len(channels) :]
        return DeltaState(arguments(matrices, matrices.offsets[:, 0]), arguments(conv, channels), inputs)

    def __call__(self, x: Tensor, residual: Tensor | None, batch: ForwardBatch) -> tuple[Tensor, Tensor | None]:
        x, residual = self._input_norm(x, residual)
        qkvz, ba, channels = self._qkvz(x)[0], self._ba(x)[0], len(self._conv)
        mix = partial(self._mix, batch.states[self._layer])
        mixed = batch.eagerly(mix, self._values, qkvz[:, :channels], ba)
        return self._output(self._kernels.gated_rms_norm(mixed, qkvz[:, channels:], self._norm, self._eps), residual)

    def commit(self, states: DeltaState, rows: Tensor, draft_slots: Tensor, longest: int) -> None:
        qkv, ba = (draft_inputs.index_select(0, draft_slots) for draft_inputs in states.draft_inputs)
        self._run_single_tokens(qkv, ba, states, rows, longest, keeps_all=True, out=None)

    def _mix(self, states: DeltaState, step: StepMetadata, out: Tensor | None, qkv: Tensor, ba: Tensor) -> Tensor:
        out = qkv.new_empty((len(qkv), *self._values)) if out is None else out
        for runs in step.runs:
            self._run(qkv[runs.tokens], ba[runs.tokens], states, runs, out[runs.tokens])
        return out

    def _run(self, qkv: Tensor, ba: Tensor, states: DeltaState, runs: RecurrentMetadata, out: Tensor) -> None:
        if runs.draft_slots is not None:
            for draft_inputs, inputs in zip(states.draft_inputs, (qkv, ba), strict=True):
                draft_inputs.index_copy_(0, runs.draft_slots, inputs)
        if runs.starts is None:
            self._run_single_tokens(qkv, ba, states, runs.rows, runs.longest, keeps_all=False, out=out)
        else:
            qkv = self._kernels.causal_conv(qkv, self._conv, *states.conv, runs.rows, runs.starts)
            arguments = self._delta_arguments(qkv, ba, states, runs.rows)
            self._kernels.delta_prefill(*arguments, runs.starts, runs.longest, out)

    def _run_single_tokens(
        self,
        qkv: Tensor,
        ba: Tensor,
        states: DeltaState,
        rows: Tensor,
        longest: int,
        keeps_all: bool,
        out: Tensor | None,
    ) -> None:
        qkv = self._kernels.causal_conv_runs(qkv, self._conv, *states.conv, rows, longest, keeps_all)
        self._kernels.delta_runs(*self._delta_arguments(qkv, ba, states, rows), longest, keeps_all, out)

    def _delta_arguments(self, qkv: Tensor, ba: Tensor, states: DeltaState, rows: Tensor) -> _DeltaArguments:
        b, a = ba.chunk(2, dim=1)
        return qkv, a, b, self._a_log, self._dt_bias, *states.delta, rows, *self._keys


def _grouped_by_key_head(
    delta: GatedDeltaConfig, module: str, keys: range, values: range
) -> tuple[list[WeightShard], list[WeightShard]]:
    """Qwen3-Next stores, for each key head in turn, its q and k, then its value heads' v and z; and b and a alike."""
    each = delta.value_heads // delta.key_heads

    def gather(name: str, group_rows: int, first: int, size: int, heads: range, per_group: int) -> list[WeightShard]:
        starts = (head // per_group * group_rows + first + head % per_group * size for head in heads)
        total = delta.key_heads * group_rows
        return [WeightShard(f"{module}.{name}.weight", total, range(start, start + size)) for start in starts]

    key, value = delta.key_dim, delta.value_dim
    parts = (0, key, keys, 1), (key, key, keys, 1), *((2 * key + n * each * value, value, values, each) for n in (0, 1))
    qkvz = [rows for part in parts for rows in gather("in_proj_qkvz", 2 * (key + each * value), *part)]
    ba = [rows for first in (0, each) for rows in gather("in_proj_ba", 2 * each, first, 1, values, each)]
    return qkvz, ba

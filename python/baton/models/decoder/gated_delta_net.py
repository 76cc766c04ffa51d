"""The gated delta net: a short convolution, then a recurrent state for each head."""

import torch
from torch import Tensor

from baton.layers.forward_batch import ForwardBatch, Runs, States
from baton.models.architecture import GatedDeltaConfig
from baton.models.context import BuildContext
from baton.models.decoder.common import Norm, fused_linear
from baton.models.parameters import WeightShard, scaled, shard_of

_DeltaArguments = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, int, int]


class GatedDeltaNet:
    def __init__(self, context: BuildContext, delta: GatedDeltaConfig, module: str, layer: int, norm: Norm) -> None:
        config, parameters, shard = context.config, context.parameters, context.place.shard
        keys, values = shard.of(delta.key_heads), shard.of(delta.value_heads)
        key_width, value_width = delta.key_heads * delta.key_dim, delta.value_heads * delta.value_dim
        channels = 2 * key_width + value_width
        taken = [
            *(scaled(keys, delta.key_dim, start) for start in (0, key_width)),
            scaled(values, delta.value_dim, 2 * key_width),
        ]
        if delta.grouped_projections:
            qkvz, ba = _grouped_by_key_head(delta, module, keys, values)
        else:
            qkvz = [WeightShard(f"{module}.in_proj_qkv.weight", channels, rows) for rows in taken]
            qkvz.append(shard_of(f"{module}.in_proj_z", delta.value_heads, delta.value_dim, values))
            ba = [shard_of(f"{module}.in_proj_{part}", delta.value_heads, taken=values) for part in "ba"]
        self._input_norm = norm  # apart, since two products take its result
        self._qkvz = fused_linear(context, parameters.linear(config.hidden_size, qkvz))
        self._ba = fused_linear(context, parameters.linear(config.hidden_size, ba, quantizable=False))
        self._conv = parameters.tensor(f"{module}.conv1d.weight", channels, 1, delta.conv_width, taken=taken)[:, 0]
        self._a_log, self._dt_bias = (
            parameters.tensor(f"{module}.{name}", delta.value_heads, taken=[values], wide=True)
            for name in ("A_log", "dt_bias")
        )
        self._norm = parameters.tensor(f"{module}.norm.weight", delta.value_dim)
        output = parameters.linear(
            value_width, [shard_of(f"{module}.out_proj", config.hidden_size)], columns=scaled(values, delta.value_dim)
        )
        self._output = fused_linear(context, output)
        self._keys = len(keys), delta.key_dim
        self._kernels = context.kernels
        self._eps = config.rms_norm_eps
        self._layer = layer

    def __call__(self, x: Tensor, residual: Tensor | None, batch: ForwardBatch) -> tuple[Tensor, Tensor | None]:
        x, residual = self._input_norm(x, residual)
        qkvz, ba, channels = self._qkvz(x)[0], self._ba(x)[0], len(self._conv)
        states = batch.states[self._layer]
        outputs = [self._run(qkvz[runs.tokens, :channels], ba[runs.tokens], states, runs) for runs in batch.runs]
        mixed = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return self._output(self._kernels.gated_rms_norm(mixed, qkvz[:, channels:], self._norm, self._eps), residual)

    def commit(self, states: States, rows: Tensor, draft_slots: Tensor, longest: int) -> None:
        """Moves the state on over drafts that were accepted."""
        qkv, ba = (draft_inputs.index_select(0, draft_slots) for draft_inputs in states.draft_inputs)
        self._run_streams(qkv, ba, states, rows, longest, keeps_all=True)

    def _run(self, qkv: Tensor, ba: Tensor, states: States, runs: Runs) -> Tensor:
        if runs.draft_slots is not None:
            for draft_inputs, inputs in zip(states.draft_inputs, (qkv, ba), strict=True):
                draft_inputs.index_copy_(0, runs.draft_slots, inputs)
        if runs.starts is None:
            return self._run_streams(qkv, ba, states, runs.rows, runs.longest, keeps_all=False)
        qkv = self._kernels.causal_conv(qkv, self._conv, *states.conv, runs.rows, runs.starts, runs.longest)
        arguments = self._delta_arguments(qkv, ba, states, runs.rows)
        return self._kernels.delta_prefill(*arguments, runs.starts, runs.longest)

    def _run_streams(
        self, qkv: Tensor, ba: Tensor, states: States, rows: Tensor, longest: int, keeps_all: bool
    ) -> Tensor:
        qkv = self._kernels.causal_conv_runs(qkv, self._conv, *states.conv, rows, longest, keeps_all)
        return self._kernels.delta_runs(*self._delta_arguments(qkv, ba, states, rows), longest, keeps_all)

    def _delta_arguments(self, qkv: Tensor, ba: Tensor, states: States, rows: Tensor) -> _DeltaArguments:
        b, a = ba.chunk(2, dim=1)
        return qkv, a, b, self._a_log, self._dt_bias, *states.delta, rows, *self._keys


def _grouped_by_key_head(
    delta: GatedDeltaConfig, module: str, keys: range, values: range
) -> tuple[list[WeightShard], list[WeightShard]]:
    """Qwen3-Next stores, for each key head in turn, its q and k, then its value heads' v and z; and b and a alike."""
    each = delta.value_heads // delta.key_heads

    def gather(name: str, group_rows: int, first: int, size: int, heads: range, per_group: int) -> list[WeightShard]:
        starts = (head // per_group * group_rows + first + head % per_group * size for head in heads)
        return [
            WeightShard(f"{module}.{name}.weight", delta.key_heads * group_rows, range(s, s + size)) for s in starts
        ]

    key, value = delta.key_dim, delta.value_dim
    parts = (0, key, keys, 1), (key, key, keys, 1), *((2 * key + n * each * value, value, values, each) for n in (0, 1))
    qkvz = [rows for part in parts for rows in gather("in_proj_qkvz", 2 * (key + each * value), *part)]
    ba = [rows for first in (0, each) for rows in gather("in_proj_ba", 2 * each, first, 1, values, each)]
    return qkvz, ba

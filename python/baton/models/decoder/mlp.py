"""The gated MLP, and the mixture of experts."""

from dataclasses import replace

import torch
from torch import Tensor

from baton.layers.forward_batch import ForwardBatch, StepMetadata
from baton.layers.linear import fp32_matmul
from baton.models.architecture import MoeConfig
from baton.models.context import BuildContext
from baton.models.decoder.common import Norm, fused_linear, output_projection
from baton.models.parameters import WeightShard, scaled, shard_of
from baton.parallel.moe.base import GlobalTokenCounts, LocalDispatcher
from baton_kernel.prologue_epilogue import Activation, ClampedSwiglu, ExpertEpilogue
from baton_kernel.routing import Routing

_ALIGNED_ROWS = 8

_Stack = list[list[WeightShard]]  # for each expert, the rows of its matrix


class GatedMlp:
    """A gated MLP (SwiGLU or GeGLU), sharded by channel. A `limit` clamps the gate from above, and the up both ways."""

    def __init__(
        self, context: BuildContext, module: str, inner: int, norm: Norm | None, limit: float | None = None
    ) -> None:
        config, parameters = context.config, context.parameters
        hidden, taken, bias = config.hidden_size, context.shard.of(inner), config.mlp_bias
        halves = [shard_of(f"{module}.{part}_proj", inner, taken=taken) for part in ("gate", "up")]
        activation: Activation | None = None if limit else "silu" if config.activation == "silu" else "gelu"
        self._gate_up = fused_linear(context, parameters.linear(hidden, halves, bias=bias), norm, activation)
        self._down = output_projection(context, f"{module}.down_proj", inner, taken, bias)
        self._limit, self._kernels = limit, context.kernels

    def __call__(self, x: Tensor, residual: Tensor | None, batch: ForwardBatch) -> tuple[Tensor, Tensor | None]:
        if not self._limit:
            return self._gate_up.feed(self._down, x, residual)
        both, residual = self._gate_up(x, residual)
        both.clamp_(max=self._limit)[:, both.shape[1] // 2 :].clamp_(min=-self._limit)
        return self._down(self._kernels.silu_and_mul(both), residual)


class _Router:
    """An MoE layer's router. One that is hashed takes a token's experts from a table, and only weighs them."""

    def __init__(self, context: BuildContext, moe: MoeConfig, module: str, is_hashed: bool, with_shared: bool) -> None:
        parameters, config = context.parameters, context.config
        # A fused shared expert's gate follows the router's rows. Its copies keep the GEMM's rows aligned.
        gates = [shard_of(f"{module}.shared_expert_gate", 1)] * _ALIGNED_ROWS if with_shared and moe.shared_gate else []
        self.weight = parameters.matrix(config.hidden_size, [shard_of(f"{module}.gate", moe.experts), *gates])
        self._logit_bias, self._bias = (
            parameters.tensor(f"{module}.gate.{name}", moe.experts, wide=True) if is_stored else None
            for name, is_stored in (
                ("bias", moe.has_linear_biases),
                ("e_score_correction_bias", moe.has_bias and not is_hashed),
            )
        )
        self._table = None
        if is_hashed:
            self._table = parameters.indices(f"{module}.gate.tid2eid", config.vocab_size, moe.top_k, stop=moe.experts)
        groups = moe.groups, moe.top_groups, moe.group_best
        self._routing = Routing(moe.top_k, moe.scoring, moe.normalize, moe.scale, *groups, with_shared)
        self._experts, self._kernels = moe.experts, context.kernels

    def __call__(self, x: Tensor, tokens: Tensor, live: Tensor | None) -> tuple[Tensor, Tensor]:
        logits, count = fp32_matmul(x, self.weight), self._experts
        if self._logit_bias is not None:
            logits += self._logit_bias
        if self._table is None:
            gate = logits[:, count : count + 1] if len(self.weight) > count else None
            return self._kernels.route(logits[:, :count], self._bias, self._routing, gate, live)
        experts = self._table.index_select(0, tokens)
        order, weights = self._kernels.route(logits.gather(1, experts), None, self._routing, None, live)
        return experts.gather(1, order.clamp(min=0)).where(order >= 0, -1), weights


class MixtureOfExperts:
    """An MoE layer: the router, this rank's experts, and any shared expert.

    Where it can, the shared expert is fused: it is stored and run as one more routed expert, which every token chooses.
    """

    def __init__(self, context: BuildContext, moe: MoeConfig, module: str, layer: int, norm: Norm) -> None:
        parameters, hidden, inner = context.parameters, context.config.hidden_size, moe.intermediate_size
        taken, is_hashed = context.rank_info.within_expert.of(inner), layer in moe.hashed_layers
        gate_up, down = _routed_shards(context, moe, f"{module}.experts")
        shared_gate_up, shared_down = _shards_of(context, moe, [f"{module}.shared_experts"])
        is_fused = _may_fuse_shared(context, moe) and not is_hashed
        pairs = (hidden, gate_up[0] + shared_gate_up[0]), (inner, down[0] + shared_down[0])
        if is_fused := is_fused and all(parameters.are_alike(*pair) for pair in pairs):
            gate_up, down = gate_up + shared_gate_up, down + shared_down
        self._router = _Router(context, moe, module, is_hashed, is_fused)
        self._matrices = parameters.experts(hidden, gate_up), parameters.experts(inner, down, taken)
        self._epilogue = (_epilogue(context, moe, f"{module}.experts"),) if moe.swiglu or moe.has_linear_biases else ()
        self._shared, self._shared_gate = None, None
        if moe.shared_size and not is_fused:
            limit = moe.swiglu[0] if moe.swiglu else None
            self._shared = GatedMlp(context, f"{module}.shared_experts", moe.shared_size, None, limit)
            if moe.shared_gate:
                self._shared_gate = parameters.matrix(hidden, [shard_of(f"{module}.shared_expert_gate", 1)])
        self._norm, self._quant, self._load_share = norm, parameters.quant, moe.top_k / moe.experts
        self._dispatcher = context.dispatcher
        self._kernels = context.kernels

    def run_idle(self, token_counts: GlobalTokenCounts) -> None:
        x = self._router.weight[:0]  # no tokens, of the right width and type
        self._routed(x, x.new_empty(0, dtype=torch.int32), token_counts)

    def _routed(self, x: Tensor, tokens: Tensor, token_counts: GlobalTokenCounts) -> Tensor:
        here = self._dispatcher.dispatch(x, *self._router(x, tokens, token_counts.live), token_counts)
        # As if every group were as full as the fullest. Only then has the warm-up met each kernel that this chooses.
        load = max(token_counts.tokens) * len(token_counts.tokens) * self._load_share
        return here.combine(self._quant.apply_experts(self._kernels, here, self._matrices, load, *self._epilogue))

    def _routed_eagerly(self, step: StepMetadata, out: Tensor | None, x: Tensor, tokens: Tensor) -> Tensor:
        return self._routed(x, tokens, step.token_counts)

    def __call__(self, x: Tensor, residual: Tensor | None, batch: ForwardBatch) -> tuple[Tensor, Tensor | None]:
        x, residual = self._norm(x, residual)
        if (token_counts := batch.step.token_counts).live is None:
            routed = batch.eagerly(self._routed_eagerly, x.shape[1:], x, batch.tokens)
        else:
            routed = self._routed(x, batch.tokens, token_counts)
        if self._shared is None:
            return routed, residual
        shared, _ = self._shared(x, None, batch)
        if self._shared_gate is None:
            return routed.add_(shared), residual
        return routed.addcmul_(shared, (x @ self._shared_gate.T).sigmoid()), residual


def _may_fuse_shared(context: BuildContext, moe: MoeConfig) -> bool:
    """Whether the shared expert is shaped and sharded like the routed ones, and its tokens stay here too."""
    is_local = context.topology.ep == context.topology.dp == 1 and isinstance(context.dispatcher, LocalDispatcher)
    return moe.shared_size == moe.intermediate_size and not context.config.mlp_bias and is_local


def _shards_of(context: BuildContext, moe: MoeConfig, experts: list[str]) -> tuple[_Stack, _Stack]:
    """The stacks (gate_up, down) of experts that have a tensor for each projection."""
    inner, hidden = moe.intermediate_size, context.config.hidden_size
    taken = context.rank_info.within_expert.of(inner)
    gate_up = [[shard_of(f"{name}.{part}_proj", inner, taken=taken) for part in ("gate", "up")] for name in experts]
    return gate_up, [[shard_of(f"{name}.down_proj", hidden)] for name in experts]


def _routed_shards(context: BuildContext, moe: MoeConfig, module: str) -> tuple[_Stack, _Stack]:
    """The stacks (gate_up, down). A checkpoint has a tensor for each expert and projection, or two stacks."""
    hidden, inner = context.config.hidden_size, moe.intermediate_size
    held, taken = context.rank_info.experts.of(moe.experts), context.rank_info.within_expert.of(inner)
    if f"{module}.gate_up_proj" not in context.parameters.stored:
        context.parameters.skipped += [f"{module}.{e}." for e in range(moe.experts) if e not in held]
        return _shards_of(context, moe, [f"{module}.{e}" for e in held])
    gate = WeightShard(f"{module}.gate_up_proj", 2 * inner, taken, is_transposed=moe.interleaved)
    halves = [replace(gate, parity=parity) for parity in (0, 1)]
    halves = halves if moe.interleaved else [gate, replace(gate, taken=scaled(taken, 1, inner))]
    down = [WeightShard(f"{module}.down_proj", hidden, range(hidden), is_transposed=moe.interleaved)]
    first, second = (
        [[replace(rows, stack=(e, moe.experts)) for rows in each] for e in held] for each in (halves, down)
    )
    return first, second


def _epilogue(context: BuildContext, moe: MoeConfig, module: str) -> ExpertEpilogue:
    swiglu = ClampedSwiglu(*moe.swiglu) if moe.swiglu else None
    if not moe.has_linear_biases:
        return ExpertEpilogue(swiglu)
    assert moe.interleaved
    parameters, rank_info, inner = context.parameters, context.rank_info, moe.intermediate_size
    held, taken = rank_info.experts.of(moe.experts), rank_info.within_expert.of(inner)
    pairs = parameters.tensor(f"{module}.gate_up_proj_bias", moe.experts, 2 * inner, taken=[held])
    down = parameters.tensor(f"{module}.down_proj_bias", moe.experts, context.config.hidden_size, taken=[held])
    gate_up = parameters.derived(
        lambda: torch.unflatten(pairs, 1, (inner, 2))[:, taken.start : taken.stop].mT.flatten(1)
    )
    return ExpertEpilogue(swiglu, gate_up, None if taken.start else down)  # one of an expert's ranks adds it

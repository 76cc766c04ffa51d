"""The gated MLP, and the mixture of experts."""

from torch import Tensor

from baton.layers.forward_batch import ForwardBatch
from baton.layers.linear import fp32_matmul
from baton.layers.quantization.base import Weight
from baton.models.architecture import MoeConfig
from baton.models.context import BuildContext
from baton.models.decoder.common import Norm, fused_linear, output_projection
from baton.models.parameters import WeightShard, scaled, shard_of
from baton.parallel.moe.base import GlobalTokenCounts
from baton_kernel.routing import Routing


class GatedMlp:
    """A gated MLP (SwiGLU or GeGLU), sharded by channel."""

    def __init__(self, context: BuildContext, module: str, inner: int, norm: Norm | None) -> None:
        config, parameters = context.config, context.parameters
        hidden, taken, bias = config.hidden_size, context.shard.of(inner), config.mlp_bias
        halves = [shard_of(f"{module}.{part}_proj", inner, taken=taken) for part in ("gate", "up")]
        gate_up = parameters.linear(hidden, halves, bias=bias)
        self._gate_up = fused_linear(context, gate_up, norm, "silu" if config.activation == "silu" else "gelu")
        self._down = output_projection(context, f"{module}.down_proj", inner, taken, bias)

    def __call__(self, x: Tensor, residual: Tensor | None, batch: ForwardBatch) -> tuple[Tensor, Tensor | None]:
        return self._down(*self._gate_up(x, residual))


class MixtureOfExperts:
    """An MoE layer: the router, this rank's experts, and any shared expert."""

    def __init__(self, context: BuildContext, moe: MoeConfig, module: str, norm: Norm) -> None:
        parameters, hidden = context.parameters, context.config.hidden_size
        self._norm = norm
        self._router = parameters.tensor(f"{module}.gate.weight", moe.experts, hidden)
        self._bias = None
        if moe.has_bias:
            self._bias = parameters.tensor(f"{module}.gate.e_score_correction_bias", moe.experts, wide=True)
        self._routing = Routing(
            moe.top_k, moe.scoring == "sigmoid", moe.normalize, moe.scale, moe.groups, moe.top_groups, moe.group_best
        )
        self._quant, self._matrices = parameters.quant, _expert_weights(context, moe, f"{module}.experts")
        self._shared = None
        if moe.shared_size:
            self._shared = GatedMlp(context, f"{module}.shared_experts", moe.shared_size, norm=None)
        self._shared_gate = None
        if moe.shared_gate:
            self._shared_gate = parameters.tensor(f"{module}.shared_expert_gate.weight", 1, hidden)
        self._dispatcher = context.dispatcher
        self._kernels = context.kernels

    def run_idle(self, token_counts: GlobalTokenCounts) -> None:
        self._routed(self._router[:0], token_counts)  # no tokens, of the right width and type

    def _routed(self, x: Tensor, token_counts: GlobalTokenCounts) -> Tensor:
        experts, weights = self._kernels.route(fp32_matmul(x, self._router), self._bias, self._routing)
        here = self._dispatcher.dispatch(x, experts, weights, token_counts)
        outputs = self._quant.apply_experts(
            self._kernels, here.x, here.experts, here.weights, self._matrices, here.reads_unrouted
        )
        return here.combine(outputs)

    def __call__(self, x: Tensor, residual: Tensor | None, batch: ForwardBatch) -> tuple[Tensor, Tensor | None]:
        x, residual = self._norm(x, residual)
        if (token_counts := batch.step.token_counts).live is None:
            routed = batch.eagerly(lambda step, out, x: self._routed(x, step.token_counts), x.shape[1:], x)
        else:
            routed = self._routed(x, token_counts)
        if self._shared is None:
            return routed, residual
        shared, _ = self._shared(x, None, batch)
        if self._shared_gate is None:
            return routed.add_(shared), residual
        return routed.addcmul_(shared, (x @ self._shared_gate.T).sigmoid()), residual


def _expert_weights(context: BuildContext, moe: MoeConfig, module: str) -> tuple[Weight, Weight]:
    """The stacks (gate_up, down). A checkpoint has a tensor for each expert and projection, or two stacks."""
    parameters, hidden, inner = context.parameters, context.config.hidden_size, moe.intermediate_size
    rank_info = context.rank_info
    held, taken = rank_info.experts.of(moe.experts), rank_info.within_expert.of(inner)
    if f"{module}.gate_up_proj" in parameters.stored:
        halves = taken, scaled(taken, 1, inner)
        gate_up = [
            [WeightShard(f"{module}.gate_up_proj", 2 * inner, rows, (e, moe.experts)) for rows in halves] for e in held
        ]
        down = [[WeightShard(f"{module}.down_proj", hidden, range(hidden), (e, moe.experts))] for e in held]
    else:
        gate_up = [[shard_of(f"{module}.{e}.{part}_proj", inner, taken=taken) for part in ("gate", "up")] for e in held]
        down = [[shard_of(f"{module}.{e}.down_proj", hidden)] for e in held]
        parameters.skipped += [f"{module}.{e}." for e in range(moe.experts) if e not in held]
    return parameters.experts(hidden, gate_up), parameters.experts(inner, down, taken)

"""The gated MLP, and the mixture of experts."""

from torch import Tensor

from baton.layers.forward_batch import ForwardBatch
from baton.layers.linear import fp32_matmul
from baton.layers.quantization.base import Weight
from baton.models.architecture import MoeConfig
from baton.models.context import BuildContext
from baton.models.decoder.common import Norm, fused_linear, output_projection
from baton.models.parameters import WeightShard, scaled, shard_of
from baton.parallel.moe.base import GlobalTokenCounts, LocalDispatcher
from baton_kernel.routing import Routing

_ALIGNED_ROWS = 8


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
        return self._gate_up.feed(self._down, x, residual)


class MixtureOfExperts:
    """An MoE layer: the router, this rank's experts, and any shared expert.

    Where it can, the shared expert is fused: it is stored and run as one more routed expert, which every token chooses.
    """

    def __init__(self, context: BuildContext, moe: MoeConfig, module: str, norm: Norm) -> None:
        parameters, hidden, is_fused = (
            context.parameters,
            context.config.hidden_size,
            _fuses_shared(context, moe, module),
        )
        self._norm, self._experts = norm, moe.experts
        gate = shard_of(f"{module}.shared_expert_gate", 1)
        # A fused shared expert's gate follows the router's rows. Its copies keep the GEMM's rows aligned.
        gates = [gate] * _ALIGNED_ROWS if is_fused and moe.shared_gate else []
        self._router = parameters.matrix(hidden, [shard_of(f"{module}.gate", moe.experts), *gates])
        self._bias = None
        if moe.has_bias:
            self._bias = parameters.tensor(f"{module}.gate.e_score_correction_bias", moe.experts, wide=True)
        groups = moe.groups, moe.top_groups, moe.group_best
        self._routing = Routing(moe.top_k, moe.scoring == "sigmoid", moe.normalize, moe.scale, *groups, is_fused)
        self._quant, self._matrices = parameters.quant, _expert_weights(context, moe, module, is_fused)
        self._shared, self._shared_gate = None, None
        if moe.shared_size and not is_fused:
            self._shared = GatedMlp(context, f"{module}.shared_experts", moe.shared_size, norm=None)
            self._shared_gate = parameters.matrix(hidden, [gate]) if moe.shared_gate else None
        self._dispatcher = context.dispatcher
        self._kernels = context.kernels

    def run_idle(self, token_counts: GlobalTokenCounts) -> None:
        self._routed(self._router[:0], token_counts)  # no tokens, of the right width and type

    def _routed(self, x: Tensor, token_counts: GlobalTokenCounts) -> Tensor:
        logits, count = fp32_matmul(x, self._router), self._experts
        gate = logits[:, count : count + 1] if len(self._router) > count else None
        experts, weights = self._kernels.route(logits[:, :count], self._bias, self._routing, gate, token_counts.live)
        here = self._dispatcher.dispatch(x, experts, weights, token_counts)
        # As if every group were as full as the fullest. Only then has the warm-up met each kernel that this chooses.
        load = max(token_counts.tokens) * len(token_counts.tokens) * self._routing.top_k / count
        return here.combine(self._quant.apply_experts(self._kernels, here, self._matrices, load))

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


def _fuses_shared(context: BuildContext, moe: MoeConfig, module: str) -> bool:
    """Whether the shared expert is shaped, stored and sharded like the routed ones, and its tokens stay here too."""
    topology, is_quantized = context.topology, context.parameters.is_stored_quantized
    stored_alike = all(
        is_quantized(f"{module}.shared_experts.{part}_proj.weight")
        == any(is_quantized(f"{module}.experts.{name}") for name in (f"0.{part}_proj.weight", f"{stack}_proj"))
        for part, stack in (("gate", "gate_up"), ("up", "gate_up"), ("down", "down"))
    )
    is_local = topology.ep == topology.dp == 1 and isinstance(context.dispatcher, LocalDispatcher)
    return moe.shared_size == moe.intermediate_size and not context.config.mlp_bias and stored_alike and is_local


def _expert_weights(context: BuildContext, moe: MoeConfig, module: str, with_shared: bool) -> tuple[Weight, Weight]:
    """The stacks (gate_up, down). A checkpoint has a tensor for each expert and projection, or two stacks."""
    parameters, hidden, inner = context.parameters, context.config.hidden_size, moe.intermediate_size
    rank_info, routed = context.rank_info, f"{module}.experts"
    held, taken = rank_info.experts.of(moe.experts), rank_info.within_expert.of(inner)
    gate_up, down, separate = [], [], [f"{module}.shared_experts"] * with_shared
    if f"{routed}.gate_up_proj" in parameters.stored:
        halves = taken, scaled(taken, 1, inner)
        gate_up = [
            [WeightShard(f"{routed}.gate_up_proj", 2 * inner, rows, (e, moe.experts)) for rows in halves] for e in held
        ]
        down = [[WeightShard(f"{routed}.down_proj", hidden, range(hidden), (e, moe.experts))] for e in held]
    else:
        separate = [*(f"{routed}.{e}" for e in held), *separate]
        parameters.skipped += [f"{routed}.{e}." for e in range(moe.experts) if e not in held]
    gate_up += [[shard_of(f"{name}.{part}_proj", inner, taken=taken) for part in ("gate", "up")] for name in separate]
    down += [[shard_of(f"{name}.down_proj", hidden)] for name in separate]
    return parameters.experts(hidden, gate_up), parameters.experts(inner, down, taken)

"""The gated MLP, and the mixture of experts."""

import torch
from torch import Tensor

from baton.layers.forward_batch import ForwardBatch, StepMetadata
from baton.layers.linear import fp32_matmul
from baton.models.architecture import MoeConfig
from baton.models.context import BuildContext
from baton.models.decoder.common import Norm, fused_linear, output_projection
from baton.models.decoder.experts import RoutedExperts
from baton.models.parameters import shard_of
from baton.parallel.moe.base import GlobalTokenCounts, LocalDispatcher, Overlap
from baton_kernel.prologue_epilogue import Activation
from baton_kernel.routing import Routing

_ALIGNED_ROWS = 8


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
        parameters, hidden, is_hashed = context.parameters, context.config.hidden_size, layer in moe.hashed_layers
        self._experts = RoutedExperts(context, moe, module, layer, _may_fuse_shared(context, moe) and not is_hashed)
        is_fused = self._experts.has_shared
        self._router = _Router(context, moe, module, is_hashed, is_fused)
        self._shared, self._shared_gate = None, None
        if moe.shared_size and not is_fused:
            limit = moe.swiglu[0] if moe.swiglu else None
            self._shared = GatedMlp(context, f"{module}.shared_experts", moe.shared_size, None, limit)
            if moe.shared_gate:
                self._shared_gate = parameters.matrix(hidden, [shard_of(f"{module}.shared_expert_gate", 1)])
        self._norm, self._load_share = norm, moe.top_k / moe.experts
        self._dispatcher = context.dispatcher

    def run_idle(self, token_counts: GlobalTokenCounts) -> None:
        x = self._router.weight[:0]  # no tokens, of the right width and type
        self._routed(x, x.new_empty(0, dtype=torch.int32), token_counts)

    def __call__(self, x: Tensor, residual: Tensor | None, batch: ForwardBatch) -> tuple[Tensor, Tensor | None]:
        x, residual = self._norm(x, residual)
        shared: list[Tensor] = []

        def run_shared() -> None:
            if self._shared is not None:
                shared.append(self._shared(x, None, batch)[0])

        if (token_counts := batch.step.token_counts).live is None and batch.graph_break is not None:
            routed = batch.eagerly(self._routed_eagerly, x.shape[1:], x, batch.tokens)
            run_shared()  # in the graph's next piece, which spares the host its launches
        else:
            # It runs while the outputs travel, and while a busier rank still computes its own.
            routed = self._routed(x, batch.tokens, token_counts, None if self._shared is None else run_shared)
        if not shared:
            return routed, residual
        if self._shared_gate is None:
            return routed.add_(shared[0]), residual
        return routed.addcmul_(shared[0], (x @ self._shared_gate.T).sigmoid()), residual

    def _routed(self, x: Tensor, tokens: Tensor, counts: GlobalTokenCounts, overlap: Overlap | None = None) -> Tensor:
        experts, weights = self._router(x, tokens, counts.live)
        here = self._dispatcher.dispatch(x, self._experts.slots(experts), weights, counts)
        # As if every group were as full as the fullest. Only then has the warm-up met each kernel that this chooses.
        load = max(counts.tokens) * len(counts.tokens) * self._load_share
        return here.combine(self._experts(here, load), overlap)

    def _routed_eagerly(self, step: StepMetadata, out: Tensor | None, x: Tensor, tokens: Tensor) -> Tensor:
        return self._routed(x, tokens, step.token_counts)


def _may_fuse_shared(context: BuildContext, moe: MoeConfig) -> bool:
    """Whether the shared expert is shaped and sharded like the routed ones, and its tokens stay here too."""
    is_local = context.topology.ep == context.topology.dp == 1 and isinstance(context.dispatcher, LocalDispatcher)
    is_alike = moe.shared_size == moe.intermediate_size and not context.config.mlp_bias
    return is_alike and is_local and context.expert_maps is None

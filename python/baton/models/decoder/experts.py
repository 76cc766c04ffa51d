"""The routed experts that one rank holds of an MoE layer."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from baton.layers.quantization.base import tensors_of
from baton.models.architecture import MoeConfig
from baton.models.context import BuildContext
from baton.models.parameters import WeightShard, scaled, shard_of
from baton.parallel.moe.base import DispatchOutput
from baton_kernel.prologue_epilogue import ClampedSwiglu, ExpertEpilogue

_Stack = list[list[WeightShard]]  # for each expert, the rows of its matrix


class RoutedExperts:
    """The weights in a rank's slots: the stacks (gate_up, down), and any biases."""

    def __init__(self, context: BuildContext, moe: MoeConfig, module: str, layer: int, may_fuse_shared: bool) -> None:
        parameters, hidden, inner = context.parameters, context.config.hidden_size, moe.intermediate_size
        self._parameters, self._kernels, self._moe, self._hidden = parameters, context.kernels, moe, hidden
        self._module, self._taken = f"{module}.experts", context.rank_info.within_expert.of(inner)
        self._quant, self._is_stacked = parameters.quant, f"{self._module}.gate_up_proj" in parameters.stored
        self._map = context.expert_maps.open(layer, self) if context.expert_maps else None
        self._held: Sequence[int] = self._map.held if self._map else context.rank_info.experts.of(moe.experts)
        self._skip_others()
        stacks, shared = self._stacks(), self._stacks_of([f"{module}.shared_experts"])
        pairs = (hidden, stacks[0][0] + shared[0][0]), (inner, stacks[1][0] + shared[1][0])
        self.has_shared = may_fuse_shared and all(parameters.are_alike(*pair) for pair in pairs)
        gate_up, down = (own + more * self.has_shared for own, more in zip(stacks, shared, strict=True))
        self._matrices = parameters.experts(hidden, gate_up), parameters.experts(inner, down, self._taken)
        self._biases: list[tuple[Tensor, Callable[[], Tensor]]] = []
        self._epilogue = (self._open_epilogue(),) if moe.swiglu or moe.has_linear_biases else ()

    def slots(self, experts: Tensor) -> Tensor:
        return experts if self._map is None else self._map.slots(experts)

    def __call__(self, tokens: DispatchOutput, load: float) -> Tensor:
        return self._quant.apply_experts(self._kernels, tokens, self._matrices, load, *self._epilogue)

    @property
    def expert_tensors(self) -> list[Tensor]:
        return [tensor for stack in self._matrices for tensor in tensors_of(stack)]

    def hold(self, experts: Sequence[int]) -> None:
        old, self._held = self._stacks(), experts
        self._skip_others()
        for weight, *stacks in zip(self._matrices, old, self._stacks(), strict=True):
            self._parameters.refill(weight, *stacks)
        for bias, select in self._biases:
            bias.copy_(select())

    def _skip_others(self) -> None:
        """Leaves the tensors of the experts that are elsewhere to the ranks that hold them."""
        self._parameters.skipped.update(f"{self._module}.{expert}." for expert in range(self._moe.experts))
        self._parameters.skipped.difference_update(f"{self._module}.{expert}." for expert in self._held)

    def _stacks(self) -> tuple[_Stack, _Stack]:
        """The stacks (gate_up, down). A checkpoint has a tensor for each expert and projection, or two stacks."""
        moe, module, hidden, taken = self._moe, self._module, self._hidden, self._taken
        if not self._is_stacked:
            return self._stacks_of([f"{module}.{expert}" for expert in self._held])
        gate = WeightShard(f"{module}.gate_up_proj", 2 * moe.intermediate_size, taken, is_transposed=moe.interleaved)
        halves = [replace(gate, parity=parity) for parity in (0, 1)]
        halves = halves if moe.interleaved else [gate, replace(gate, taken=scaled(taken, 1, moe.intermediate_size))]
        down = [WeightShard(f"{module}.down_proj", hidden, range(hidden), is_transposed=moe.interleaved)]
        first, second = (
            [[replace(rows, stack=(e, moe.experts)) for rows in each] for e in self._held] for each in (halves, down)
        )
        return first, second

    def _stacks_of(self, experts: list[str]) -> tuple[_Stack, _Stack]:
        """The stacks of experts that have a tensor for each projection."""
        inner, taken = self._moe.intermediate_size, self._taken
        gate_up = [[shard_of(f"{name}.{p}_proj", inner, taken=taken) for p in ("gate", "up")] for name in experts]
        return gate_up, [[shard_of(f"{name}.down_proj", self._hidden)] for name in experts]

    def _open_epilogue(self) -> ExpertEpilogue:
        moe, parameters, taken = self._moe, self._parameters, self._taken
        swiglu = ClampedSwiglu(*moe.swiglu) if moe.swiglu else None
        if not moe.has_linear_biases:
            return ExpertEpilogue(swiglu)
        assert moe.interleaved
        # Biases are small, so a rank keeps those of all experts, and none has to move.
        pairs = parameters.tensor(f"{self._module}.gate_up_proj_bias", moe.experts, 2 * moe.intermediate_size)
        whole_down = parameters.tensor(f"{self._module}.down_proj_bias", moe.experts, self._hidden)
        gate_up = self._held_rows(torch.unflatten(pairs, 1, (-1, 2))[:, taken.start : taken.stop].mT)
        down = None if taken.start else self._held_rows(whole_down)  # one of an expert's ranks adds it
        return ExpertEpilogue(swiglu, gate_up, down)

    def _held_rows(self, biases: Tensor) -> Tensor:
        def select() -> Tensor:
            return torch.stack([biases[expert] for expert in self._held]).flatten(1)

        self._biases.append((rows := self._parameters.derived(select), select))
        return rows

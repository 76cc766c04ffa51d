"""Allocates a model's parameters, and records which checkpoint tensor fills each."""

from collections.abc import Mapping

import torch
from torch import Tensor

from baton.layers.linear import Linear


class Parameters:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.slots: dict[str, Tensor] = {}
        self._linears: list[Linear] = []

    def tensor(self, name: str, *shape: int) -> Tensor:
        self.slots[name] = torch.empty(shape, device=self.device, dtype=self.dtype)
        return self.slots[name]

    def linear(self, inputs: int, outputs: Mapping[str, int], *, bias: bool = False) -> Linear:
        """One product for all the named projections of an input; their outputs lie side by side."""
        weight = self._stacked(outputs, "weight", inputs)
        return self.linear_over(weight, self._stacked(outputs, "bias") if bias else None)

    def linear_over(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        self._linears.append(Linear(weight, bias))
        return self._linears[-1]

    def seal(self) -> None:
        """Call it after loading. The slots go first, so that each weight is freed as soon as it is packed."""
        self.slots.clear()
        for linear in self._linears:
            linear.pack()

    def _stacked(self, outputs: Mapping[str, int], suffix: str, *columns: int) -> Tensor:
        stacked = torch.empty((sum(outputs.values()), *columns), device=self.device, dtype=self.dtype)
        for name, part in zip(outputs, stacked.split_with_sizes(list(outputs.values())), strict=True):
            self.slots[f"{name}.{suffix}"] = part
        return stacked

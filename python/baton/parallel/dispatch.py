"""Takes tokens to the ranks that hold their experts, and the results back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from baton_kernel.fp8 import Fp8


@dataclass(frozen=True)
class Dispatched:
    """The tokens that have come to this rank."""

    x: Tensor | Fp8
    experts: Tensor  # [tokens, choices], counted among this rank's; -1 for one that is elsewhere
    weights: Tensor
    # Takes the weighted sum of this rank's experts for each. Summed over an attention group, it gives the result.
    combine: Callable[[Tensor], Tensor]


class Dispatcher(Protocol):
    def dispatch(self, x: Tensor, experts: Tensor, weights: Tensor) -> Dispatched:
        """All ranks of an attention group give the same tokens."""


def among(experts: Tensor, held: range) -> Tensor:
    return torch.where((experts >= held.start) & (experts < held.stop), experts - held.start, -1)


class NoDispatch:
    """Every rank has every token already."""

    def __init__(self, held: range | None = None) -> None:
        self._held = held  # None for all

    def dispatch(self, x: Tensor, experts: Tensor, weights: Tensor) -> Dispatched:
        return Dispatched(x, experts if self._held is None else among(experts, self._held), weights, lambda y: y)

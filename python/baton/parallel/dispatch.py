"""Takes tokens to the ranks that hold their experts, and the results back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from baton_kernel.fp8 import Fp8


@dataclass(frozen=True)
class Traffic:
    """What the ranks of a stage have agreed on for one step. All get the same `tokens`."""

    tokens: tuple[int, ...]  # of each attention group, padding included
    # Only in a CUDA graph: whether each token is more than padding. Shapes must then follow from `tokens` alone.
    live: Tensor | None = None


@dataclass(frozen=True)
class Dispatched:
    """The tokens that have come to this rank."""

    x: Tensor | Fp8
    experts: Tensor  # [tokens, choices], counted among this rank's; -1 for one that is elsewhere
    weights: Tensor
    # Takes the weighted sum of this rank's experts for each. Summed over an attention group, it gives the result.
    combine: Callable[[Tensor], Tensor]
    reads_unrouted: bool = True  # whether `combine` needs zeros for the tokens that have no expert here


class Dispatcher(Protocol):
    @property
    def most_tokens(self) -> int | None:
        """What one attention group may run in a step, if there is a limit."""

    @property
    def most_graph_tokens(self) -> int | None:
        """Likewise in a CUDA graph; 0 if it cannot run in one."""

    def dispatch(self, x: Tensor, experts: Tensor, weights: Tensor, traffic: Traffic) -> Dispatched:
        """Every rank of a stage calls it for each layer. Those of an attention group give the same tokens, or none."""


def among(experts: Tensor, held: range) -> Tensor:
    return torch.where((experts >= held.start) & (experts < held.stop), experts - held.start, -1)


class NoDispatch:
    """Every rank has every token already."""

    most_tokens = most_graph_tokens = None

    def __init__(self, held: range | None = None) -> None:
        self._held = held  # None for all

    def dispatch(self, x: Tensor, experts: Tensor, weights: Tensor, traffic: Traffic) -> Dispatched:
        return Dispatched(x, experts if self._held is None else among(experts, self._held), weights, lambda y: y)

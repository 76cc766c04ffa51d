"""The interface of an MoE token dispatcher, and the dispatchers that need no communication of their own."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from baton.core.messages import RankReport
from baton.parallel.topology import Shard
from baton_kernel import Kernels
from baton_kernel.fp8 import Fp8
from baton_kernel.limits import limits_of

FP8_BLOCK = (1, 128)


@dataclass(frozen=True)
class DispatchOptions:
    """The MoE layer's shapes and the flags from which a dispatcher is built."""

    backend: str  # none or deepep
    mode: str  # DeepEP's: normal, low_latency or auto
    experts: int  # the slots of all ranks, which are more than the experts if some have replicas
    top_k: int
    hidden_size: int
    dtype: torch.dtype
    device: torch.device
    kernels: Kernels
    fp8_experts: bool  # whether their weights are Fp8 with blocks of 128 columns
    decode_tokens: int  # an attention group's maximum in a decode-only step

    @property
    def sends_fp8(self) -> bool:
        """Whether tokens travel in FP8. FP8 experts quantize their input anyway, and answer FP8 input in bfloat16."""
        quantize = self.fp8_experts and limits_of(self.device).has_fp8_arithmetic
        return quantize and self.dtype == torch.bfloat16 and self.hidden_size % FP8_BLOCK[1] == 0

    def for_sending(self, x: Tensor) -> Tensor | Fp8:
        return self.kernels.quantize_tokens(x, FP8_BLOCK[1]) if self.sends_fp8 else x.contiguous()


@dataclass(frozen=True)
class GlobalTokenCounts:
    """The token counts of all DP attention groups in one step, which are the same on every rank of a stage."""

    tokens: tuple[int, ...]  # of each attention group, padding included
    # Only in a CUDA graph: whether each token is more than padding. Shapes must then follow from `tokens` alone.
    live: Tensor | None = None


Overlap = Callable[[], None]  # work to launch while a combine's outputs travel, such as the shared expert


class Combine(Protocol):
    """Brings the experts' outputs back to their tokens."""

    def __call__(self, y: Tensor, overlap: Overlap | None = None, /) -> Tensor:
        """It calls `overlap` once, after it has sent `y` and before it waits for the other ranks."""


@dataclass(frozen=True)
class Dispatched:
    """The result of a dispatch: the tokens for this rank's experts, and the function that combines their outputs."""

    x: Tensor | Fp8
    experts: Tensor  # [tokens, choices], counted among this rank's; -1 for one that is elsewhere
    weights: Tensor
    # Takes the weighted sum of this rank's experts for each. Summed over an attention group, it gives the result.
    combine: Combine


@dataclass(frozen=True)
class MaskedDispatched:
    """The result of a dispatch in the masked layout: each expert has a buffer, of which the first rows are tokens."""

    x: Tensor | Fp8  # [experts, room, hidden]
    counts: Tensor
    combine: Combine  # takes the experts' outputs in the same layout, and weighs them itself


DispatchOutput = Dispatched | MaskedDispatched


class Dispatcher(ABC):
    """An MoE token dispatcher: takes each token to the ranks that hold its experts, and brings the results back."""

    max_tokens: int | None = None  # that one attention group may run in a step
    max_graph_tokens: int | None = None  # likewise in a CUDA graph; 0 if it cannot run in one

    @abstractmethod
    def dispatch(self, x: Tensor, experts: Tensor, weights: Tensor, token_counts: GlobalTokenCounts) -> DispatchOutput:
        """Every rank of a stage calls it for each layer. Those of an attention group give the same tokens, or none.

        The experts of padding are -1.
        """

    def end_startup(self) -> None:  # noqa: B027
        """All ranks call it between the same two steps. From then on none stops to compile."""

    def begin_step(self, token_counts: GlobalTokenCounts) -> None:  # noqa: B027
        """All ranks call it before each step, also before one that replays a graph and so never calls `dispatch`."""

    def end_step(self) -> Callable[[], RankReport | None]:
        """Returns a function that gives the statistics up to this step, if any are kept. Only that one may wait."""
        return lambda: None


def local_expert_ids(experts: Tensor, held: range) -> Tensor:
    return torch.where((experts >= held.start) & (experts < held.stop), experts - held.start, -1)


class LocalDispatcher(Dispatcher):
    """The dispatcher for a single attention group. It moves nothing, since every rank has every token already."""

    def __init__(self, held: range | None = None) -> None:
        """A rank that holds all the experts gives None."""
        self._held = held

    def dispatch(self, x: Tensor, experts: Tensor, weights: Tensor, token_counts: GlobalTokenCounts) -> Dispatched:
        if self._held is not None:
            experts = local_expert_ids(experts, self._held)
        return Dispatched(x, experts, weights, _keep)


def _keep(y: Tensor, overlap: Overlap | None = None) -> Tensor:
    if overlap is not None:
        overlap()
    return y


class Sliced(Dispatcher):
    """Wraps a dispatcher so that each rank of an attention group sends only its slice of the group's tokens.

    To `inner`, every rank is a group of its own.
    """

    def __init__(self, inner: Dispatcher, shard: Shard) -> None:
        self._inner, self._shard = inner, shard
        self.max_tokens = inner.max_tokens and inner.max_tokens * shard.count
        self.max_graph_tokens = inner.max_graph_tokens and inner.max_graph_tokens * shard.count

    def begin_step(self, token_counts: GlobalTokenCounts) -> None:
        self._inner.begin_step(self._by_rank(token_counts))

    def end_startup(self) -> None:
        self._inner.end_startup()

    def dispatch(self, x: Tensor, experts: Tensor, weights: Tensor, token_counts: GlobalTokenCounts) -> DispatchOutput:
        start, stop = self._bounds(len(x), self._shard.index)
        own, margins = slice(start, stop), (0, 0, start, len(x) - stop)
        arrived = self._inner.dispatch(x[own], experts[own], weights[own], self._by_rank(token_counts))
        return replace(arrived, combine=lambda *both: pad(arrived.combine(*both), margins))

    def _by_rank(self, token_counts: GlobalTokenCounts) -> GlobalTokenCounts:
        bounds = (self._bounds(tokens, index) for tokens in token_counts.tokens for index in range(self._shard.count))
        return replace(token_counts, tokens=tuple(stop - start for start, stop in bounds))

    def _bounds(self, tokens: int, index: int) -> tuple[int, int]:
        return index * tokens // self._shard.count, (index + 1) * tokens // self._shard.count

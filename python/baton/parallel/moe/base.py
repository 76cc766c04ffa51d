"""What the dispatchers share: padding, and the division of an attention group's tokens among its ranks."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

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
    backend: str  # none or deepep
    mode: str  # DeepEP's: normal, low_latency or auto
    experts: int
    top_k: int
    hidden_size: int
    dtype: torch.dtype
    device: torch.device
    kernels: Kernels
    fp8_experts: bool  # whether their weights are Fp8 with blocks of 128 columns
    decode_tokens: int  # the most that an attention group has in a step without prompts

    @property
    def sends_fp8(self) -> bool:
        """With FP8 arithmetic, such experts quantize their input anyway. Given it so, they answer in bfloat16."""
        quantize = self.fp8_experts and limits_of(self.device).has_fp8_arithmetic
        return quantize and self.dtype == torch.bfloat16 and self.hidden_size % FP8_BLOCK[1] == 0

    def for_sending(self, x: Tensor) -> Tensor | Fp8:
        return self.kernels.quantize_tokens(x, FP8_BLOCK[1]) if self.sends_fp8 else x.contiguous()


@dataclass(frozen=True)
class GlobalTokenCounts:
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


class Dispatcher(ABC):
    """Takes each token to the ranks that hold its experts, and brings the results back."""

    max_tokens: int | None = None  # that one attention group may run in a step
    max_graph_tokens: int | None = None  # likewise in a CUDA graph; 0 if it cannot run in one

    @abstractmethod
    def dispatch(self, x: Tensor, experts: Tensor, weights: Tensor, token_counts: GlobalTokenCounts) -> Dispatched:
        """Every rank of a stage calls it for each layer. Those of an attention group give the same tokens, or none."""

    def end_startup(self) -> None:  # noqa: B027
        """All ranks call it between the same two steps. From then on none stops to compile."""

    def begin_step(self, token_counts: GlobalTokenCounts) -> None:  # noqa: B027
        """All ranks call it before each step, also before one that replays a graph and so never calls `dispatch`."""

    def end_step(self) -> Callable[[], RankReport | None]:
        """Returns a function that gives the statistics up to this step, if any are kept. Only that one may wait."""
        return lambda: None


def among(experts: Tensor, held: range) -> Tensor:
    return torch.where((experts >= held.start) & (experts < held.stop), experts - held.start, -1)


def without_padding(experts: Tensor, token_counts: GlobalTokenCounts) -> Tensor:
    return experts if token_counts.live is None else torch.where(token_counts.live[:, None], experts, -1)


class LocalDispatcher(Dispatcher):
    """Moves nothing, since every rank has every token already."""

    def __init__(self, held: range | None = None) -> None:
        """A rank that holds all the experts gives None. It then launches nothing, and so runs its padding too."""
        self._held = held

    def dispatch(self, x: Tensor, experts: Tensor, weights: Tensor, token_counts: GlobalTokenCounts) -> Dispatched:
        if self._held is not None:
            experts = among(without_padding(experts, token_counts), self._held)
        return Dispatched(x, experts, weights, lambda y: y)


class Sliced(Dispatcher):
    """Each rank of an attention group sends a slice of its tokens. To `inner`, every rank is a group of its own."""

    def __init__(self, inner: Dispatcher, shard: Shard) -> None:
        self._inner, self._shard = inner, shard
        self.max_tokens = inner.max_tokens and inner.max_tokens * shard.count
        self.max_graph_tokens = inner.max_graph_tokens and inner.max_graph_tokens * shard.count

    def begin_step(self, token_counts: GlobalTokenCounts) -> None:
        self._inner.begin_step(self._by_rank(token_counts))

    def end_startup(self) -> None:
        self._inner.end_startup()

    def dispatch(self, x: Tensor, experts: Tensor, weights: Tensor, token_counts: GlobalTokenCounts) -> Dispatched:
        start, stop = self._bounds(len(x), self._shard.index)
        own, margins = slice(start, stop), (0, 0, start, len(x) - stop)
        arrived = self._inner.dispatch(x[own], experts[own], weights[own], self._by_rank(token_counts))
        return replace(arrived, combine=lambda y: pad(arrived.combine(y), margins))

    def _by_rank(self, token_counts: GlobalTokenCounts) -> GlobalTokenCounts:
        bounds = (self._bounds(tokens, index) for tokens in token_counts.tokens for index in range(self._shard.count))
        live = token_counts.live
        own = None if live is None else live[slice(*self._bounds(len(live), self._shard.index))]
        return GlobalTokenCounts(tuple(stop - start for start, stop in bounds), own)

    def _bounds(self, tokens: int, index: int) -> tuple[int, int]:
        return index * tokens // self._shard.count, (index + 1) * tokens // self._shard.count

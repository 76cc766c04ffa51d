"""What the dispatchers share: padding, and the division of an attention group's tokens among its ranks."""

from abc import ABC, abstractmethod
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from baton.parallel.dispatch import Dispatched, NoDispatch, Traffic
from baton.parallel.topology import Shard


class Exchange(ABC):
    """A dispatcher that hears of every step, also of those that replay a graph and so never call it."""

    most_tokens: int | None = None
    most_graph_tokens: int | None = None

    def begin_step(self, traffic: Traffic) -> None:  # noqa: B027
        """Most have nothing to prepare."""

    def end_start(self) -> None:  # noqa: B027
        """From now on no rank stops to compile."""

    @abstractmethod
    def dispatch(self, x: Tensor, experts: Tensor, weights: Tensor, traffic: Traffic) -> Dispatched: ...


def without_padding(experts: Tensor, traffic: Traffic) -> Tensor:
    return experts if traffic.live is None else torch.where(traffic.live[:, None], experts, -1)


class Local(Exchange):
    """Moves nothing. A rank that has all the experts launches nothing either, and so runs its padding too."""

    def __init__(self, held: range | None) -> None:
        self._inner = NoDispatch(held)
        self._has_all = held is None

    def dispatch(self, x: Tensor, experts: Tensor, weights: Tensor, traffic: Traffic) -> Dispatched:
        return self._inner.dispatch(
            x, experts if self._has_all else without_padding(experts, traffic), weights, traffic
        )


class Sliced(Exchange):
    """Each rank of an attention group sends a slice of its tokens. To `inner`, every rank is a group of its own."""

    def __init__(self, inner: Exchange, shard: Shard) -> None:
        self._inner, self._shard = inner, shard
        self.most_tokens = inner.most_tokens and inner.most_tokens * shard.count
        self.most_graph_tokens = inner.most_graph_tokens and inner.most_graph_tokens * shard.count

    def begin_step(self, traffic: Traffic) -> None:
        self._inner.begin_step(self._by_rank(traffic))

    def end_start(self) -> None:
        self._inner.end_start()

    def dispatch(self, x: Tensor, experts: Tensor, weights: Tensor, traffic: Traffic) -> Dispatched:
        start, stop = self._bounds(len(x), self._shard.index)
        own, margins = slice(start, stop), (0, 0, start, len(x) - stop)
        arrived = self._inner.dispatch(x[own], experts[own], weights[own], self._by_rank(traffic))
        return replace(arrived, combine=lambda y: pad(arrived.combine(y), margins))

    def _by_rank(self, traffic: Traffic) -> Traffic:
        bounds = (self._bounds(tokens, index) for tokens in traffic.tokens for index in range(self._shard.count))
        live = traffic.live
        own = None if live is None else live[slice(*self._bounds(len(live), self._shard.index))]
        return Traffic(tuple(stop - start for start, stop in bounds), own)

    def _bounds(self, tokens: int, index: int) -> tuple[int, int]:
        return index * tokens // self._shard.count, (index + 1) * tokens // self._shard.count

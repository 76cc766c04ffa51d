"""Dispatchers on one `deep_ep.Buffer`. A `Traffic` has an entry for each of its ranks."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from baton.parallel.dispatch import Dispatched, Traffic
from baton.parallel.dispatchers.exchange import Exchange, without_padding
from baton.parallel.dispatchers.options import FP8_BLOCK, DispatchOptions
from baton.parallel.group import Group
from baton.platforms import platform_of
from baton_kernel.fp8 import Fp8


class Normal(Exchange):
    """For throughput. The library makes the host wait for the number of arriving tokens, which no graph can."""

    most_graph_tokens = 0

    def __init__(self, buffer: Any, options: DispatchOptions, id_dtype: torch.dtype) -> None:
        self._buffer, self._options, self._id_dtype = buffer, options, id_dtype

    def dispatch(self, x: Tensor, experts: Tensor, weights: Tensor, traffic: Traffic) -> Dispatched:
        ids, weights = _copy(experts, self._id_dtype), _copy(weights, torch.float32)
        per_rank, per_node, per_expert, is_needed, _ = self._buffer.get_dispatch_layout(ids, self._options.experts)
        sent = self._options.for_sending(x)
        platform_of(x.device).record_event()()  # the library would wait for the device too, but with the GIL held
        arrived, ids, weights, _, handle, _ = self._buffer.dispatch(
            (sent.values, sent.scales) if isinstance(sent, Fp8) else sent,
            num_tokens_per_rank=per_rank,
            num_tokens_per_rdma_rank=per_node,
            is_token_in_rank=is_needed,
            num_tokens_per_expert=per_expert,
            topk_idx=ids,
            topk_weights=weights,
        )
        return Dispatched(_rows(arrived), ids, weights, lambda y: self._buffer.combine(y.contiguous(), handle)[0])


class LowLatency(Exchange):
    """For small steps. Each held expert has room for `cap` tokens of every rank, and the host never waits."""

    def __init__(self, buffer: Any, options: DispatchOptions, id_dtype: torch.dtype, cap: int) -> None:
        self._buffer, self._options, self._id_dtype, self._cap = buffer, options, id_dtype, cap
        self.most_tokens = self.most_graph_tokens = cap
        held, room = options.experts // buffer.group_size, cap * buffer.group_size
        self._experts = torch.arange(held, dtype=torch.int32, device=options.device)[:, None]
        self._slots = torch.arange(room, dtype=torch.int32, device=options.device)
        # The library applies the router's weights when it combines.
        self._ones = torch.ones((held * room, 1), dtype=torch.float32, device=options.device)

    def fits(self, traffic: Traffic) -> bool:
        return max(traffic.tokens) <= self._cap

    def clean(self) -> None:
        self._buffer.clean_low_latency_buffer(self._cap, self._options.hidden_size, self._options.experts)

    def dispatch(self, x: Tensor, experts: Tensor, weights: Tensor, traffic: Traffic) -> Dispatched:
        x, ids = x.contiguous(), _copy(without_padding(experts, traffic), self._id_dtype)
        arrived, counts, handle, _, _ = self._buffer.low_latency_dispatch(
            x, ids, self._cap, self._options.experts, use_fp8=self._options.sends_fp8
        )

        def combine(y: Tensor) -> Tensor:
            by_expert = y.view(len(self._experts), len(self._slots), y.shape[1])
            out = torch.empty_like(x)  # The library may reuse a result of its own two calls later.
            self._buffer.low_latency_combine(by_expert, ids, weights.float().contiguous(), handle, out=out)
            return out

        owners = torch.where(self._slots < counts[:, None], self._experts, -1).view(-1, 1)
        return Dispatched(_rows(arrived), owners, self._ones, combine, reads_unrouted=False)


class Auto(Exchange):
    """Low latency for the steps that fit. All ranks see the same traffic, and so choose alike."""

    def __init__(self, normal: Normal, low_latency: LowLatency) -> None:
        self._normal, self._low_latency = normal, low_latency
        self.most_graph_tokens = low_latency.most_graph_tokens
        self._is_dirty = False

    def begin_step(self, traffic: Traffic) -> None:
        self._switch(traffic)

    def dispatch(self, x: Tensor, experts: Tensor, weights: Tensor, traffic: Traffic) -> Dispatched:
        return self._switch(traffic).dispatch(x, experts, weights, traffic)

    def _switch(self, traffic: Traffic) -> Exchange:
        """Normal mode overwrites flags that the low-latency kernels expect to be zero."""
        fits = self._low_latency.fits(traffic)
        if fits and self._is_dirty:
            self._low_latency.clean()
        self._is_dirty = not fits
        return self._low_latency if fits else self._normal


class Paced(Exchange):
    """Until the start is over, ranks meet before each call of the library.

    That gives up on a rank after 100 s, and one that compiles kernels which the others have cached may take longer.
    """

    def __init__(self, inner: Exchange, group: Group, device: torch.device) -> None:
        self._inner, self._group = inner, group
        self.most_tokens, self.most_graph_tokens = inner.most_tokens, inner.most_graph_tokens
        self._roll_call = torch.zeros(1, device=device)
        self._is_starting = True

    def end_start(self) -> None:
        self._is_starting = False

    def begin_step(self, traffic: Traffic) -> None:
        if self._is_starting:
            self._meet()
        self._inner.begin_step(traffic)

    def dispatch(self, x: Tensor, experts: Tensor, weights: Tensor, traffic: Traffic) -> Dispatched:
        if not self._is_starting or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
            return self._inner.dispatch(x, experts, weights, traffic)
        self._meet()
        arrived = self._inner.dispatch(x, experts, weights, traffic)

        def combine(y: Tensor) -> Tensor:
            self._meet()
            return arrived.combine(y)

        return replace(arrived, combine=combine)

    def _meet(self) -> None:
        self._group.sum(self._roll_call)
        platform_of(self._roll_call.device).record_event()()


def _copy(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Also if it has that dtype: a kernel traps if one of ids and weights has an address and the other has none.

    An empty slice has one, and a new empty tensor does not.
    """
    return x.to(dtype, copy=True, memory_format=torch.contiguous_format)


def _rows(arrived: Tensor | tuple[Tensor, Tensor]) -> Tensor | Fp8:
    if isinstance(arrived, Tensor):
        return arrived.flatten(0, -2)
    values, scales = arrived
    return Fp8(values.flatten(0, -2), scales.flatten(0, -2), FP8_BLOCK)

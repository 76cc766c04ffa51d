"""MoE metrics: each expert's load, and a dispatch's time split into waiting for the slowest rank and moving tokens."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from baton.core.messages import RankReport
from baton.parallel.groups import GroupCoordinator
from baton.parallel.moe.base import Dispatcher, DispatchOutput, GlobalTokenCounts, MaskedDispatched

# Of the eager steps, the first few are timed, and then one in a prime number, so as not to follow a rhythm of the load.
FIRST_TIMED_STEPS = 8
TIMED_STEP_PERIOD = 7
# Most choices are for other ranks' experts. In a single counter, their atomic additions would queue up.
_LANES = 32


class _Timestamp:
    """The time at which the device finishes the work launched so far: a CUDA event, or the clock on a CPU."""

    def __init__(self, device: torch.device) -> None:
        self._clock_s = time.perf_counter()
        self._event = torch.Event(device, enable_timing=True) if device.type == "cuda" else None
        if self._event is not None:
            self._event.record()

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def since(self, earlier: "_Timestamp") -> float:
        if self._event is None or earlier._event is None:
            return self._clock_s - earlier._clock_s
        return earlier._event.elapsed_time(self._event) / 1e3


@dataclass
class _Times:
    """Running totals over the timed dispatches."""

    dispatches: int = 0
    wait_s: float = 0.0
    move_s: float = 0.0


class MeteredDispatcher(Dispatcher):
    """Wraps a dispatcher, to count each expert's tokens and to time the wait for the slowest rank."""

    def __init__(
        self, inner: Dispatcher, rank: int, held: range, peers: GroupCoordinator, device: torch.device
    ) -> None:
        """`peers` are the ranks that a dispatch waits for. If there are none, nothing moves and nothing is timed."""
        self._inner, self.max_tokens, self.max_graph_tokens = inner, inner.max_tokens, inner.max_graph_tokens
        self._rank, self._held, self._peers, self._device = rank, held, peers, device
        # Column 0 is for the choices that are elsewhere.
        self._counts = torch.zeros((_LANES, 1 + len(held)), dtype=torch.int64, device=device)
        self._one = torch.ones((1, 1), dtype=torch.int64, device=device)
        self._barrier = torch.zeros(1, device=device)
        self._reset()

    def end_startup(self) -> None:
        self._inner.end_startup()
        self._reset()

    @torch.inference_mode()
    def _reset(self) -> None:
        self._counts.zero_()  # in place, since graphs add to it
        self._times = _Times()
        self._timings: list[tuple[_Timestamp, _Timestamp, _Timestamp]] = []
        self._eager_steps = 0
        self._is_timing = False

    def begin_step(self, token_counts: GlobalTokenCounts) -> None:
        self._inner.begin_step(token_counts)
        if token_counts.live is None and self._peers.size > 1:
            self._is_timing = self._eager_steps < FIRST_TIMED_STEPS or self._eager_steps % TIMED_STEP_PERIOD == 0
            self._eager_steps += 1

    def dispatch(self, x: Tensor, experts: Tensor, weights: Tensor, token_counts: GlobalTokenCounts) -> DispatchOutput:
        dispatch = partial(self._inner.dispatch, x, experts, weights, token_counts)
        arrived = self._timed(dispatch) if self._is_timing and token_counts.live is None else dispatch()
        self._count(arrived)
        return arrived

    def end_step(self) -> Callable[[], RankReport]:
        timings, self._timings, self._is_timing = self._timings, [], False
        times = self._times
        counts = self._counts[:, 1:].sum(dim=0).to("cpu", non_blocking=True)
        copied = _Timestamp(self._device)

        def report() -> RankReport:
            copied.wait()
            for here, all_here, moved in timings:
                times.dispatches += 1
                times.wait_s += all_here.since(here)
                times.move_s += moved.since(all_here)
            tokens = tuple(counts.tolist())
            return RankReport(self._rank, times.dispatches, times.wait_s, times.move_s, self._held.start, tokens)

        return report

    def _timed(self, dispatch: Callable[[], DispatchOutput]) -> DispatchOutput:
        here = _Timestamp(self._device)
        self._peers.all_reduce(self._barrier)
        all_here = _Timestamp(self._device)
        arrived = dispatch()
        self._timings.append((here, all_here, _Timestamp(self._device)))
        return arrived

    def _count(self, arrived: DispatchOutput) -> None:
        if isinstance(arrived, MaskedDispatched):
            self._counts[0, 1:].add_(arrived.counts)
            return
        choices = arrived.experts.numel()
        lanes = math.gcd(choices, _LANES)
        columns = (arrived.experts + self._one).reshape(lanes, choices // lanes)
        self._counts.scatter_add_(1, columns, self._one.expand_as(columns))

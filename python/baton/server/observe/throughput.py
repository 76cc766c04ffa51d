"""Throughput and cache hits, as a front end sees them in its replies."""

import asyncio
import time
from collections import deque
from contextlib import suppress

_WINDOW_S = 5


class _Rate:
    """Over the last whole seconds."""

    def __init__(self) -> None:
        self._recent: deque[list[int]] = deque([[0, 0]], maxlen=_WINDOW_S + 1)  # [second, its count]

    def add(self, count: int, now_s: float) -> None:
        latest = self._recent[-1]
        if now_s < latest[0] + 1:
            latest[1] += count
        else:
            self._recent.append([int(now_s), count])

    def per_s(self) -> float:
        now = int(time.monotonic())
        return sum(count for second, count in self._recent if now - _WINDOW_S <= second < now) / _WINDOW_S


class Throughput:
    def __init__(self, dp_ranks: int) -> None:
        self._generated = _Rate()
        self._decoded = [_Rate() for _ in range(dp_ranks)]
        self._prompt_tokens = self._cached_tokens = 0
        self._turn_s: float | None = None

    @property
    def tokens_per_s(self) -> list[float]:
        """For each DP rank. A reply does not say which rank made it, so each gets its share of the decoding."""
        shares = [rate.per_s() for rate in self._decoded]
        if not any(shares):
            shares = [1.0] * len(shares)
        whole = self._generated.per_s() / sum(shares)
        return [whole * share for share in shares]

    @property
    def cache_hit_rate(self) -> float:
        return self._cached_tokens / max(1, self._prompt_tokens)

    def count_generated(self, tokens: int) -> float:
        """Returns the time. A step's tokens come in one turn of the event loop, and share one look at the clock."""
        now_s = self._turn_s or self._begin_turn()
        self._generated.add(tokens, now_s)
        return now_s

    def count_decoded(self, dp_rank: int, tokens: int) -> None:
        self._decoded[dp_rank].add(tokens, time.monotonic())

    def count_prompt(self, tokens: int, cached_tokens: int) -> None:
        self._prompt_tokens += tokens
        self._cached_tokens += cached_tokens

    def _begin_turn(self) -> float:
        now_s = time.monotonic()
        with suppress(RuntimeError):  # without a loop there are no turns
            asyncio.get_running_loop().call_soon(self._end_turn)
            self._turn_s = now_s
        return now_s

    def _end_turn(self) -> None:
        self._turn_s = None

"""Throughput and cache hits, as a front end sees them in its replies."""

import time
from collections import deque

_WINDOW_S = 5


class _Rate:
    """Over the last whole seconds."""

    def __init__(self) -> None:
        self._recent: deque[list[int]] = deque(maxlen=_WINDOW_S + 1)  # [second, its count]

    def add(self, count: int) -> None:
        now = int(time.monotonic())
        if not self._recent or self._recent[-1][0] != now:
            self._recent.append([now, 0])
        self._recent[-1][1] += count

    def per_s(self) -> float:
        now = int(time.monotonic())
        return sum(count for second, count in self._recent if now - _WINDOW_S <= second < now) / _WINDOW_S


class Traffic:
    def __init__(self, dp_ranks: int) -> None:
        self._generated = _Rate()
        self._decoded = [_Rate() for _ in range(dp_ranks)]
        self._prompt_tokens = self._cached_tokens = 0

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

    def count_generated(self, tokens: int) -> None:
        self._generated.add(tokens)

    def count_decoded(self, dp_rank: int, tokens: int) -> None:
        self._decoded[dp_rank].add(tokens)

    def count_prompt(self, tokens: int, cached_tokens: int) -> None:
        self._prompt_tokens += tokens
        self._cached_tokens += cached_tokens

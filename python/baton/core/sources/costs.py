"""The measured costs by which a worker chooses between reading a prefix and computing it."""

from collections.abc import Hashable

from baton.core.config import PrefetchPolicy, SchedulerConfig

_KEPT = 0.9  # of the earlier steps' weight, at each new one
_UNTIMED_S = 1e-3  # for a token, until a step has been timed
_LOSSES = 3  # in a row, since a single read may have met a cold link or a busy moment
_MAX_RECORDS = 4096


class ReadCosts:
    """Times prefill, and rests a source whose reads keep taking longer than computing their tokens would have.

    A read has a fixed cost and a cost for each token, so reads are judged in classes of size. A rest ends by itself,
    and the next read then measures the source again.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        self.timed_tokens = self.timed_s = 0.0
        self._config = config
        self._always_reads = config.prefetch_policy is PrefetchPolicy.WAIT_COMPLETE
        # By origin and class of size, or None for all sizes: its losses in a row, and the time of the last.
        self._losses: dict[tuple[Hashable, int | None], tuple[int, float]] = {}

    def observe_step(self, tokens: int, seconds: float) -> None:
        self.timed_tokens, self.timed_s = _KEPT * self.timed_tokens + tokens, _KEPT * self.timed_s + seconds

    def compute_s(self, tokens: int) -> float:
        return tokens * (self.timed_s / self.timed_tokens if self.timed_tokens else _UNTIMED_S)

    def patience_s(self, tokens: int) -> float:
        """How long requests wait for a read of so many tokens."""
        longest_s = self._config.longest_prefetch_s
        return (
            longest_s if self._always_reads else min(longest_s, self._config.prefetch_grace_s + self.compute_s(tokens))
        )

    def pays(self, origin: Hashable, tokens: int, now_s: float) -> bool:
        records = (self._losses.get((origin, size), (0, 0.0)) for size in (None, _size_class(tokens)))
        return all(losses < _LOSSES or last_s + self._config.source_rest_s <= now_s for losses, last_s in records)

    def observe_read(self, origin: Hashable, tokens: int, seconds: float, now_s: float) -> None:
        key = origin, _size_class(tokens)
        losses, _ = self._losses.pop(key, (0, 0.0))
        if seconds > self.compute_s(tokens) and not self._always_reads:
            self._record(key, losses + 1, now_s)

    def rest(self, origin: Hashable, now_s: float) -> None:
        """Leaves a source that has failed alone for a while, whatever the size."""
        self._record((origin, None), _LOSSES, now_s)

    def _record(self, key: tuple[Hashable, int | None], losses: int, now_s: float) -> None:
        self._losses[key] = losses, now_s
        if len(self._losses) > _MAX_RECORDS:  # peers come and go
            del self._losses[next(iter(self._losses))]


def _size_class(tokens: int) -> int:
    return tokens.bit_length() // 2

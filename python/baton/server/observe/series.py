"""Counters, histograms and rates that are plain numbers until a scrape.

They take no lock, so only the event loop may touch them.
"""

import asyncio
import time
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from operator import add

from msgspec import Struct
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

Labels = dict[str, str]
Table = dict[str, tuple[str, float]]  # name: (help, value)
_Key = tuple[tuple[str, str], ...]

_WINDOW_S = 5


class Number:
    """The value of a counter or a gauge."""

    __slots__ = ("value",)

    def __init__(self) -> None:
        self.value = 0.0

    def inc(self, amount: float = 1) -> None:
        self.value += amount


class Histogram:
    """The bucket counts and the sum of a histogram."""

    __slots__ = ("bounds", "counts", "sum")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, total: float, count: int = 1) -> None:
        """Counts `count` equal values that add up to `total`."""
        self.counts[bisect_left(self.bounds, total / count)] += count
        self.sum += total


def buckets(lowest: float, decades: int, steps: Sequence[float] = (1, 1.5, 2, 3, 5, 7)) -> list[float]:
    return [float(f"{lowest * step * 10**decade:.3g}") for decade in range(decades) for step in steps]


def families(tables: Iterable[tuple[Labels, Table]], common: Labels) -> Iterator[Metric]:
    """Groups values by name. One whose name ends in `_total` is a counter, and any other is a gauge."""
    found: dict[str, GaugeMetricFamily | CounterMetricFamily] = {}
    for own, table in tables:
        labels = common | own
        for name, (help, value) in table.items():
            if name not in found:
                kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                found[name] = kind(name, help, labels=list(labels))
            found[name].add_metric(list(labels.values()), value)
    yield from found.values()


class MergedCollector:
    """The Prometheus collector of other collectors. The format wants all series of one name together."""

    def __init__(self, parts: list[Collector]) -> None:
        self.parts = parts

    def collect(self) -> Iterable[Metric]:
        found: dict[str, Metric] = {}
        for family in (family for part in self.parts for family in part.collect()):
            if (first := found.setdefault(family.name, family)) is not family:
                first.samples += family.samples
        return found.values()


class GaugeCollector:
    """The Prometheus collector of values that are read at each scrape."""

    def __init__(self, labels: Labels, read: Callable[[], Iterable[tuple[Labels, Table]]]) -> None:
        self._labels = labels
        self._read = read

    def collect(self) -> Iterator[Metric]:
        return families(self._read(), self._labels)


class Counted(Struct):
    """What one front end has counted for a model since it last passed that to the first."""

    numbers: list[tuple[str, _Key, float]] = []
    histograms: list[tuple[str, _Key, list[int], float]] = []
    generated: list[tuple[int, int]] = []  # tokens, by the second of the host's clock
    prompt_tokens: int = 0
    cached_tokens: int = 0


class EventCollector:
    """The Prometheus collector of counted events.

    It makes each series when that is first asked for. All those of one name must give their labels in one order.
    """

    def __init__(
        self, labels: Labels, numbers: Mapping[str, str], histograms: Mapping[str, tuple[str, Sequence[float]]]
    ) -> None:
        self._labels = labels
        self._helps = {**numbers, **{name: help for name, (help, _) in histograms.items()}}
        self._bounds = {name: bounds for name, (_, bounds) in histograms.items()}
        self._numbers: dict[str, dict[_Key, Number]] = {name: {} for name in numbers}
        self._histograms: dict[str, dict[_Key, Histogram]] = {name: {} for name in histograms}

    def number(self, name: str, **labels: str) -> Number:
        known, key = self._numbers[name], tuple(labels.items())
        return known.get(key) or known.setdefault(key, Number())

    def histogram(self, name: str, **labels: str) -> Histogram:
        known, key = self._histograms[name], tuple(labels.items())
        return known.get(key) or known.setdefault(key, Histogram(self._bounds[name]))

    def move_to(self, counted: Counted) -> None:
        """Empties every series into `counted`."""
        for name, numbers in self._numbers.items():
            for key, number in numbers.items():
                if number.value:
                    counted.numbers.append((name, key, number.value))
                    number.value = 0.0
        for name, histograms in self._histograms.items():
            for key, histogram in histograms.items():
                if any(histogram.counts):
                    counted.histograms.append((name, key, histogram.counts, histogram.sum))
                    histogram.counts, histogram.sum = [0] * len(histogram.counts), 0.0

    def add(self, counted: Counted) -> None:
        for name, key, value in counted.numbers:
            self._numbers[name].setdefault(key, Number()).inc(value)
        for name, key, counts, total in counted.histograms:
            histogram = self._histograms[name].setdefault(key, Histogram(self._bounds[name]))
            histogram.counts, histogram.sum = list(map(add, histogram.counts, counts)), histogram.sum + total

    def collect(self) -> Iterator[Metric]:
        for name, numbers in self._numbers.items():
            tables = ((dict(key), {name: (self._helps[name], number.value)}) for key, number in numbers.items())
            yield from families(tables, self._labels)
        yield from (self._histogram_family(name) for name, known in self._histograms.items() if known)

    def _histogram_family(self, name: str) -> Metric:
        known, bounds = self._histograms[name], [*map(str, self._bounds[name]), "+Inf"]
        family = HistogramMetricFamily(name, self._helps[name], labels=[*self._labels, *dict(next(iter(known)))])
        for key, histogram in known.items():
            cumulative = list(zip(bounds, accumulate(histogram.counts), strict=True))
            family.add_metric([*self._labels.values(), *dict(key).values()], cumulative, histogram.sum)
        return family


class _Rate:
    """A count per second, over the last whole seconds."""

    def __init__(self) -> None:
        self.counts: dict[int, int] = {}  # by second

    def add(self, count: int, now_s: float) -> None:
        if (second := int(now_s)) in self.counts:
            self.counts[second] += count
        else:
            self.counts = {each: n for each, n in self.counts.items() if each >= second - _WINDOW_S} | {second: count}

    def per_s(self) -> float:
        now = int(time.monotonic())
        return sum(count for second, count in self.counts.items() if now - _WINDOW_S <= second < now) / _WINDOW_S


class Throughput:
    """Token throughput and the prefix cache's hit rate, as a front end sees them in its replies."""

    def __init__(self, dp_ranks: int) -> None:
        self._generated = _Rate()
        self._decoded = [_Rate() for _ in range(dp_ranks)]
        self._prompt_tokens = self._cached_tokens = 0
        self._turn_s: float | None = None

    @property
    def tokens_per_s(self) -> list[float]:
        """The rate of each DP rank. A reply does not name its rank, so each gets its share of the decoding."""
        shares = [rate.per_s() for rate in self._decoded]
        if not any(shares):
            shares = [1.0] * len(shares)
        whole = self._generated.per_s() / sum(shares)
        return [whole * share for share in shares]

    @property
    def cache_hit_rate(self) -> float:
        return self._cached_tokens / max(1, self._prompt_tokens)

    def count_generated(self, tokens: int) -> float:
        """Counts tokens, and returns the time. A step's tokens come in one turn of the loop, and share a reading."""
        now_s = self._turn_s or self._begin_turn()
        self._generated.add(tokens, now_s)
        return now_s

    def count_decoded(self, dp_rank: int, tokens: int) -> None:
        self._decoded[dp_rank].add(tokens, time.monotonic())

    def count_prompt(self, tokens: int, cached_tokens: int) -> None:
        self._prompt_tokens += tokens
        self._cached_tokens += cached_tokens

    def move_to(self, counted: Counted) -> None:
        counted.generated, self._generated = list(self._generated.counts.items()), _Rate()
        counted.prompt_tokens, counted.cached_tokens = self._prompt_tokens, self._cached_tokens
        self._prompt_tokens = self._cached_tokens = 0

    def add(self, counted: Counted) -> None:
        for second, tokens in counted.generated:
            self._generated.add(tokens, second)
        self.count_prompt(counted.prompt_tokens, counted.cached_tokens)

    def _begin_turn(self) -> float:
        now_s = time.monotonic()
        with suppress(RuntimeError):  # without a loop there are no turns
            asyncio.get_running_loop().call_soon(self._end_turn)
            self._turn_s = now_s
        return now_s

    def _end_turn(self) -> None:
        self._turn_s = None

"""Series that are plain numbers until a scrape. They take no lock, so only the event loop may touch them."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

Labels = dict[str, str]
_Key = tuple[tuple[str, str], ...]


class MetricSample(NamedTuple):
    """Of a counter if its name ends in `_total`, and else of a gauge."""

    name: str
    help: str
    labels: Labels
    value: float


class Number:
    __slots__ = ("value",)

    def __init__(self) -> None:
        self.value = 0.0

    def inc(self, amount: float = 1) -> None:
        self.value += amount


class Histogram:
    __slots__ = ("bounds", "counts", "sum")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, total: float, count: int = 1) -> None:
        """Of `count` equal values."""
        self.counts[bisect_left(self.bounds, total / count)] += count
        self.sum += total


def buckets(least: float, decades: int, steps: Sequence[float] = (1, 1.5, 2, 3, 5, 7)) -> list[float]:
    return [float(f"{least * step * 10**decade:.3g}") for decade in range(decades) for step in steps]


def families(samples: Iterator[MetricSample], common: Labels) -> Iterator[Metric]:
    found: dict[str, GaugeMetricFamily | CounterMetricFamily] = {}
    for sample in samples:
        labels = common | sample.labels
        if sample.name not in found:
            kind = CounterMetricFamily if sample.name.endswith("_total") else GaugeMetricFamily
            found[sample.name] = kind(sample.name, sample.help, labels=list(labels))
        found[sample.name].add_metric(list(labels.values()), sample.value)
    yield from found.values()


class Events:
    """Makes each series when it is first asked for. All those of one name must give their labels in one order."""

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

    def collect(self) -> Iterator[Metric]:
        yield from families(self._number_samples(), self._labels)
        yield from (self._histogram_family(name) for name, known in self._histograms.items() if known)

    def _number_samples(self) -> Iterator[MetricSample]:
        for name, known in self._numbers.items():
            yield from (MetricSample(name, self._helps[name], dict(key), number.value) for key, number in known.items())

    def _histogram_family(self, name: str) -> Metric:
        known, bounds = self._histograms[name], [*map(str, self._bounds[name]), "+Inf"]
        family = HistogramMetricFamily(name, self._helps[name], labels=[*self._labels, *dict(next(iter(known)))])
        for key, histogram in known.items():
            cumulative = list(zip(bounds, accumulate(histogram.counts), strict=True))
            family.add_metric([*self._labels.values(), *dict(key).values()], cumulative, histogram.sum)
        return family

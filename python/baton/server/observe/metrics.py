"""Prometheus metrics, and the meter that measures each request for them.

Metrics that SGLang has keep its names and labels; Baton's own begin with `baton:`.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import product

from msgspec import Struct
from prometheus_client import generate_latest

from baton.core.handoff.events import Cause
from baton.core.kv_cache.tier_calls import Fault
from baton.core.messages import (
    Activity,
    Counters,
    Finish,
    FinishReason,
    KernelChoice,
    Output,
    Prefill,
    PromptReport,
    Sink,
    Source,
    Submit,
    Transfer,
    tokens_by_source,
    total,
)
from baton.engine.messages import Observations, Update
from baton.parallel.topology import Topology
from baton.server.group import FrontEndGroup
from baton.server.observe.rank_metrics import RankMetrics, rank_labels
from baton.server.observe.record import RequestRecord
from baton.server.observe.series import (
    Counted,
    EventCollector,
    GaugeCollector,
    Histogram,
    Labels,
    MergedCollector,
    Number,
    Table,
    Throughput,
    buckets,
)
from baton.server.types import Backend
from baton.utils.modes import Mode

_ONE_RANK = Topology()
_RANK_LABELS = rank_labels(_ONE_RANK, 0)  # events are counted for the whole worker, under its first rank
_COARSE = (1, 2, 5)
_READ_SOURCES = Source.HOST, Source.STORAGE, Source.PEER
_HISTOGRAMS = {
    "sglang:time_to_first_token_seconds": ("From arrival to the first token", buckets(1e-3, 6)),
    "sglang:inter_token_latency_seconds": ("Between tokens of one sample", buckets(1e-3, 4)),
    "sglang:request_time_per_output_token_seconds": ("A request's mean time between tokens", buckets(1e-3, 4)),
    "sglang:e2e_request_latency_seconds": ("From arrival to the last token", buckets(1e-2, 6)),
    "sglang:queue_time_seconds": ("From arrival to holding KV blocks", buckets(1e-3, 6)),
    "sglang:per_stage_req_latency_seconds": ("A request's time in one stage", buckets(1e-4, 7, _COARSE)),
    "sglang:prompt_tokens_histogram": ("Prompt tokens of a request", buckets(10, 6, _COARSE)),
    "sglang:generation_tokens_histogram": ("Tokens of a reply", buckets(1, 6, _COARSE)),
    "sglang:kv_transfer_total_mb": ("MiB of a hand-off", buckets(0.1, 6, _COARSE)),
    "sglang:kv_transfer_speed_gb_s": ("GiB of a hand-off over its latency", buckets(0.01, 5)),
    "sglang:kv_transfer_latency_ms": ("From the first offer to the confirmation", buckets(0.1, 6)),
    "sglang:kv_transfer_bootstrap_ms": ("Waiting for the other side of a hand-off", buckets(0.1, 7, _COARSE)),
    "sglang:kv_transfer_alloc_ms": ("Waiting for a hand-off's blocks", buckets(0.1, 7, _COARSE)),
    "sglang:decode_deferred_kv_release_seconds": ("A hand-off's time in quarantine", buckets(1e-3, 6, _COARSE)),
    "baton:prefetch_seconds": ("A read from a prefix source, hit or miss", buckets(1e-4, 6, _COARSE)),
}
_NUMBERS = {
    "sglang:decode_deferred_kv_release_total": "Hand-offs whose blocks have left quarantine",
    "sglang:num_requests_total": "Requests that have ended",
    "sglang:num_aborted_requests_total": "Requests that were aborted",
    "sglang:prompt_tokens_total": "Prompt tokens of requests that have ended",
    "sglang:generation_tokens_total": "Tokens generated for requests that have ended",
    "sglang:cached_tokens_total": "Prompt tokens found in a prefix cache, by source",
    "baton:prefetched_tokens_total": "Tokens read from a prefix source, also for preempted requests",
    "baton:prefix_source_faults_total": "Reads from a prefix source, and writes to the store, that failed",
    "sglang:num_bootstrap_failed_reqs_total": "Hand-offs whose peer was unreachable or did not match",
    "sglang:num_transfer_failed_reqs_total": "Hand-offs that failed in any other way",
    "sglang:http_requests_total": "HTTP requests that have begun",
    "sglang:http_requests_active": "HTTP requests that have begun and not ended",
    "sglang:http_responses_total": "HTTP requests that have ended",
    "baton:failed_requests_total": "Requests that were accepted and ended with an error",
    "baton:handoff_tokens_total": "Tokens whose KV cache was handed off",
    "baton:handoff_bytes_total": "Bytes handed off",
    "baton:handoff_failures_total": "Hand-offs that failed, by cause",
    "baton:handoff_fallbacks_total": "Prompts computed here after a failed hand-off, by cause",
    "baton:kernel_fallbacks": "Implementations of an operation that failed at start-up, and gave way to another",
    "baton:dropped_traces_total": "Requests whose spans did not reach the collector",
}
# By SGLang's name for the nearest stage, if it has one.
_STAGES = {
    Activity.QUEUE: "prefill_waiting",
    Activity.PREFETCH: "prefetch",
    Activity.PREFILL: "prefill_forward",
    Activity.WAIT_FOR_BLOCKS: "decode_bootstrap",
    Activity.TRANSFER: "decode_transferred",
    Activity.FAILED_HANDOFF: "failed_handoff",
    Activity.FIRST_TOKEN: "decode_waiting",
}
_TRANSFER_MEASURES: dict[str, Callable[[Transfer], float]] = {
    "sglang:kv_transfer_total_mb": lambda transfer: transfer.size_bytes / 2**20,
    "sglang:kv_transfer_speed_gb_s": lambda transfer: transfer.gib_per_s,
    "sglang:kv_transfer_latency_ms": lambda transfer: transfer.latency_s * 1e3,
    "sglang:kv_transfer_bootstrap_ms": lambda transfer: transfer.bootstrap_s * 1e3,
    "sglang:kv_transfer_alloc_ms": lambda transfer: transfer.alloc_s * 1e3,
}


class _TakeCounted(Struct, frozen=True):
    """Asks another front end for its counts, of the models that the first has metrics for."""

    models: list[str]


class Metrics:
    """A server's Prometheus series for one model.

    Series are made at the start: one that appeared only with its first event would hide that from rate().
    """

    def __init__(self, model_name: str, mode: Mode, backend: Backend, topology: Topology = _ONE_RANK) -> None:
        self.model_name = model_name
        self.mode = mode
        self.last_transfer: Transfer | None = None
        self.throughput = Throughput(topology.dp_ranks)
        self._labels = labels = {"model_name": model_name, "engine_type": mode.value}
        self._events = EventCollector(labels, _NUMBERS, _HISTOGRAMS)
        self._ranks = RankMetrics(labels, backend, topology, self.throughput)
        self._collector = MergedCollector([self._events, self._ranks])
        self._models = {model_name: self}
        self._counted = Counters()
        self._cached_tokens = {each: self.series("sglang:cached_tokens_total", cache_source=each) for each in Source}
        self._requests = {streamed: _RequestSeries(self._events, streamed) for streamed in (False, True)}
        self._queue_time = self._events.histogram("sglang:queue_time_seconds", **_RANK_LABELS)
        self._stages = {activity: self._stage(stage) for activity, stage in _STAGES.items()}
        self._quarantine_time = self._events.histogram("sglang:decode_deferred_kv_release_seconds", **_RANK_LABELS)
        self._released = self.series("sglang:decode_deferred_kv_release_total", **_RANK_LABELS, outcome="drained")
        self._of_transfers = list(self._transfer_histograms())
        for cause in Cause:
            self._count_failure(cause, failures=0, fallbacks=0)
        self._count_transferred(0, 0)
        for source, fault in product(_READ_SOURCES if mode is not Mode.GATEWAY else (), Fault):
            self.series("baton:prefetched_tokens_total", source=source)
            self.series("baton:prefix_source_faults_total", source=source, cause=fault)
            self._events.histogram("baton:prefetch_seconds", source=source)

    def switch_role(self, mode: Mode, counters: Sequence[Counters]) -> None:
        self.mode, self._labels["engine_type"] = mode, mode.value
        self._counted = total([Counters(), *counters])
        self._of_transfers = list(self._transfer_histograms())

    def render(self) -> bytes:
        return generate_latest(self._collector)

    def series(self, name: str, **labels: str) -> Number:
        return self._events.number(name, **labels)

    def add_gauges(self, read: Callable[[], Iterable[tuple[Labels, Table]]]) -> None:
        self._collector.parts.append(GaugeCollector(self._labels, read))

    def include(self, other: "Metrics") -> None:
        """Renders another model's series with its own."""
        self._collector.parts.append(other._collector)
        self._models[other.model_name] = other

    def share(self, group: FrontEndGroup) -> None:
        """Has the first front end take over what the others have counted, whenever it is about to be read."""
        group.gather(lambda: _TakeCounted(list(self._models)), dict[str, Counted], self._add)
        group.handle(_TakeCounted, self._take)

    def _take(self, request: _TakeCounted) -> dict[str, Counted]:
        taken = {name: Counted() for name in request.models if name in self._models}
        for name, counted in taken.items():
            self._models[name]._events.move_to(counted)
            self._models[name].throughput.move_to(counted)
        return taken

    def _add(self, taken: dict[str, Counted]) -> None:
        for name, counted in taken.items():
            self._models[name]._events.add(counted)
            self._models[name].throughput.add(counted)

    def count_kernel_fallbacks(self, kernels: Mapping[str, KernelChoice]) -> None:
        for operation, choice in kernels.items():
            self.series("baton:kernel_fallbacks", operation=operation).inc(len(choice.rejected))

    def meter(
        self,
        request: Submit | Prefill,
        sink: Sink,
        streamed: bool,
        on_end: Sequence[Callable[[RequestRecord], None]] = (),
    ) -> Sink:
        """A sink that measures what passes through it."""
        return _RequestMeter(self, self._requests[streamed], request, sink, on_end).observe

    def http_started(self, route: str, method: str) -> None:
        """`route` is a pattern and not a client's path, since each one makes series that stay."""
        self.series("sglang:http_requests_total", endpoint=route, method=method).inc()
        self.series("sglang:http_requests_active", endpoint=route, method=method).inc()

    def http_ended(self, route: str, method: str, status: int) -> None:
        self.series("sglang:http_requests_active", endpoint=route, method=method).inc(-1)
        self.series("sglang:http_responses_total", endpoint=route, method=method, status_code=str(status)).inc()

    def observe_engine(self, update: Update) -> None:
        self._ranks.observe(update)
        # An optimistic prefill ends with no report, so a prefill worker knows its prompts from the engine's updates.
        if self.mode is Mode.PREFILL:
            old, new = self._counted, total(update.counters)
            self._counted, before = new, old.cached_by_source
            cached = {source: tokens - before[source] for source, tokens in new.cached_by_source.items()}
            self._count_prompt(sum(cached.values()) + new.prefill_tokens - old.prefill_tokens, cached)
        for observed in update.observations:
            self._count_observations(observed)

    def _count_observations(self, observed: Observations) -> None:
        for read in observed.prefetches:
            self.series("baton:prefetched_tokens_total", source=read.source).inc(read.tokens)
            if read.seconds is not None:
                self._events.histogram("baton:prefetch_seconds", source=read.source).observe(read.seconds)
            if read.fault is not None:
                self.series("baton:prefix_source_faults_total", source=read.source, cause=read.fault).inc()
        for failure in observed.failures:
            self._count_failure(failure.cause, failures=1, fallbacks=failure.fell_back)
        for seconds in observed.quarantines_s:
            self._quarantine_time.observe(seconds)
            self._released.inc()
        for transfer in observed.transfers:
            self.last_transfer = transfer
            self._count_transferred(transfer.tokens, transfer.size_bytes)
            for histogram, measure in self._of_transfers:
                histogram.observe(measure(transfer))

    def observe_report(self, prompt_tokens: int, report: PromptReport) -> None:
        if self.mode is not Mode.PREFILL:
            self._count_prompt(prompt_tokens, tokens_by_source(report.hits))
        self._queue_time.observe(report.queue_s)
        spent_s: dict[Activity, float] = defaultdict(float)
        for period in report.timeline:
            spent_s[period.activity] += period.end_s - period.start_s
        for activity, seconds in spent_s.items():
            self._stages[activity].observe(seconds)

    def _stage(self, stage: str) -> Histogram:
        return self._events.histogram("sglang:per_stage_req_latency_seconds", **_RANK_LABELS, stage=stage)

    def _transfer_histograms(self) -> Iterator[tuple[Histogram, Callable[[Transfer], float]]]:
        if self.mode.hands_off:
            for name, measure in _TRANSFER_MEASURES.items():
                yield self._events.histogram(name, **_RANK_LABELS), measure
        if self.mode is Mode.PREFILL:
            yield self._queue_time, lambda transfer: transfer.alloc_s
            yield self._stage("prefill_bootstrap"), lambda transfer: transfer.bootstrap_s
            yield self._stage("prefill_transfer_kv_cache"), lambda transfer: transfer.latency_s

    def _count_prompt(self, tokens: int, cached: Mapping[Source, int]) -> None:
        for source, count in cached.items():
            self._cached_tokens[source].inc(count)
        self.throughput.count_prompt(tokens, sum(cached.values()))

    def _count_transferred(self, tokens: int, size_bytes: int) -> None:
        self.series("baton:handoff_tokens_total").inc(tokens)
        self.series("baton:handoff_bytes_total").inc(size_bytes)

    def _count_failure(self, cause: Cause, failures: int, fallbacks: int) -> None:
        stage = "bootstrap" if cause in (Cause.UNREACHABLE, Cause.MISMATCH) else "transfer"
        self.series(f"sglang:num_{stage}_failed_reqs_total", **_RANK_LABELS).inc(failures)
        self.series("baton:handoff_failures_total", cause=cause).inc(failures)
        self.series("baton:handoff_fallbacks_total", cause=cause).inc(fallbacks)


class _RequestSeries:
    """The series of either streamed requests or the others."""

    def __init__(self, events: EventCollector, streamed: bool) -> None:
        kind = {"is_streaming": str(streamed).lower()}
        self.first_token = events.histogram("sglang:time_to_first_token_seconds", **kind)
        self.between_tokens = events.histogram("sglang:inter_token_latency_seconds")
        self.per_token = events.histogram("sglang:request_time_per_output_token_seconds", **kind)
        self._latency = events.histogram("sglang:e2e_request_latency_seconds", **kind)
        self._prompt_sizes = events.histogram("sglang:prompt_tokens_histogram")
        self._reply_sizes = events.histogram("sglang:generation_tokens_histogram")
        self._ended = events.number("sglang:num_requests_total", **kind)
        self._prompt_tokens = events.number("sglang:prompt_tokens_total", **kind)
        self._generated_tokens = events.number("sglang:generation_tokens_total", **kind)
        self._aborted = events.number("sglang:num_aborted_requests_total")
        self._failed = events.number("baton:failed_requests_total")

    def count_end(self, record: RequestRecord) -> None:
        self._ended.inc()
        self._prompt_tokens.inc(record.prompt_tokens)
        self._generated_tokens.inc(record.generated_tokens)
        self._latency.observe(record.end_s)
        self._aborted.inc(any(finish.reason is FinishReason.ABORT for finish in record.finishes))
        self._failed.inc(record.error is not None)
        self._prompt_sizes.observe(record.prompt_tokens)
        self._reply_sizes.observe(record.generated_tokens)


class _RequestMeter:
    """A sink that times one request's outputs on their way to another sink, and fills in its `RequestRecord`."""

    def __init__(
        self,
        metrics: Metrics,
        series: _RequestSeries,
        request: Submit | Prefill,
        sink: Sink,
        on_end: Sequence[Callable[[RequestRecord], None]],
    ) -> None:
        self._series = series
        self._metrics = metrics
        self._throughput = metrics.throughput
        self._sink = sink
        self._on_end = on_end
        self._record = RequestRecord(len(request.prompt), len(request.samples), isinstance(request, Prefill))
        self._arrived_s = time.monotonic()
        self._has_report = False
        self._last_token_s: dict[int, float] = {}  # by sample
        self._later_tokens = 0  # those after a sample's first step
        self._later_s = 0.0

    def observe(self, output: Output) -> None:
        """Runs for every token."""
        if tokens := len(output.tokens):
            now_s = self._throughput.count_generated(tokens)
            if (last_s := self._last_token_s.get(output.sample)) is not None:
                self._series.between_tokens.observe(now_s - last_s, tokens)
                self._later_s += now_s - last_s
                self._later_tokens += tokens
            self._last_token_s[output.sample] = now_s
            self._record.generated_tokens += tokens
        if output.report is not None and not self._has_report:
            self._begin(output.report, has_answer=bool(tokens or output.embedding))
        if output.finish is not None:
            self._finish(output.finish)
        self._sink(output)

    def _begin(self, report: PromptReport, has_answer: bool) -> None:
        record, self._has_report = self._record, True
        record.cached = tokens_by_source(report.hits)
        record.timeline, record.transfer = report.timeline, report.transfer
        self._metrics.observe_report(record.prompt_tokens, report)
        if has_answer:
            record.first_token_s = time.monotonic() - self._arrived_s
            self._series.first_token.observe(record.first_token_s)

    def _finish(self, finish: Finish) -> None:
        record = self._record
        record.finishes.append(finish)
        if len(record.finishes) < record.samples:
            return
        record.end_s = time.monotonic() - self._arrived_s
        self._series.count_end(record)
        if self._later_tokens:
            self._series.per_token.observe(self._later_s / self._later_tokens)
        for tell in self._on_end:
            tell(record)

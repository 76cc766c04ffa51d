"""Prometheus metrics. Those that SGLang has keep its names and labels; Baton's own begin with `baton:`."""

import time
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics, generate_latest

from baton.core.handoff.io import Cause
from baton.core.messages import FinishReason, Output, Prefill, Sink, Submit, Transfer
from baton.engine.wire import Update
from baton.parallel.topology import Place, Topology
from baton.server.backend import Backend
from baton.server.rank_metrics import RankMetrics, rank_labels
from baton.server.traffic import Traffic

disable_created_metrics()  # type: ignore[no-untyped-call]

_ONE_RANK = Topology()
_RANK_LABELS = rank_labels(Place())  # events are counted for the whole worker, under its first rank

# name: (help, least bucket, decades of buckets)
_HISTOGRAMS = {
    "sglang:time_to_first_token_seconds": ("From arrival to the first token", 1e-3, 6),
    "sglang:inter_token_latency_seconds": ("Between tokens of one sample", 1e-3, 4),
    "sglang:e2e_request_latency_seconds": ("From arrival to the last token", 1e-2, 6),
    "sglang:queue_time_seconds": ("From arrival to holding blocks", 1e-3, 6),
    "sglang:prompt_tokens_histogram": ("Prompt tokens of a request", 10, 5),
    "sglang:generation_tokens_histogram": ("Tokens of a reply", 1, 5),
    "sglang:kv_transfer_total_mb": ("MiB of a hand-off", 0.1, 6),
    "sglang:kv_transfer_speed_gb_s": ("GiB of a hand-off over its latency", 0.01, 5),
    "sglang:kv_transfer_latency_ms": ("From the first offer to the confirmation", 0.1, 6),
    "sglang:kv_transfer_bootstrap_ms": ("Waiting for the other side of a hand-off", 0.1, 6),
    "sglang:kv_transfer_alloc_ms": ("Waiting for a hand-off's blocks", 0.1, 6),
}
_COUNTERS = {
    "sglang:num_requests_total": "Requests that have ended",
    "sglang:num_aborted_requests_total": "Requests that were aborted",
    "sglang:prompt_tokens_total": "Prompt tokens of requests that have ended",
    "sglang:generation_tokens_total": "Tokens generated for requests that have ended",
    "sglang:cached_tokens_total": "Prompt tokens found in a prefix cache",
    "sglang:num_bootstrap_failed_reqs_total": "Hand-offs whose peer was unreachable or did not match",
    "sglang:num_transfer_failed_reqs_total": "Hand-offs that failed in any other way",
    "sglang:http_requests_total": "HTTP requests that have begun",
    "sglang:http_responses_total": "HTTP requests that have ended",
    "baton:handoff_tokens_total": "Tokens whose cache was handed off",
    "baton:handoff_bytes_total": "Bytes handed off",
    "baton:handoff_failures_total": "Hand-offs that failed, by cause",
    "baton:handoff_fallbacks_total": "Prompts computed here after a failed hand-off, by cause",
    "baton:resumed_streams_total": "Samples that the gateway moved to another decode worker",
}


class Metrics:
    def __init__(self, model_name: str, engine_type: str, backend: Backend, topology: Topology = _ONE_RANK) -> None:
        self.last_transfer: Transfer | None = None
        self.traffic = Traffic(topology.dp_ranks)
        self._labels = {"model_name": model_name, "engine_type": engine_type}
        self._registry = CollectorRegistry()
        self._families: dict[str, Counter | Histogram] = {}
        self._ranks = RankMetrics(self._labels, backend, topology, self.traffic)
        self._registry.register(self._ranks)
        # A series that appears only with its first failure would hide that failure from rate().
        for cause in Cause:
            self._count_failure(cause, failures=0, fallbacks=0)
        self._count_transferred(0, 0)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def series(self, name: str, **labels: str) -> Any:
        labels = self._labels | labels
        if name not in self._families and name in _COUNTERS:
            self._families[name] = Counter(name, _COUNTERS[name], labels, registry=self._registry)
        elif name not in self._families:
            help, least, decades = _HISTOGRAMS[name]
            buckets = [float(f"{least * step * 10**d:.3g}") for d in range(decades) for step in (1, 1.5, 2, 3, 5, 7)]
            self._families[name] = Histogram(name, help, labels, registry=self._registry, buckets=buckets)
        return self._families[name].labels(**labels)

    def meter(self, request: Submit | Prefill, sink: Sink, streamed: bool) -> Sink:
        """A sink that measures what passes through it."""
        meter = _RequestMeter(self, request, str(streamed).lower())

        def measured(output: Output) -> None:
            meter.observe(output)
            sink(output)

        return measured

    def http_started(self, route: str, method: str) -> None:
        self.series("sglang:http_requests_total", endpoint=route, method=method).inc()

    def http_ended(self, route: str, method: str, status: int) -> None:
        self.series("sglang:http_responses_total", endpoint=route, method=method, status_code=str(status)).inc()

    def observe_engine(self, update: Update) -> None:
        self._ranks.observe(update)
        for failure in update.failures:
            self._count_failure(failure.cause, failures=1, fallbacks=failure.fell_back)
        for transfer in update.transfers:
            self.last_transfer = transfer
            self._count_transferred(transfer.tokens, transfer.size_bytes)
            for name, value in {
                "total_mb": transfer.size_bytes / 2**20,
                "speed_gb_s": transfer.gib_per_s,
                "latency_ms": transfer.latency_s * 1e3,
                "bootstrap_ms": transfer.bootstrap_s * 1e3,
                "alloc_ms": transfer.alloc_s * 1e3,
            }.items():
                self.series(f"sglang:kv_transfer_{name}", **_RANK_LABELS).observe(value)

    def _count_transferred(self, tokens: int, size_bytes: int) -> None:
        self.series("baton:handoff_tokens_total").inc(tokens)
        self.series("baton:handoff_bytes_total").inc(size_bytes)

    def _count_failure(self, cause: Cause, failures: int, fallbacks: int) -> None:
        stage = "bootstrap" if cause in (Cause.UNREACHABLE, Cause.MISMATCH) else "transfer"
        self.series(f"sglang:num_{stage}_failed_reqs_total", **_RANK_LABELS).inc(failures)
        self.series("baton:handoff_failures_total", cause=cause).inc(failures)
        self.series("baton:handoff_fallbacks_total", cause=cause).inc(fallbacks)


class _RequestMeter:
    def __init__(self, metrics: Metrics, request: Submit | Prefill, is_streaming: str) -> None:
        self._metrics = metrics
        self._is_streaming = is_streaming
        self._prompt_tokens = len(request.prompt)
        self._unfinished = len(request.samples)
        self._arrived_s = time.monotonic()
        self._last_token_s: dict[int, float] = {}
        self._between_tokens = metrics.series("sglang:inter_token_latency_seconds")
        self._generated = 0
        self._was_aborted = False

    def observe(self, output: Output) -> None:
        now_s = time.monotonic()
        if (output.tokens or output.embedding) and not self._last_token_s and output.report is not None:
            self._series("sglang:time_to_first_token_seconds").observe(now_s - self._arrived_s)
            self._metrics.series("sglang:queue_time_seconds", **_RANK_LABELS).observe(output.report.queue_s)
            self._metrics.series("sglang:cached_tokens_total", cache_source="device").inc(output.report.cached_tokens)
            self._metrics.traffic.count_prompt(self._prompt_tokens, output.report.cached_tokens)
        if output.tokens:
            if (last_s := self._last_token_s.get(output.sample)) is not None:
                self._between_tokens.observe((now_s - last_s) / len(output.tokens))
            self._last_token_s[output.sample] = now_s
            self._generated += len(output.tokens)
            self._metrics.traffic.count_generated(len(output.tokens))
        if output.finish is not None:
            self._was_aborted |= output.finish.reason is FinishReason.ABORT
            self._unfinished -= 1
            if not self._unfinished:
                self._end(now_s)

    def _end(self, now_s: float) -> None:
        self._series("sglang:num_requests_total").inc()
        self._series("sglang:prompt_tokens_total").inc(self._prompt_tokens)
        self._series("sglang:generation_tokens_total").inc(self._generated)
        self._series("sglang:e2e_request_latency_seconds").observe(now_s - self._arrived_s)
        self._metrics.series("sglang:num_aborted_requests_total").inc(self._was_aborted)
        self._metrics.series("sglang:prompt_tokens_histogram").observe(self._prompt_tokens)
        self._metrics.series("sglang:generation_tokens_histogram").observe(self._generated)

    def _series(self, name: str) -> Any:
        return self._metrics.series(name, is_streaming=self._is_streaming)

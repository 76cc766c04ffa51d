"""Sends each ended request to an OpenTelemetry collector. Only this module needs the `tracing` extra."""

import logging
import os
import queue
import re
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from baton.core.messages import Activity
from baton.server.observe.metrics import Metrics
from baton.server.observe.record import Origin, RequestRecord, clipped
from baton.utils.errors import StartupError
from baton.utils.modes import Mode
from baton.utils.version import __version__

logger = logging.getLogger(__name__)

MAX_QUEUED = 4096  # requests
_BATCH = 256
_LINGER_S = 0.5  # for others to join a batch
_LAST_EXPORT_S = 2.0

_Attributes = dict[str, str | int]


class _Ended(NamedTuple):
    """A request that has ended, and waits for its spans to be made."""

    rid: str
    traceparent: str
    record: RequestRecord
    end_ns: int

    def at(self, seconds: float) -> int:
        return self.end_ns + round((seconds - self.record.end_s) * 1e9)


class Tracer:
    """The exporter of traces. The event loop only queues a record; a thread makes its spans and sends them.

    OpenTelemetry's `BatchSpanProcessor` would not do. It takes finished spans, which the event loop would have to
    build. When it is full it drops single spans and not whole requests, and tells no caller, so
    `baton:dropped_traces_total` could not count them. And its shutdown waits up to 30 s for a collector that hangs.
    """

    def __init__(self, endpoint: str, metrics: Metrics) -> None:
        self._exporter = _exporter(endpoint)
        self._model_name = metrics.model_name
        self._metrics = metrics  # whose role can change
        service = os.environ.get("OTEL_SERVICE_NAME") or f"baton-{metrics.mode}"
        provider = TracerProvider(resource=Resource.create({"service.name": service}), shutdown_on_exit=False)
        self._tracer = provider.get_tracer("baton", __version__)
        # One for each thread that counts.
        self._overflowed = metrics.series("baton:dropped_traces_total", cause="queue_full")
        self._undelivered = metrics.series("baton:dropped_traces_total", cause="export_failed")
        self._queue: queue.Queue[_Ended | None] = queue.Queue(MAX_QUEUED)  # None only wakes the thread
        self._closing = threading.Event()
        self._is_failing = False
        self._thread = threading.Thread(target=self._run, name="baton-tracing", daemon=True)
        self._thread.start()

    def send(self, origin: Origin, record: RequestRecord) -> None:
        ended = _Ended(clipped(origin.rid), clipped(origin.traceparent or ""), record, time.time_ns())
        try:
            self._queue.put_nowait(ended)
        except queue.Full:
            self._overflowed.inc()

    def close(self) -> None:
        self._closing.set()
        with suppress(queue.Full):
            self._queue.put_nowait(None)
        self._thread.join(_LAST_EXPORT_S)
        self._exporter.shutdown()

    def _run(self) -> None:
        while not (self._closing.is_set() and self._queue.empty()):
            batch = [self._queue.get()]
            if self._queue.qsize() < _BATCH:
                self._closing.wait(_LINGER_S)
            batch += [self._queue.get() for _ in range(min(_BATCH - 1, self._queue.qsize()))]
            self._export([ended for ended in batch if ended is not None])

    def _export(self, batch: list[_Ended]) -> None:
        traces = [spans for ended in batch if (spans := self._spans(ended))]
        if not traces:
            return
        has_failed = self._exporter.export([span for spans in traces for span in spans]) != SpanExportResult.SUCCESS
        self._undelivered.inc(has_failed * len(traces))
        if has_failed and not self._is_failing:
            logger.warning("The collector at --otlp-traces-endpoint takes no spans; they are dropped until it does")
        elif self._is_failing and not has_failed:
            logger.info("The collector takes spans again")
        self._is_failing = has_failed

    def _spans(self, ended: _Ended) -> list[ReadableSpan]:
        """The request's spans, or none if it is not sampled. A malformed traceparent is as good as none."""
        record = ended.record
        caller = TraceContextTextMapPropagator().extract({"traceparent": ended.traceparent}, Context())
        name = "head_start" if record.is_optimistic else "request"
        root = self._tracer.start_span(name, caller, SpanKind.SERVER, self._attributes(ended), start_time=ended.at(0))
        if record.error is not None:
            root.set_status(StatusCode.ERROR, clipped(record.error))
        root.end(ended.end_ns)
        spans = (root, *self._children(ended, set_span_in_context(root)))
        return [span for span in spans if isinstance(span, ReadableSpan)]

    def _attributes(self, ended: _Ended) -> _Attributes:
        record = ended.record
        return {
            "gen_ai.request.id": ended.rid,
            "gen_ai.request.model": self._model_name,
            "gen_ai.usage.input_tokens": record.prompt_tokens,
            "gen_ai.usage.output_tokens": record.generated_tokens,
            "baton.cached_tokens": record.cached_tokens,
            **{f"baton.cached_tokens.{source}": tokens for source, tokens in record.cached.items() if tokens},
            "baton.samples": record.samples,
            "baton.finish": record.outcome,
            "baton.worker": self._metrics.mode.value,
        }

    def _children(self, ended: _Ended, parent: Context) -> Iterator[Span]:
        def child(name: str, start_s: float, end_s: float, role: Mode, url: str, more: _Attributes) -> Span:
            attributes = {"gen_ai.request.id": ended.rid, "baton.worker": role.value, **more}
            if url:
                attributes["baton.worker_url"] = url
            span = self._tracer.start_span(name, parent, attributes=attributes, start_time=ended.at(start_s))
            span.end(ended.at(end_s))
            return span

        record, mode = ended.record, self._metrics.mode
        here = Mode.DECODE if mode is Mode.GATEWAY else mode
        for period in record.timeline:
            role, sizes = Mode.PREFILL if period.on_peer else here, _Attributes()
            if period.activity is Activity.TRANSFER and (transfer := record.transfer) is not None:
                sizes = {"baton.tokens": transfer.tokens, "baton.bytes": transfer.size_bytes}
            yield child(period.activity.value, period.start_s, period.end_s, role, period.worker, sizes)
        if record.first_token_s is not None:
            url = next((period.worker for period in reversed(record.timeline) if not period.on_peer), "")
            yield child("decode", record.first_token_s, record.end_s, here, url, {})


def _exporter(endpoint: str) -> SpanExporter:
    logging.getLogger("opentelemetry.exporter").setLevel(logging.CRITICAL)  # it would tell of every retry
    if re.fullmatch(r"https?://[^/\s]+\S*", endpoint):
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter

        with suppress(ValueError):
            url = urlsplit(endpoint)
            return HttpExporter(endpoint if url.path.strip("/") else url._replace(path="/v1/traces").geturl())
    elif re.fullmatch(r"[^/\s]+:\d{1,5}", endpoint):
        os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # a front end forks only to exec
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter

        return GrpcExporter(f"http://{endpoint}")  # which means without TLS
    raise StartupError("--otlp-traces-endpoint takes HOST:PORT for gRPC, or an http or https URL.")

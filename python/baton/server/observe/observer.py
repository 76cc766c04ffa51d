"""Watches every request that a front end starts, for metrics, logs and traces."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from baton.core.messages import Prefill, Sink, Submit
from baton.engine.messages import Update
from baton.server.observe.logs import StatusLog, log_end, log_start, log_timeline, request_name
from baton.server.observe.metrics import Metrics
from baton.server.observe.record import Origin, RequestRecord
from baton.utils.errors import StartupError
from baton.utils.logs import LogArgs


@dataclass(frozen=True)
class ObserverOptions:
    """The settings of request logs, the status line and tracing."""

    log_requests: bool = False
    log_timelines: bool = False
    status_steps: int = 40
    otlp_endpoint: str | None = None  # None sends no spans

    @classmethod
    def of(cls, flags: LogArgs, status_steps: int = status_steps) -> "ObserverOptions":
        endpoint = flags.otlp_traces_endpoint if flags.enable_trace else None
        return cls(flags.log_requests, flags.enable_request_time_stats_logging, status_steps, endpoint)


class Observer:
    """The one entry by which a front end feeds its metrics, logs and traces."""

    def __init__(self, metrics: Metrics, options: ObserverOptions) -> None:
        self.metrics = metrics
        self._options = options
        self._status = StatusLog(options.status_steps)
        self._tracer = None
        if options.otlp_endpoint is not None:
            try:
                from baton.server.observe.tracing import Tracer

                self._tracer = Tracer(options.otlp_endpoint, metrics)
            except ImportError as error:
                message = f"--enable-trace needs the `tracing` extra: install baton-llm[tracing] ({error})."
                raise StartupError(message) from None

    def watch(self, request: Submit | Prefill, origin: Origin, sink: Sink) -> Sink:
        on_end: list[Callable[[RequestRecord], None]] = []
        if self._options.log_requests:
            log_start(name := request_name(request, origin), request, origin)
            on_end.append(partial(log_end, name))
        if self._options.log_timelines:
            on_end.append(partial(log_timeline, request_name(request, origin)))
        if self._tracer is not None:
            on_end.append(partial(self._tracer.send, origin))
        return self.metrics.meter(request, sink, origin.streamed, on_end)

    def observe_engine(self, update: Update) -> None:
        self.metrics.observe_engine(update)
        self._status.observe(update)

    def close(self) -> None:
        if self._tracer is not None:
            self._tracer.close()

"""Watches every request that a front end starts, for metrics, logs and traces."""

from dataclasses import dataclass

from baton.core.messages import Prefill, Sink, Submit
from baton.engine.wire import Update
from baton.server.metrics import Metrics


@dataclass(frozen=True)
class Origin:
    """What is known of a request beyond its tokens. One from a gateway has only the defaults."""

    rid: str = ""
    streamed: bool = True
    traceparent: str | None = None


@dataclass(frozen=True)
class ObserverOptions:
    log_requests: bool = False
    log_timelines: bool = False
    status_steps: int = 40
    otlp_endpoint: str | None = None  # None sends no spans


class Observer:
    def __init__(self, metrics: Metrics, options: ObserverOptions) -> None:
        self.metrics = metrics

    def watch(self, request: Submit | Prefill, origin: Origin, sink: Sink) -> Sink:
        return self.metrics.meter(request, sink, origin.streamed)

    def observe_engine(self, update: Update) -> None:
        self.metrics.observe_engine(update)

    def close(self) -> None:
        pass

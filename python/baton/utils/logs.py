"""One log format for every process, and the flags that workers and the gateway have for logs and traces."""

import logging
from dataclasses import dataclass

from baton.utils.flags import flag, without_credentials

LOGS = "Logs and traces"
HTTP_LOGGER = logging.getLogger("baton.http")
HTTP_LOGGER.setLevel(logging.WARNING)  # whatever --log-level is
_LEVELS = ("debug", "info", "warning", "error")


def configure_logging(level: str = "info", name: str = "") -> None:
    """Other libraries are heard only from warnings up."""
    label = f" {name}" if name else ""
    logging.basicConfig(format=f"%(asctime)s %(levelname)s{label}: %(message)s", datefmt="%F %T", force=True)
    logging.getLogger("baton").setLevel(level.upper())


@dataclass(frozen=True, kw_only=True)
class LogArgs:
    log_level: str = flag("info", LOGS, "the least that is logged", choices=_LEVELS)
    log_level_http: str = flag("warning", LOGS, "info or debug logs a line for each HTTP request", choices=_LEVELS)
    log_requests: bool = flag(False, LOGS, "log each request's sizes and parameters, and how it ended")
    enable_request_time_stats_logging: bool = flag(False, LOGS, "log each request's timeline")
    enable_trace: bool = flag(False, LOGS, "send OpenTelemetry spans")
    otlp_traces_endpoint: str = flag(
        "localhost:4317", LOGS, "the collector: HOST:PORT for gRPC, or an HTTP URL", shown=without_credentials
    )

    def start_logging(self, name: str) -> None:
        configure_logging(self.log_level, name)
        HTTP_LOGGER.setLevel(self.log_level_http.upper())

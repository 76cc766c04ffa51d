"""One log format for every process, and the flags that workers and the gateway have for logs and traces."""

import logging
from dataclasses import dataclass

from baton.utils.flags import flag, without_credentials

LOGS = "Logs and traces"
HTTP_LOGGER = logging.getLogger("baton.http")
HTTP_LOGGER.setLevel(logging.WARNING)  # whatever --log-level is
_LEVELS = ("debug", "info", "warning", "error")


def configure_logging(level: str = "info", name: str = "") -> None:
    """Sets the log format and Baton's level. Other libraries log only warnings and errors."""
    label = f" {name}" if name else ""
    logging.basicConfig(format=f"%(asctime)s %(levelname)s{label}: %(message)s", datefmt="%F %T", force=True)
    logging.getLogger("baton").setLevel(level.upper())


@dataclass(frozen=True, kw_only=True)
class LogArgs:
    """The flags for logs and traces, which workers and the gateway share."""

    log_level: str = flag("info", LOGS, choices=_LEVELS)
    """the log level"""
    log_level_http: str = flag("warning", LOGS, choices=_LEVELS)
    """the level of the HTTP access log; info or debug logs a line for each request"""
    log_requests: bool = flag(False, LOGS)
    """log each request's sizes and parameters, and how it ended"""
    enable_request_time_stats_logging: bool = flag(False, LOGS)
    """log how long each request spent in each stage"""
    enable_trace: bool = flag(False, LOGS)
    """export OpenTelemetry traces"""
    otlp_traces_endpoint: str = flag("localhost:4317", LOGS, shown=without_credentials)
    """the OpenTelemetry collector: HOST:PORT for gRPC, or an HTTP URL"""

    def start_logging(self, name: str) -> None:
        configure_logging(self.log_level, name)
        HTTP_LOGGER.setLevel(self.log_level_http.upper())

"""The HTTP headers that become fields of a request's jobs: its trace context, and the DP rank that a router chose.

They are kept in context variables, since `baton.Engine` reads the same bodies and has no headers.
"""

import re
from collections.abc import Mapping
from contextvars import ContextVar

from baton.utils.errors import RequestError

_RANK_HEADER = "X-Data-Parallel-Rank"
_INTEGER = re.compile(r"-?[0-9]{1,20}")

TRACEPARENT: ContextVar[str | None] = ContextVar("traceparent", default=None)
_DP_RANK: ContextVar[str | None] = ContextVar("dp_rank", default=None)


def note_headers(headers: Mapping[str, str]) -> None:
    TRACEPARENT.set(headers.get("traceparent"))
    _DP_RANK.set(headers.get(_RANK_HEADER))


def routed_rank(in_body: int | None) -> int | None:
    """The DP rank that a request names. The header overrides the body, since the router has the last word."""
    if (value := _DP_RANK.get()) is None:
        return in_body
    if not _INTEGER.fullmatch(text := value.strip(" \t")):
        raise RequestError(f"The header {_RANK_HEADER} must be a whole number, not {text[:32]!r}.")
    return int(text)

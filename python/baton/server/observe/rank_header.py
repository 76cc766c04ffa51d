"""The header by which a router names the DP rank of a request, and leaves its body as it is."""

import re
from collections.abc import Iterable
from contextvars import ContextVar

from baton.utils.errors import RequestError

RANK_HEADER = "X-Data-Parallel-Rank"
_NAME = RANK_HEADER.lower().encode()
_INTEGER = re.compile(r"-?[0-9]{1,20}")

# The value in the HTTP request that is being served. `baton.Engine` has none.
_VALUE: ContextVar[bytes | None] = ContextVar("rank_header", default=None)


def note_rank_header(headers: Iterable[tuple[bytes, bytes]]) -> None:
    _VALUE.set(next((value for name, value in headers if name == _NAME), None))


def routed_rank(in_body: int | None) -> int | None:
    """The DP rank that a request names. The header overrides the body, since the router has the last word."""
    if (value := _VALUE.get()) is None:
        return in_body
    if not _INTEGER.fullmatch(text := value.decode("latin-1").strip(" \t")):
        raise RequestError(f"The header {RANK_HEADER} must be a whole number, not {text[:32]!r}.")
    return int(text)

"""Reads a request's body, within limits on its size, its shape, its time, and the memory of all bodies together."""

import asyncio

from fastapi import Request
from starlette.requests import ClientDisconnect

from baton.errors import RequestError
from baton.server.api.gauge import JsonGauge
from baton.server.api.schema import BODY, Json, decode_gauged

MAX_BODY_BYTES = 32 * 2**20
MAX_ARRIVING_BYTES = 512 * 2**20
SMALL_BODY_BYTES = 2**18  # never refused for the sake of others; a connection's own buffers hold as much
BODY_TIMEOUT_S = 120.0

_arriving_bytes = 0


async def read_json(request: Request, if_empty: bytes = b"") -> Json:
    """Whatever the content type says: `curl -d` calls JSON a form."""
    _check_size(int(request.headers.get("content-length", 0)))
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            body = await _gather(request)
    except ClientDisconnect:
        raise RequestError("The connection closed before the request body ended.") from None
    except TimeoutError:
        raise RequestError(f"{BODY} did not arrive within {BODY_TIMEOUT_S:g} s.", status=408) from None
    fields = decode_gauged(body or if_empty)
    if len(body) > SMALL_BODY_BYTES:
        await asyncio.sleep(0.001)  # streams get a turn before the fields are checked
    return fields


async def _gather(request: Request) -> bytearray:
    global _arriving_bytes
    body, gauge = bytearray(), JsonGauge(BODY)
    try:
        async for chunk in request.stream():
            body += chunk
            _arriving_bytes += len(chunk)
            _check_size(len(body))
            if _arriving_bytes > MAX_ARRIVING_BYTES and len(body) > SMALL_BODY_BYTES:
                raise RequestError("Too many large requests are arriving at once; try again.", status=503)
            gauge.feed(chunk)
    finally:
        _arriving_bytes -= len(body)
    return body


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_BODY_BYTES:  # not 413: routers retry that, and count it against the worker
        raise RequestError(f"{BODY} is larger than {MAX_BODY_BYTES} bytes.", code="request_too_large")

"""The bootstrap server, which tells decode workers about a prefill worker, and the client that asks it."""

import asyncio
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Annotated

import aiohttp
import msgspec
from aiohttp import web

from baton.core.handoff.events import Cause
from baton.disaggregation.identity import Identity, PeerError, check_protocol
from baton.utils.net import HEAD_TIMEOUT_S, http_url

ROUTE = "/baton/worker"
_SGLANG_ROUTE = "/route?prefill_dp_rank=-1&prefill_cp_rank=-1&target_tp_rank=-1&target_pp_rank=-1"
_RETRY_DELAYS_S = (0.05, 0.15)
_MAX_REPLY_BYTES = 4 << 20


class Listing(msgspec.Struct, frozen=True):
    """What a prefill worker's bootstrap server says about it."""

    identity: Identity
    port: Annotated[int, msgspec.Meta(gt=0, lt=1 << 16)]  # of its manager, on the bootstrap server's own host


class _VersionOnly(msgspec.Struct):
    """An identity, of which only the protocol's version is read."""

    protocol: int


class _AnyListing(msgspec.Struct):
    """The part of a listing that every version of the protocol keeps."""

    identity: _VersionOnly


@asynccontextmanager
async def serve_bootstrap(listener: socket.socket, listing: Listing) -> AsyncIterator[None]:
    body = msgspec.json.encode(listing)

    async def describe(request: web.Request) -> web.Response:
        return web.Response(body=body, content_type="application/json")

    app = web.Application()
    app.add_routes([web.get(ROUTE, describe), web.get("/health", describe)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1, keepalive_timeout=HEAD_TIMEOUT_S)
    await runner.setup()
    await web.SockSite(runner, listener).start()
    try:
        yield
    finally:
        await runner.cleanup()


async def look_up(addresses: Sequence[str], port: int) -> tuple[str, Listing]:
    """From the first address that answers. Tries again at once after a quick failure. The caller limits the time."""
    async with aiohttp.ClientSession() as session:
        for delay_s in (*_RETRY_DELAYS_S, 0):
            for address in addresses:
                try:
                    return address, await _ask(session, http_url(address, port))
                except (aiohttp.ClientError, ValueError) as error:
                    failure = error
            await asyncio.sleep(delay_s)
    raise PeerError(Cause.UNREACHABLE, f"its bootstrap server cannot be reached: {failure}")


async def _ask(session: aiohttp.ClientSession, url: str) -> Listing:
    status, body = await _get(session, url + ROUTE)
    if status == 404 and (await _get(session, url + _SGLANG_ROUTE))[0] != 404:
        raise PeerError(Cause.MISMATCH, "its bootstrap server is SGLang's, and Baton pairs only with Baton")
    try:
        check_protocol(msgspec.json.decode(body, type=_AnyListing).identity.protocol)
        return msgspec.json.decode(body, type=Listing)
    except (msgspec.DecodeError, RecursionError):
        raise PeerError(Cause.MISMATCH, f"that port is not a Baton bootstrap server (HTTP {status})") from None


async def _get(session: aiohttp.ClientSession, url: str) -> tuple[int, bytes]:
    async with session.get(url, allow_redirects=False) as response:
        body = b""
        while len(body) < _MAX_REPLY_BYTES and (chunk := await response.content.readany()):
            body += chunk
        return response.status, body

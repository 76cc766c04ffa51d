"""The HTTP server's life cycle: 503 while it starts, a drain on SIGTERM, and an exit when its engine dies."""

import asyncio
import logging
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from types import NoneType
from typing import Any, NoReturn

import uvicorn
import uvloop
from msgspec import Struct
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from baton.engine.launch import become_child
from baton.server.api.http import DIRECT_SEND, MAX_BODY_BYTES, ErrorResponse
from baton.server.frontend import Frontend
from baton.server.group import FrontEndGroup, Member
from baton.utils.errors import RequestError, StartupError
from baton.utils.logs import configure_logging
from baton.utils.net import HEAD_TIMEOUT_S, http_url, listen
from baton.utils.process import allow_many_connections, report_failure, shorten_gc_pauses, signal_when_parent_dies
from baton.utils.rpc import decoder, read_frame

logger = logging.getLogger(__name__)

# A step leaves a few objects in each stream until the next. At the default of 700, all would be walked and grow old.
_YOUNG_OBJECTS = 10_000
READY_PREFIX = "Baton is serving"
MAX_HEAD_BYTES = 2**16
_KEEP_ALIVE_S = 300  # routers reuse connections that have been idle for minutes
_LAST_WRITES_S = 1
_SLOW_READERS_S = 60
_FIRST_SPEAKS_S = 1  # when the engine fails, the first front end says why and ends the others


@dataclass(frozen=True)
class Service:
    """A started worker or gateway: its application, its front end, and a future that tells why it failed."""

    app: ASGIApp
    frontend: Frontend
    failure: asyncio.Future[str]


class _Start(Struct, frozen=True):
    """Asks another front end whether it has started. The answer is empty once it has, or else says why it cannot."""


class _Listen(Struct, frozen=True):
    """Has another front end take connections. It is answered by why it cannot, or by nothing."""

    host: str
    port: int
    origins: Sequence[str]


class _Drain(Struct, frozen=True):
    """Has another front end refuse new requests. It is answered once its own have ended."""


class _Server(uvicorn.Server):
    """A uvicorn server that leaves signals alone."""

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `serve` handles them


class _HttpProtocol(HttpToolsProtocol):
    """uvicorn's HTTP protocol, with limits on the size and duration of a request's head.

    uvicorn would keep a URL, headers or trailers of any length, and for any time, before a key is asked for.
    """

    _head_bytes = 0
    _head_deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_awaiting_head()
        self._unset_keepalive_if_required()  # after a reset, uvicorn's timer would hold the last request for minutes
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self.transport.is_closing() or self.transport.get_protocol() is not self:  # it is a WebSocket now
            return
        if self._head_bytes > MAX_HEAD_BYTES:
            self.send_400_response(f"The request's headers are larger than {MAX_HEAD_BYTES} bytes.")
        elif self.cycle is None or self.cycle.response_complete:  # any byte has stopped uvicorn's own timer
            self._await_head()

    def _await_head(self) -> None:
        self._head_deadline = self._head_deadline or self.loop.call_later(HEAD_TIMEOUT_S, self.transport.close)

    def _stop_awaiting_head(self) -> None:
        if self._head_deadline is not None:
            self._head_deadline.cancel()
            self._head_deadline = None

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        self._stop_awaiting_head()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)


class AppSwitch:
    """The outermost ASGI application. It answers 503 until the service has started, and counts open requests."""

    def __init__(self, origins: Sequence[str] = ()) -> None:
        self.open_requests = 0
        self.origins = origins
        self.turn_to(ErrorResponse(RequestError("The server is starting.", status=503)))

    def turn_to(self, app: ASGIApp) -> None:
        """Serves `app`, behind CORS: a preflight has no key, and a page must be able to read a refusal."""
        cors = CORSMiddleware(app, self.origins, ["*"], ["*"], expose_headers=["x-request-id"])
        self._app = cors if self.origins else app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_http = scope["type"] == "http"
        self.open_requests += is_http
        scope[DIRECT_SEND] = send
        try:
            await self._app(scope, receive, send)
        finally:
            self.open_requests -= is_http

    async def drain(self, frontend: Frontend) -> None:
        """Waits for the requests in progress, and then for slow readers, who may be far behind their last token."""
        if not await frontend.drain():
            logger.warning("Generation is still paused, so the requests in progress end with errors")
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(_SLOW_READERS_S):
                while self.open_requests:
                    await asyncio.sleep(0.05)


@asynccontextmanager
async def serving(
    host: str,
    port: int,
    starting: AbstractAsyncContextManager[Service],
    switch: AppSwitch | None = None,
    front_ends: int = 1,
) -> AsyncIterator[Service]:
    """Takes the port before anything slow begins. The service stops first, so open requests still get its errors."""
    switch = switch or AppSwitch()
    if front_ends > 1:
        listen(host, port, "--port").close()  # another server's shared port would let this one in
    async with _http_server(listen(host, port, "--port", is_shared=front_ends > 1), switch), starting as service:
        await _start_other_front_ends(service.frontend.group, _Listen(host, port, switch.origins))
        switch.turn_to(service.app)
        shorten_gc_pauses(_YOUNG_OBJECTS)
        yield service


async def _start_other_front_ends(group: FrontEndGroup, where: _Listen) -> None:
    """Waits until all have started, and only then has them listen: a request to one may need an answer from each."""
    if group.failure is None:  # there are no others
        return
    for phase in (_Start(), where):
        problems = asyncio.gather(*group.ask_others(phase, str))
        waits: list[asyncio.Future[Any]] = [problems, group.failure]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        if problem := group.failure.result() if group.failure.done() else max(problems.result()):
            raise StartupError(problem)


@asynccontextmanager
async def _http_server(listener: socket.socket, switch: AppSwitch) -> AsyncIterator[None]:
    config = uvicorn.Config(
        switch,
        http=_HttpProtocol,
        lifespan="off",
        proxy_headers=False,
        log_config=None,
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=_LAST_WRITES_S,
        backlog=4096,
        ws="websockets-sansio",
        ws_max_size=MAX_BODY_BYTES,
        ws_per_message_deflate=False,
    )
    # Routers probe every worker's port for gRPC, and the sender of a malformed request is told so by its 400.
    logging.getLogger("uvicorn.error").addFilter(lambda record: record.msg != "Invalid HTTP request received.")
    server = _Server(config)
    with listener:
        running = asyncio.create_task(server.serve([listener]))
        try:
            yield
        finally:
            server.should_exit = True
            await running


async def serve(
    host: str,
    port: int,
    starting: AbstractAsyncContextManager[Service],
    origins: Sequence[str] = (),
    front_ends: int = 1,
) -> int:
    switch = AppSwitch(origins)
    async with serving(host, port, starting, switch, front_ends) as service:
        frontend, group = service.frontend, service.frontend.group
        print(f"{READY_PREFIX} {frontend.card.served_model_name} at {http_url(host, port)}", flush=True)
        failure = asyncio.ensure_future(_first_of([service.failure, *filter(None, [group.failure])]))
        return await supervise(
            failure, lambda: asyncio.gather(switch.drain(frontend), *group.ask_others(_Drain(), NoneType))
        )


async def _first_of(failures: Sequence[asyncio.Future[str]]) -> str:
    await asyncio.wait(failures, return_when=asyncio.FIRST_COMPLETED)
    return next(failure.result() for failure in failures if failure.done())


def run_other_front_end(
    kind: Any, start: Callable[[Any, FrontEndGroup, Member], AbstractAsyncContextManager[Service]]
) -> NoReturn:
    """Runs a front end other than the first, with settings of this `kind`. It lives until the first has it stop."""
    become_child("baton-front-end")
    signal_when_parent_dies(signal.SIGKILL)
    try:
        member: Member = decoder(Member).decode(read_frame(sys.stdin.buffer))
    except EOFError:
        os._exit(1)

    async def main() -> NoReturn:
        group = FrontEndGroup(member.number, member.size, member.counts)
        following = asyncio.create_task(
            _follow_first(group, start(decoder(kind).decode(member.settings), group, member))
        )
        channel = socket.socket(fileno=member.channel)
        await asyncio.wait([following, await group.connect(channel)], return_when=asyncio.FIRST_COMPLETED)
        following.cancel()
        with suppress(asyncio.CancelledError):
            await following
        os._exit(1)

    configure_logging()
    uvloop.run(main())
    raise AssertionError("unreachable")


async def _follow_first(group: FrontEndGroup, starting: AbstractAsyncContextManager[Service]) -> None:
    loop = asyncio.get_running_loop()
    asked: asyncio.Future[_Listen] = loop.create_future()
    started: asyncio.Future[str] = loop.create_future()
    answer: asyncio.Future[str] = loop.create_future()

    def on_listen(request: _Listen) -> asyncio.Future[str]:
        asked.set_result(request)
        return answer

    group.handle(_Start, lambda start: started)
    group.handle(_Listen, on_listen)
    try:
        async with AsyncExitStack() as http, starting as service:
            started.set_result("")
            where = await asked
            (switch := AppSwitch(where.origins)).turn_to(service.app)
            await http.enter_async_context(_http_server(listen(where.host, where.port, "--port", True), switch))
            group.handle(_Drain, lambda drain: switch.drain(service.frontend))
            shorten_gc_pauses(_YOUNG_OBJECTS)
            answer.set_result("")
            why = await asyncio.shield(service.failure)
            await asyncio.sleep(_FIRST_SPEAKS_S)
            logger.error("%s", why)
    except StartupError as error:
        (answer if started.done() else started).set_result(str(error))
        await asyncio.Event().wait()


async def supervise(
    failure: asyncio.Future[str], drain: Callable[[], Awaitable[object]], *, may_end_draining: bool = False
) -> int:
    """Returns the exit status. A first SIGTERM lets requests finish; SIGINT, or a second one, does not wait."""
    terminated: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.cancel)
    await asyncio.wait([terminated, failure], return_when=asyncio.FIRST_COMPLETED)
    if not failure.done():
        _interrupt_on(signal.SIGTERM)
        logger.info("Finishing the requests in progress; signal again to stop at once")
        drained: asyncio.Future[Any] = asyncio.ensure_future(drain())
        await asyncio.wait([drained, failure], return_when=asyncio.FIRST_COMPLETED)
        if may_end_draining or not failure.done():
            return 0
    logger.error("%s", failure.result())
    return 1


def _interrupt_on(number: signal.Signals) -> None:
    """The signal cancels the current task once, and is ignored while that cleans up."""
    task = asyncio.current_task()
    assert task is not None
    asyncio.get_running_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())


def run_main(main: Callable[[], Coroutine[Any, Any, int]]) -> NoReturn:
    """Runs a command, and ends the process with one line if it cannot start."""

    async def guarded() -> NoReturn:
        _interrupt_on(signal.SIGINT)
        _interrupt_on(signal.SIGTERM)
        try:
            status = await main()
        except StartupError as error:
            status = report_failure(error)
        except asyncio.CancelledError:
            status = 0
        sys.stdout.flush()
        os._exit(status)  # without waiting for a thread that may be in the middle of a download

    configure_logging()
    allow_many_connections()
    uvloop.run(guarded())
    raise AssertionError("unreachable")

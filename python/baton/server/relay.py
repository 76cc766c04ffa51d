"""A worker as the gateway sees it: the engine's own messages, over one WebSocket."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress

import msgspec
from fastapi import APIRouter, Response, WebSocket, WebSocketDisconnect
from msgspec import Struct
from msgspec.structs import replace

from baton.core.messages import (
    Abort,
    FinishReason,
    Grammar,
    Load,
    Output,
    Prefill,
    SamplingParams,
    Submit,
    Weights,
)
from baton.disaggregation.identity import prove
from baton.errors import RequestError
from baton.modes import Mode
from baton.server.card import ModelCard
from baton.server.job import Refusal
from baton.server.local import LocalWorker

ROUTE = "/baton/relay"
TEXT_ROUTE = "/baton/text"
HEARTBEAT_S = 0.25


class Greeting(Struct, frozen=True):
    card: ModelCard
    fingerprint: dict[str, str]
    weights: Weights
    mode: Mode
    bootstrap_port: int
    proof: bytes  # of the peers' secret, over the `nonce` in the query


class Report(Struct, frozen=True):
    """Sent for each step, and as a heartbeat."""

    outputs: list[Output]
    refusals: dict[int, Refusal]  # by the requests' ids
    load: Load
    takes_requests: bool
    is_full: bool  # its queue is
    is_frozen: bool  # its engine is; a step that is only slow is left to the watchdog
    weights: Weights
    is_paused: bool


_REQUESTS: msgspec.msgpack.Decoder[Submit | Prefill | Abort] = msgspec.msgpack.Decoder(Submit | Prefill | Abort)


def relay_router(worker: LocalWorker, secret: str) -> APIRouter:
    router, frontend = APIRouter(), worker.frontend

    @router.get(TEXT_ROUTE, include_in_schema=False)
    async def text_files() -> Response:
        return Response(msgspec.msgpack.encode(frontend.text_files), media_type="application/msgpack")

    @router.websocket(ROUTE)
    async def relay(socket: WebSocket) -> None:
        if "origin" in socket.headers:  # a browser would let any page open a WebSocket to this host
            await socket.close()
            return
        await socket.accept()
        proof = prove(secret, "worker", socket.query_params.get("nonce", "").encode())
        model = frontend.card, worker.fingerprint, worker.engine.weights
        greeting = Greeting(*model, frontend.mode, frontend.default_bootstrap_port, proof)
        # A frame that is not ours ends this connection only.
        with suppress(WebSocketDisconnect, msgspec.DecodeError, KeyError, UnicodeError, RecursionError):
            await socket.send_bytes(msgspec.msgpack.encode(greeting))
            await _Relay(worker, socket).run()

    return router


class _Relay:
    def __init__(self, worker: LocalWorker, socket: WebSocket) -> None:
        self._frontend = worker.frontend
        self._engine = worker.engine
        self._socket = socket
        self._ids: dict[int, int] = {}  # the gateway's ids, and ours
        self._early_aborts: dict[int, list[Abort]] = {}  # for each request whose grammar is being checked
        self._tasks: set[asyncio.Task[None]] = set()
        self._outputs: list[Output] = []
        self._refusals: dict[int, Refusal] = {}
        self._has_news = asyncio.Event()

    async def run(self) -> None:
        self._spawn(self._report())
        try:
            while True:
                self._handle(_REQUESTS.decode(await self._socket.receive_bytes()))
        finally:
            for task in self._tasks:
                task.cancel()
            for id in list(self._ids.values()):
                self._engine.abort(Abort(id))

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def _handle(self, request: Submit | Prefill | Abort) -> None:
        if isinstance(request, Abort):
            self._abort(request)
        elif isinstance(request, Submit) and request.params.grammar is not None:
            self._early_aborts[request.id] = []
            self._spawn(self._open_if_valid(request, request.params.grammar))
        else:
            self._open(request)

    def _abort(self, abort: Abort) -> None:
        if abort.id in self._early_aborts:
            self._early_aborts[abort.id].append(abort)
        elif abort.id in self._ids:
            self._engine.abort(replace(abort, id=self._ids[abort.id]))

    async def _open_if_valid(self, submit: Submit, grammar: Grammar) -> None:
        """The gateway's other requests do not wait for this."""
        try:
            await self._frontend.grammars.check(grammar.source, "grammar")
        except RequestError as error:
            self._refuse(submit.id, error)
        else:
            self._open(submit)
        for abort in self._early_aborts.pop(submit.id, ()):
            self._abort(abort)

    def _open(self, request: Submit | Prefill) -> None:
        unfinished = len(request.samples)

        def forward(output: Output) -> None:
            nonlocal unfinished
            self._put(replace(output, id=request.id))
            unfinished -= output.finish is not None
            if not unfinished:
                self._ids.pop(request.id, None)

        try:
            self._ids[request.id] = self._frontend.open(self._checked(request), forward)
        except RequestError as error:
            self._refuse(request.id, error)
        if self._frontend.is_full:
            self._has_news.set()

    def _refuse(self, id: int, error: RequestError) -> None:
        self._refusals[id] = Refusal(FinishReason.ERROR, message=error.message, code=error.code)
        self._has_news.set()

    def _checked(self, request: Submit | Prefill) -> Submit | Prefill:
        if isinstance(request, Prefill):
            if self._frontend.mode is not Mode.PREFILL:
                raise RequestError("This is not a prefill worker.")
            self._frontend.check_tokens(
                Submit(0, request.prompt, SamplingParams(0), cache_salt=request.cache_salt, dp_rank=request.dp_rank)
            )
            return request
        if self._frontend.mode is not Mode.DECODE:
            request = replace(request, source=None)
        self._frontend.check_tokens(request)
        return request

    def _put(self, output: Output) -> None:
        self._outputs.append(output)
        self._has_news.set()

    async def _report(self) -> None:
        with suppress(WebSocketDisconnect, RuntimeError):  # `run` sees the end of the connection too
            while True:
                self._has_news.clear()
                outputs, self._outputs = self._outputs, []
                refusals, self._refusals = self._refusals, {}
                engine = self._engine
                health = self._frontend.is_healthy, self._frontend.is_full, engine.is_frozen
                report = Report(outputs, refusals, engine.load, *health, engine.weights, engine.is_paused)
                await self._socket.send_bytes(msgspec.msgpack.encode(report))
                with suppress(TimeoutError):
                    async with asyncio.timeout(HEARTBEAT_S):
                        await self._has_news.wait()

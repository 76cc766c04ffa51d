"""The relay: a worker's WebSocket route, over which a gateway sends it tokenized requests and reads their outputs."""

import asyncio
import hashlib
import hmac
import time
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import msgspec
from fastapi import APIRouter, Response, WebSocket, WebSocketDisconnect
from msgspec import Struct
from msgspec.structs import replace

from baton.core.engine_core import OTHER_WEIGHTS
from baton.core.handoff.protocol import VERSION
from baton.core.messages import (
    Abort,
    Bootstrap,
    Finish,
    FinishReason,
    Load,
    Output,
    Prefill,
    SamplingParams,
    Submit,
    Suspend,
    Weights,
)
from baton.core.shared_params import SharedParams, unpacked
from baton.server.local import LocalWorker
from baton.server.prefix_index import CacheEvents
from baton.server.text.files import TextFiles
from baton.server.types import ModelCard, Peering, Refusal
from baton.utils.auth import NO_KEYS, Keys, PeerSecrets, prove
from baton.utils.errors import RequestError
from baton.utils.modes import Mode
from baton.utils.rpc import decoder, encode
from baton.utils.tasks import Pacer, call_in_turns

ROUTE = "/baton/relay"
PROOF_HEADER = "x-baton-proof"
TEXT_ROUTE = "/baton/text"
HEARTBEAT_S = 0.25
CLAIM_S = 5.0

T = TypeVar("T")


class TextFormat(Struct, frozen=True):
    """Digests of a model card and its text files, equal for workers that render and parse a request alike."""

    card: bytes
    text: bytes

    @classmethod
    def of(cls, card: ModelCard, text_digest: bytes) -> "TextFormat":
        common = replace(card, served_model_name="", model_path="", tokenizer_path="", context_length=0, load_format="")
        return cls(digest(common), text_digest)


def digest(content: ModelCard | TextFiles) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode(content, order="deterministic")).digest()


class Greeting(Struct, frozen=True):
    """A worker's first message to a gateway, which says what it serves."""

    card: ModelCard
    text_format: TextFormat
    fingerprint: dict[str, str]
    weights: Weights
    mode: Mode
    bootstrap_port: int
    proof: bytes  # of the peers' secret, over the `nonce` in the query
    protocol: int  # of hand-offs, which is raised for these messages too
    peering: Peering = Peering()


def read_greeting(message: bytes) -> Greeting | None:
    """Returns None for another version's greeting, whose other fields may not even decode."""
    is_ours = msgspec.msgpack.decode(message, type=dict).get("protocol") == VERSION
    return msgspec.msgpack.decode(message, type=Greeting) if is_ours else None


class LoadReport(Struct, frozen=True):
    """A worker's outputs, load and health. One is sent for each step, and as a heartbeat."""

    outputs: list[Output]
    refusals: dict[int, Refusal]  # by the requests' ids
    load: Load
    takes_requests: bool
    is_full: bool  # its queue has reached --max-queued-requests
    is_frozen: bool  # its engine has stopped answering; a step that is only slow is left to the watchdog
    weights: Weights
    is_paused: bool
    cache_events: CacheEvents = {}  # the first report's tell all that is cached
    is_prefill: bool | None = None  # of a worker whose role can change
    is_updating: bool = False  # a weight update is in progress
    balancer: int = 0  # the id of the gateway that may change its role, if any claims that


class Claim(Struct, frozen=True, tag=True):
    """A gateway's bid to be the one that switches a worker's role, which it repeats every second."""

    gateway: int


class _Claimed(Struct, frozen=True):
    """Tells a worker's other front ends of a claim, since gateways may be connected to different ones."""

    connection: tuple[int, int]
    claim: Claim


class Claims:
    """The gateways that have claimed a worker lately."""

    def __init__(self) -> None:
        self._heard_s: dict[object, tuple[int, float]] = {}  # by connection

    def add(self, connection: object, claim: Claim, now_s: float) -> None:
        self._heard_s = {other: heard for other, heard in self._heard_s.items() if now_s < heard[1] + CLAIM_S}
        self._heard_s[connection] = claim.gateway, now_s

    def leader(self, now_s: float) -> int:
        return min((gateway for gateway, at_s in self._heard_s.values() if now_s < at_s + CLAIM_S), default=0)


Request = Submit | Prefill | Abort | Suspend | SharedParams | Claim
_REQUESTS: msgspec.msgpack.Decoder[Request] = decoder(Request)


def gateway_proof(secret: str, keys: Keys) -> str:
    """Tells a gateway from a client, which must not get KV events: prompts could be guessed from their hashes."""
    private = PeerSecrets.of(secret, keys).private
    return private and prove(private, "gateway").hex()


def relay_router(worker: LocalWorker, secret: str, keys: Keys = NO_KEYS) -> APIRouter:
    router, frontend, claims = APIRouter(), worker.frontend, Claims()
    text_digest, wanted = digest(frontend.text_files), gateway_proof(secret, keys).encode()
    frontend.group.handle(_Claimed, lambda heard: claims.add(heard.connection, heard.claim, time.monotonic()))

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
        model = frontend.card, TextFormat.of(frontend.card, text_digest), worker.fingerprint, worker.engine.weights
        greeting = Greeting(*model, frontend.mode, frontend.default_bootstrap_port, proof, VERSION, worker.peering)
        # A frame that is not ours ends this connection only.
        with suppress(WebSocketDisconnect, msgspec.DecodeError, KeyError, UnicodeError, RecursionError):
            await socket.send_bytes(msgspec.msgpack.encode(greeting))
            shown = socket.headers.get(PROOF_HEADER, "").encode()
            await _Relay(worker, socket, claims, is_gateway=not wanted or hmac.compare_digest(shown, wanted)).run()

    return router


_Verdict = asyncio.Task[RequestError | None]


class _Unchecked(NamedTuple):
    """A request whose grammar is being checked. The gateway's others do not wait for that."""

    submit: Submit
    verdict: _Verdict
    aborts: list[Abort]


class _Relay:
    """The worker's end of one gateway's connection. Its requests are aborted when the connection ends."""

    def __init__(self, worker: LocalWorker, socket: WebSocket, claims: Claims, is_gateway: bool) -> None:
        self._claims = claims
        self._is_gateway = is_gateway
        self._frontend = worker.frontend
        self._grammars = self._frontend.grammars
        self._engine = worker.engine
        self._socket = socket
        self._ids: dict[int, int] = {}  # the gateway's ids, and ours
        self._shared: dict[int, tuple[SamplingParams, _Verdict]] = {}
        self._unchecked: dict[int, _Unchecked] = {}  # by the gateway's ids
        self._checked_ids: asyncio.Queue[int] = asyncio.Queue()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._outputs: list[Output] = []
        self._refusals: dict[int, Refusal] = {}
        self._has_news = asyncio.Event()
        self._index, self._has_peers = worker.index, bool(worker.peering.manager_port)
        self._can_switch = worker.peering.can_switch  # a gateway learns of a switch late, so it then takes both kinds
        self._cache_events: CacheEvents = {}

    async def run(self) -> None:
        self._cache_events = self._index.snapshot() if self._is_gateway else {}
        self._engine.on_cache_events.append(self._add_cache_events)
        self._spawn(self._report())
        self._spawn(self._open_in_turn())
        pacer = Pacer()
        # A trainer sends its next requests as soon as an update is answered, and the gateway must pair them rightly.
        self._engine.on_state_change.add(self._has_news.set)
        try:
            while True:
                self._handle(_REQUESTS.decode(await self._socket.receive_bytes()))
                await pacer.pace()
        finally:
            self._engine.on_state_change.remove(self._has_news.set)
            self._engine.on_cache_events.remove(self._add_cache_events)
            for task in self._tasks:
                task.cancel()
            call_in_turns(self._engine.abort, [Abort(id) for id in reversed(self._ids.values())])

    def _spawn(self, work: Coroutine[None, None, T]) -> asyncio.Task[T]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def _handle(self, request: Request) -> None:
        match request:
            case Abort():
                self._abort(request)
            case Suspend() if request.id in self._ids:
                self._engine.suspend(replace(request, id=self._ids[request.id]))
            case Claim() if self._is_gateway:
                self._claims.add(connection := (self._frontend.group.number, id(self)), request, time.monotonic())
                self._frontend.group.announce(_Claimed(connection, request))
            case SharedParams(key, None):
                self._shared.pop(key)[1].cancel()
            case SharedParams(key, SamplingParams() as params):
                self._shared[key] = params, self._spawn(self._check_bulk(params))
            case Submit(shared=int(key)):
                params, verdict = self._shared[key]
                self._unchecked[request.id] = _Unchecked(unpacked(request, params), verdict, [])
                if verdict.done():
                    self._open_checked(request.id)
                else:
                    verdict.add_done_callback(lambda _: self._checked_ids.put_nowait(request.id))
            case Submit() | Prefill():
                self._open(request, bulk_is_checked=False)

    def _abort(self, abort: Abort) -> None:
        if abort.id in self._ids:
            self._engine.abort(replace(abort, id=self._ids[abort.id]))
        elif abort.id in self._unchecked and abort.sample is not None:
            self._unchecked[abort.id].aborts.append(abort)
        elif abort.id in self._unchecked:
            for sample in self._unchecked.pop(abort.id).submit.samples:
                self._put(Output(abort.id, sample, finish=Finish(abort.reason)))

    async def _check_bulk(self, params: SamplingParams) -> RequestError | None:
        try:
            self._frontend.check_bulk(params)
            if params.grammar is not None:
                await self._grammars.check(params.grammar.source, "grammar")
        except RequestError as error:
            return error
        return None

    async def _open_in_turn(self) -> None:
        """Opens the requests whose check has ended, at a pace, since one verdict may release thousands."""
        pacer = Pacer()
        while True:
            self._open_checked(await self._checked_ids.get())
            await pacer.pace()

    def _open_checked(self, id: int) -> None:
        if (unchecked := self._unchecked.pop(id, None)) is None or unchecked.verdict.cancelled():
            return
        if (error := unchecked.verdict.result()) is not None:
            self._refuse(id, error)
            return
        self._open(unchecked.submit, bulk_is_checked=True)
        for abort in unchecked.aborts:
            self._abort(abort)

    def _open(self, request: Submit | Prefill, bulk_is_checked: bool) -> None:
        unfinished = len(request.samples)

        def forward(output: Output) -> None:
            nonlocal unfinished
            self._put(replace(output, id=request.id))
            unfinished -= output.finish is not None
            if not unfinished:
                self._frontend.relayed.pop(self._ids.pop(request.id, -1), None)

        try:
            if isinstance(request, Submit) and not bulk_is_checked:
                self._frontend.check_bulk(request.params)
                if request.params.grammar is not None:
                    raise RequestError("A grammar must come among the shared parameters.")
            id = self._ids[request.id] = self._frontend.open(self._checked(request), forward)
            self._frontend.relayed[id] = request.rid
        except RequestError as error:
            self._refuse(request.id, error)
        if self._frontend.is_full:
            self._has_news.set()

    def _refuse(self, id: int, error: RequestError) -> None:
        self._refusals[id] = Refusal(FinishReason.ERROR, message=error.message, code=error.code)
        self._has_news.set()

    def _checked(self, request: Submit | Prefill) -> Submit | Prefill:
        if not self._has_peers:
            request = replace(request, holders=())
        if isinstance(request, Prefill):
            if self._frontend.mode is not Mode.PREFILL and not self._can_switch:
                raise RequestError("This is not a prefill worker.")
            self._frontend.check_tokens(
                Submit(0, request.prompt, SamplingParams(0), cache_salt=request.cache_salt, dp_rank=request.dp_rank)
            )
            return request
        migrates = isinstance(request.source, Bootstrap) and request.source.is_migration and self._has_peers
        if (migrates or request.only_prefetches) and not self._is_gateway:
            raise RequestError("Only a gateway may move streams; give it this worker's admin key or secret.")
        if request.weights is not None and (self._engine.is_updating or request.weights != self._engine.weights):
            raise RequestError(OTHER_WEIGHTS)
        if not 0 <= request.tpot_s <= 3600:
            raise RequestError("The target for the time between tokens must be between 0 and 3600 s.")
        if not self._is_gateway:
            self._frontend.check_room()
        if not (self._frontend.mode is Mode.DECODE or self._can_switch or migrates):
            request = replace(request, source=None)
        self._frontend.check_tokens(request)
        return request

    def _add_cache_events(self, events: CacheEvents) -> None:
        if not self._is_gateway:
            return
        for dp_rank, own in events.items():
            self._cache_events.setdefault(dp_rank, []).extend(own)
        self._has_news.set()

    def _put(self, output: Output) -> None:
        self._outputs.append(output)
        self._has_news.set()

    def _take_report(self) -> LoadReport:
        engine, frontend = self._engine, self._frontend
        report = LoadReport(
            outputs=self._outputs,
            refusals=self._refusals,
            load=engine.load,
            takes_requests=frontend.is_healthy,
            is_full=frontend.is_full,
            is_frozen=engine.is_frozen,
            weights=engine.weights,
            is_paused=engine.is_paused,
            cache_events=self._cache_events,
            is_prefill=frontend.mode is Mode.PREFILL if self._can_switch else None,
            is_updating=engine.is_updating,
            balancer=self._claims.leader(time.monotonic()),
        )
        self._outputs, self._refusals, self._cache_events = [], {}, {}
        return report

    async def _report(self) -> None:
        with suppress(WebSocketDisconnect, RuntimeError):  # `run` sees the end of the connection too
            while True:
                self._has_news.clear()
                await self._socket.send_bytes(encode(self._take_report()))
                with suppress(TimeoutError):
                    async with asyncio.timeout(HEARTBEAT_S):
                        await self._has_news.wait()

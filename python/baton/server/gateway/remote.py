"""The gateway's connection to one worker, and what the worker has reported of its load and its prefix cache."""

import asyncio
import logging
import time
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Sequence
from enum import StrEnum
from typing import NamedTuple, NoReturn
from urllib.parse import urlsplit

import aiohttp
import msgspec

from baton.core.messages import (
    Abort,
    Activity,
    Finish,
    FinishReason,
    Load,
    Output,
    Prefill,
    PromptReport,
    Sink,
    Submit,
    Suspend,
    Weights,
)
from baton.core.shared_params import SharedParamsSender
from baton.server import relay
from baton.server.prefix_index import PrefixIndex, count_down
from baton.server.types import Peering, Refusal
from baton.utils.errors import RequestError
from baton.utils.modes import Mode
from baton.utils.peers import peer_host
from baton.utils.rpc import decoder, encode
from baton.utils.tasks import Pacer, rest_after

logger = logging.getLogger(__name__)

UNTRIED = "it has not answered yet"
_DRAINING = "it takes no new requests"
_OTHER_VERSION = "it runs another version of Baton; upgrade a gateway and its workers together"
_RECONNECT_S = 0.25
_SILENT_TICKS = 10
_NEWEST = 0.2  # the weight of a measurement in a running mean
_REPORTS: msgspec.msgpack.Decoder[relay.LoadReport] = decoder(relay.LoadReport)

# Raises UnusableWorker for a worker that must not be used.
WorkerCheck = Callable[["RemoteWorker", relay.Greeting], Awaitable[None]]


class UnusableWorker(Exception):
    """A worker cannot be used, for the reason in the message."""


class WorkerState(StrEnum):
    """What a gateway knows of a listed worker's fitness for requests."""

    STARTING = "starting"
    UP = "up"
    PAUSED = "paused"
    DRAINING = "draining"
    UNUSED = "unused"  # it answers, but does not fit the gateway or the other workers
    DOWN = "down"


class Version(NamedTuple):
    """What a worker computes. KV cache and streams pass only between workers whose versions are equal."""

    weights: Weights
    fingerprint: dict[str, str]
    is_embedding: bool

    @property
    def key(self) -> Hashable:
        return self.weights, frozenset(self.fingerprint.items()), self.is_embedding


def running_mean(before: float | None, newest: float) -> float:
    return newest if before is None else before + _NEWEST * (newest - before)


class _Open(NamedTuple):
    """A request that a worker has been sent, and has not ended."""

    sink: Sink
    samples: set[int]
    cost_tokens: int
    hashes: Sequence[int]
    is_reply: bool


class RemoteWorker:
    """The gateway's end of one worker's relay.

    It reconnects for as long as the worker is listed. When it loses the worker, every open sample ends with an error.
    """

    def __init__(
        self, url: str, role: Mode, bootstrap_port: int | None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username or parts.port == 0:
            raise ValueError("it must look like http://HOST:PORT")
        if parts.query or parts.fragment or parts.path.rstrip("/").endswith("/v1"):
            raise ValueError("it must look like http://HOST:PORT, with no /v1 and no query")
        self.id = uuid.uuid4().hex
        self.url = url.rstrip("/")
        self.host = peer_host(parts.hostname)
        self.role = self.listed_role = role  # prefill, or decode for any worker that writes replies
        self.greeting: relay.Greeting | None = None  # the latest, which outlasts the connection
        self.problem: str | None = UNTRIED
        self.nonce = ""  # what the latest greeting's proof must cover
        self.on_role_change: Callable[[RemoteWorker], None] = lambda worker: None
        self.load = Load()
        self.weights = Weights()  # the latest, too
        self.former_weights: set[Weights] = set()  # those that updates have replaced on it
        self.reported_s = 0.0
        self.balancer = 0  # as in its report
        self.role_changes = 0
        self.ttft_s: float | None = None  # recent means of this gateway's requests
        self.tpot_s: float | None = None
        self.is_paused = False
        self.is_full = self.is_updating = False
        self.sheds_after_s = 0.0  # once a stream that left it has had to be computed again
        self.index = PrefixIndex()
        self.open_pages: Counter[int] = Counter()  # of the prompts that it has been sent, and is about to have cached
        self.handoff_s: float | None = None  # what its recent hand-offs took beyond computing their prompts
        self.assigned_tokens = self.open_replies = 0
        self.awaited_attempts: set[int] = set()  # of a prefill worker: a decode worker may still wait for it
        self.arriving: set[int] = set()  # migrations, whose time says nothing of a prompt's hand-off
        self.last_request_id = -1
        self.is_starting = True  # as far as we know: it has not been tried yet, or it answers 503
        self._bootstrap_port = bootstrap_port
        self._clock = clock
        self._outbox: asyncio.Queue[relay.Request] = asyncio.Queue()
        self._shared_params = SharedParamsSender()
        self._open: dict[int, _Open] = {}
        self._silent_ticks = 0
        self._is_being_checked = False  # meanwhile its reports are not read
        self._is_unfit = False  # it has failed the check of its latest connection

    @property
    def state(self) -> WorkerState:
        if self.problem is None:
            return WorkerState.PAUSED if self.is_paused else WorkerState.UP
        if self.is_draining:
            return WorkerState.DRAINING
        if self._is_unfit:
            return WorkerState.UNUSED
        return WorkerState.STARTING if self.is_starting else WorkerState.DOWN

    @property
    def bootstrap_port(self) -> int:
        """The port that was given, or else the one in the worker's greeting, or else 0."""
        return self._bootstrap_port or (self.greeting.bootstrap_port if self.greeting else 0)

    @property
    def peering(self) -> Peering:
        return self.greeting.peering if self.greeting else Peering()

    @property
    def fingerprint(self) -> dict[str, str]:
        return self.greeting.fingerprint if self.greeting else {}

    @property
    def version(self) -> Version:
        return Version(self.weights, self.fingerprint, self.is_embedding)

    @property
    def model(self) -> str:
        """The name that it serves, or nothing until it has said so."""
        return self.greeting.card.served_model_name if self.greeting else ""

    @property
    def streams(self) -> int:
        """Its own count has other gateways' requests too, but comes late."""
        return max(self.load.running, len(self._open))

    @property
    def can_switch(self) -> bool:
        return self.peering.can_switch

    @property
    def can_decode(self) -> bool:
        return self.role is Mode.DECODE or self.can_switch

    @property
    def is_draining(self) -> bool:
        return self.problem == _DRAINING

    @property
    def is_embedding(self) -> bool:
        return self.greeting is not None and self.greeting.card.is_embedding

    @property
    def text_format(self) -> relay.TextFormat | None:
        return self.greeting.text_format if self.greeting else None

    def fits(self, prompt_tokens: int, new_tokens: int = 0) -> bool:
        return self.greeting is not None and prompt_tokens <= self.greeting.card.longest_prompt(new_tokens)

    @property
    def is_busy(self) -> bool:
        return bool(self._open or self.awaited_attempts)

    def open(self, request: Submit | Prefill, sink: Sink, cost_tokens: int, hashes: Sequence[int] = ()) -> None:
        """Sends a request to a worker that has no problem. If it is refused, one output says so for all samples."""
        self._open[request.id] = _Open(sink, set(request.samples), cost_tokens, hashes, isinstance(request, Submit))
        self.open_replies += isinstance(request, Submit)
        self.open_pages.update(hashes)
        self.assigned_tokens += cost_tokens
        self.last_request_id = request.id
        for message in self._shared_params.pack(request):
            self._outbox.put_nowait(message)

    def abort(self, abort: Abort) -> None:
        if abort.id in self._open:
            self._outbox.put_nowait(abort)

    def suspend(self, suspend: Suspend) -> None:
        if suspend.id in self._open:
            self._outbox.put_nowait(suspend)

    def claim(self, gateway: int) -> None:
        self._outbox.put_nowait(relay.Claim(gateway))

    async def run(self, session: aiohttp.ClientSession, timeout_s: float, check: WorkerCheck) -> NoReturn:
        ending = "it was removed"
        try:
            while True:
                try:
                    await self._connect(session, timeout_s, check)
                except (aiohttp.ClientError, OSError, ValueError, RequestError) as error:
                    self._is_unfit = False
                    self.is_starting = isinstance(error, aiohttp.WSServerHandshakeError) and error.status == 503
                    self._lose("it is starting" if self.is_starting else str(error) or "it did not answer in time")
                await asyncio.sleep(_RECONNECT_S)
        except asyncio.CancelledError as reason:
            ending = str(reason) or ending
            raise
        finally:
            self.problem = ending
            self._lose(self.problem)

    async def _connect(self, session: aiohttp.ClientSession, timeout_s: float, check: WorkerCheck) -> None:
        async with asyncio.timeout(timeout_s):
            closing = aiohttp.ClientWSTimeout(ws_close=0.1)
            self.nonce = uuid.uuid4().hex
            socket = await session.ws_connect(
                f"{self.url}{relay.ROUTE}?nonce={self.nonce}", max_msg_size=0, timeout=closing
            )
        tasks = [
            asyncio.create_task(work)
            for work in (self._listen(socket, check), self._send(socket), self._watch(timeout_s))
        ]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                if task.done() and (error := task.exception()) is not None:
                    self.is_starting = False
                    self._lose(str(error) or "the connection closed")
        finally:
            for task in tasks:
                task.cancel()
            await socket.close()

    async def _listen(self, socket: aiohttp.ClientWebSocketResponse, check: WorkerCheck) -> None:
        if (greeting := relay.read_greeting(await _receive(socket))) is None:
            if self.problem != _OTHER_VERSION:
                logger.error("Not using the worker at %s: %s", self.url, _OTHER_VERSION)
            self._is_unfit = True
            raise UnusableWorker(_OTHER_VERSION)
        self._is_being_checked = True
        try:
            await check(self, greeting)
            self._is_unfit = False
        except UnusableWorker:
            self._is_unfit = True
            raise
        finally:
            self._is_being_checked = False
        self.greeting, self.weights = greeting, greeting.weights
        self.former_weights = {greeting.peering.start_weights or self.weights} - {self.weights}
        logger.info("The %s worker at %s is up", self.role, self.url)
        # A gateway that is behind reads all that has come, so that streams merge their tokens and it catches up.
        while True:
            message, started_s = await _receive(socket), time.monotonic()
            self.take(_REPORTS.decode(message))
            if rest_s := rest_after(time.monotonic() - started_s):
                await asyncio.sleep(rest_s)

    def take(self, report: relay.LoadReport) -> None:
        """Applies a report. The events go first, so that a chat's next turn finds the reply that has just ended."""
        self._silent_ticks, self.is_starting = 0, False
        if report.weights != self.weights:
            self.former_weights.add(self.weights)
        self.load, self.weights, self.is_paused = report.load, report.weights, report.is_paused
        self.reported_s, self.balancer = self._clock(), report.balancer
        self.problem = None if report.takes_requests else _DRAINING
        self.is_full, self.is_updating = report.is_full, report.is_updating
        if report.is_prefill is not None and report.is_prefill != (self.role is Mode.PREFILL):
            self.role = Mode.PREFILL if report.is_prefill else Mode.DECODE
            logger.info("The worker at %s is now a %s worker", self.url, self.role)
            self.role_changes += 1
            self.on_role_change(self)
        self.index.apply(report.cache_events)
        for output in report.outputs:
            if output.report is not None and output.report.transfer is not None and output.id not in self.arriving:
                self._time_handoff(output.report)
            self._deliver(output)
        for id, refusal in report.refusals.items():
            self._deliver_refusal(id, refusal)
        if report.is_frozen:
            raise UnusableWorker("its engine has gone silent")

    def _time_handoff(self, report: PromptReport) -> None:
        assert report.transfer is not None
        computing_s = sum(p.end_s - p.start_s for p in report.timeline if p.on_peer and p.activity is Activity.PREFILL)
        seconds = max(0.0, report.transfer.bootstrap_s + report.transfer.latency_s - computing_s)
        self.handoff_s = running_mean(self.handoff_s, seconds)

    async def _send(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        pacer = Pacer()
        while True:
            await socket.send_bytes(encode(await self._outbox.get()))
            await pacer.pace()

    async def _watch(self, timeout_s: float) -> None:
        self._silent_ticks = 0
        while self._silent_ticks < _SILENT_TICKS:
            await asyncio.sleep(timeout_s / _SILENT_TICKS)
            self._silent_ticks += not self._is_being_checked
        raise UnusableWorker("it has gone silent")

    def _deliver(self, output: Output) -> None:
        if output.id not in self._open:
            return
        sink, samples, *_ = self._open[output.id]
        if output.finish is not None:
            samples.discard(output.sample)
            if not samples:
                self._close(output.id)
        sink(output)

    def _deliver_refusal(self, id: int, refusal: Refusal) -> None:
        if id in self._open:
            sink, samples, *_ = self._open[id]
            self._close(id)
            sink(Output(id, min(samples), finish=refusal))

    def _close(self, id: int) -> None:
        *_, cost_tokens, hashes, is_reply = self._open.pop(id)
        self.open_replies -= is_reply
        self.arriving.discard(id)
        count_down(self.open_pages, hashes)
        self.assigned_tokens -= cost_tokens
        for message in self._shared_params.release(id):
            self._outbox.put_nowait(message)

    def _lose(self, problem: str) -> None:
        if self.problem in (None, _DRAINING):
            logger.warning("The %s worker at %s is down: %s", self.role, self.url, problem)
        self.problem, self.load, self.index = problem, Load(), PrefixIndex()
        finish = Finish(FinishReason.ERROR, message=f"The worker was lost: {problem}.")
        for id, (_, samples, *_) in list(self._open.items()):
            for sample in sorted(samples):
                self._deliver(Output(id, sample, finish=finish))
        self._outbox = asyncio.Queue()


async def _receive(socket: aiohttp.ClientWebSocketResponse) -> bytes:
    message = await socket.receive()
    if message.type is not aiohttp.WSMsgType.BINARY:
        raise UnusableWorker("the connection closed")
    return bytes(message.data)

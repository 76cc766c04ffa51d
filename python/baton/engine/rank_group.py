"""Registration, from the side that listens: ranks and schedulers at start-up, and their heartbeats afterwards."""

import asyncio
import hmac
import logging
import secrets
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Protocol

import msgspec

from baton.config.server_args import ServerArgs
from baton.core.handoff.protocol import HEARTBEATS_PER_TIMEOUT
from baton.engine.messages import EngineFailed
from baton.engine.rank_messages import (
    RANK_CONNECTIONS,
    SOCKET,
    ConnectionKind,
    InitRank,
    InitResult,
    Ping,
    RankReady,
    Register,
    shared_settings,
)
from baton.engine.scheduler_messages import FromScheduler
from baton.parallel.topology import ParallelRank
from baton.utils.auth import PeerSecrets, prove
from baton.utils.errors import StartupError, differences
from baton.utils.modes import Mode
from baton.utils.net import is_loopback, keep_alive, listen
from baton.utils.rpc import Caller, Duplex, encode_frame, receive_frame, send_at_once
from baton.utils.tasks import spawn

logger = logging.getLogger(__name__)

SILENT_RANK = "a rank of this worker has gone silent"
_MAX_REGISTER_BYTES = 1 << 20
_GREETING_TIMEOUT_S = 30


class Pingable(Protocol):
    """A rank or a scheduler, as far as its heartbeat goes."""

    def call(self, request: Ping, answer: type[bool], /) -> asyncio.Future[bool]: ...


@dataclass(frozen=True)
class RankHandle:
    """The two connections to a rank."""

    steps: Caller
    control: Caller


class Registry:
    """Waits for ranks and schedulers to connect and prove themselves, and tells of any that is lost.

    The engine has one for all of them. A scheduler in a process of its own has one for its ranks.
    """

    def __init__(
        self,
        args: ServerArgs,
        peer_secrets: PeerSecrets,
        ranks: Sequence[int],
        scheduler_nodes: Sequence[int],
        on_loss: Callable[[str], None],
    ) -> None:
        self.on_message: Callable[[int, FromScheduler], None] = lambda scheduler, message: None
        self._args, self._ranks, self._nodes = args, ranks, scheduler_nodes
        self._secret = peer_secrets.accepted[0]
        self._on_loss = on_loss
        self._absent = {*product(ranks, RANK_CONNECTIONS), *product(scheduler_nodes, [ConnectionKind.SCHEDULER])}
        self._connections: dict[tuple[int, ConnectionKind], Caller] = {}
        self._addresses: dict[tuple[int, ConnectionKind], tuple[str, int] | None] = {}
        self._complete = asyncio.Event()

    @property
    def schedulers(self) -> list[Caller]:
        return [self._connections[node, ConnectionKind.SCHEDULER] for node in self._nodes]

    async def listen(self, listener: socket.socket) -> None:
        self._server = await asyncio.start_server(self._admit, sock=listener)

    async def ranks(self) -> dict[int, RankHandle]:
        await self._complete.wait()
        self._server.close()
        return {n: RankHandle(*(self._connections[n, kind] for kind in RANK_CONNECTIONS)) for n in self._ranks}

    async def load(self, folder: str) -> list[RankReady]:
        """The engine's part: it waits until all have come, and has the ranks load the model."""
        args = self._args
        if args.nnodes == 1:
            self._server = await asyncio.start_unix_server(self._admit, f"{folder}/{SOCKET}")
        else:
            await self.listen(listen(*args.dist_address(), "--dist-init-addr"))
            logger.info("Waiting for the ranks of %d nodes at %s", args.nnodes, args.dist_init_addr)
        try:
            ranks = await asyncio.wait_for(self.ranks(), args.dist_timeout)
        except TimeoutError:
            raise StartupError(
                f"{self._absentees()} did not come in {args.dist_timeout:g} s (--dist-timeout)."
            ) from None
        loading = [rank.steps.call(self._init_of(number), InitResult) for number, rank in ranks.items()]
        # Replayed graphs and symmetric memory have no timeout, so the others would wait for a frozen rank for good.
        who = "A rank or a scheduler" if self.schedulers else "A rank"
        frozen = partial(self._on_loss, f"{who} has been silent for {args.dist_timeout:g} s (--dist-timeout).")
        everyone = [*(rank.control for rank in ranks.values()), *self.schedulers]
        heartbeat = asyncio.create_task(RankHeartbeat(everyone, args.dist_timeout).watch(lambda: True, frozen))
        try:
            for loaded in asyncio.as_completed(loading):
                if isinstance(outcome := (await loaded).outcome, str):
                    raise StartupError(outcome)
        finally:
            heartbeat.cancel()
        ready = [outcome for loaded in loading if isinstance(outcome := loaded.result().outcome, RankReady)]
        self._check_alike(ready)
        return ready

    def _absentees(self) -> str:
        ranks = sorted({number for number, kind in self._absent if kind is not ConnectionKind.SCHEDULER})
        if not ranks:
            return f"The scheduler of node {min(self._absent)[0]}"
        return f"Rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"

    def _init_of(self, rank: int) -> InitRank:
        dp_rank, shares = ParallelRank(self._args.topology, rank).dp_rank, self._args.schedulers
        node = next(node for node, share in shares.items() if dp_rank in share)
        _, port = self._addresses[0, ConnectionKind.STEPS] or ("", 0)
        return InitRank(port, self._addresses.get((node, ConnectionKind.SCHEDULER)))

    def _check_alike(self, ready: list[RankReady]) -> None:
        for number, rank in enumerate(ready):
            if different := differences(ready[0].fingerprint | ready[0].extras, rank.fingerprint | rank.extras):
                raise StartupError(f"Rank {number} has loaded another model: {different}.")
            if (
                self._args.may_be(Mode.PREFILL)
                and rank.host
                and is_loopback(rank.host)
                and not is_loopback(self._args.host)
            ):
                raise StartupError(f"Peers cannot reach rank {number} at {rank.host}; give its node --host too.")

    async def _admit(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        nonce = secrets.token_bytes(16)
        writer.write(encode_frame(nonce))
        try:
            frame = await asyncio.wait_for(receive_frame(reader, _MAX_REGISTER_BYTES), _GREETING_TIMEOUT_S)
            register = msgspec.msgpack.decode(frame, type=Register)
        except (OSError, EOFError, ValueError, RecursionError, msgspec.DecodeError):
            writer.close()
            return
        refusal = self._refusal(register, nonce)
        writer.write(encode_frame(refusal))
        if refusal:
            logger.warning("Refused %s: %r", _name_of(register).lower(), refusal)
            writer.close()
            return
        if self._args.nnodes > 1:
            connection = writer.get_extra_info("socket")
            keep_alive(connection, self._args.node_timeout, is_always_read=register.kind is not ConnectionKind.STEPS)
        if register.kind is ConnectionKind.STEPS:
            send_at_once(writer)
        key = register.number, register.kind
        caller = Duplex(reader, writer) if register.kind is ConnectionKind.SCHEDULER else Caller(reader, writer)
        self._connections[key], self._addresses[key] = caller, register.address
        spawn(self._listen(register, caller))
        self._absent.remove(key)
        if not self._absent:
            self._complete.set()

    def _refusal(self, register: Register, nonce: bytes) -> str:
        if not hmac.compare_digest(register.proof, prove(self._secret, "rank", nonce)):
            return "the nodes have different values of --disaggregation-secret, or none and different keys"
        if different := differences(
            register.settings, shared_settings(self._args), (f"for {_name_of(register).lower()}", "on node 0")
        ):
            return f"the nodes have different settings: {different}"
        return "" if (register.number, register.kind) in self._absent else "another node has the same --node-rank"

    async def _listen(self, register: Register, caller: Caller) -> None:
        if isinstance(caller, Duplex):
            scheduler = self._nodes.index(register.number)
            await caller.serve(FromScheduler, lambda message: self._receive(scheduler, message))
        else:
            await caller.listen()
        self._on_loss(f"{_name_of(register)} has gone.")

    def _receive(self, scheduler: int, message: FromScheduler) -> None:
        if isinstance(message, EngineFailed):
            self._on_loss(message.message)
        else:
            self.on_message(scheduler, message)


def _name_of(register: Register) -> str:
    return f"{'The scheduler of node' if register.kind is ConnectionKind.SCHEDULER else 'Rank'} {register.number}"


class RankHeartbeat:
    """Notices a frozen rank or scheduler. The worker would otherwise vouch for it, to peers and gateways, for good."""

    def __init__(self, ranks: Sequence[Pingable], timeout_s: float) -> None:
        self.is_lost = False
        self._ranks = ranks
        self._interval_s = timeout_s / HEARTBEATS_PER_TIMEOUT

    async def watch(self, matters: Callable[[], bool], on_loss: Callable[[], None]) -> None:
        """Pings the ranks. It counts heartbeats, not seconds: a worker that was stopped as a whole has lost nothing."""
        while True:
            await asyncio.sleep(self._interval_s)
            if not matters():
                continue
            answered, missed = asyncio.gather(*(rank.call(Ping(), bool) for rank in self._ranks)), 1
            while not (await asyncio.wait([answered], timeout=self._interval_s))[0]:
                missed += 1
                self.is_lost = missed >= HEARTBEATS_PER_TIMEOUT
                if self.is_lost:
                    on_loss()
            self.is_lost = False

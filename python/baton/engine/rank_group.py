"""The engine's side of its ranks: their registration at start-up, and their heartbeats afterwards."""

import asyncio
import hmac
import logging
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import msgspec

from baton.config.server_args import ServerArgs
from baton.core.handoff.protocol import HEARTBEATS_PER_TIMEOUT
from baton.engine.rank_messages import (
    SOCKET,
    ConnectionKind,
    InitRank,
    InitResult,
    Ping,
    RankReady,
    Register,
    shared_settings,
)
from baton.utils.auth import PeerSecrets, prove
from baton.utils.errors import StartupError, differences
from baton.utils.modes import Mode
from baton.utils.net import is_loopback, keep_alive, listen
from baton.utils.rpc import Caller, encode_frame, receive_frame, send_at_once
from baton.utils.tasks import spawn

logger = logging.getLogger(__name__)

_MAX_REGISTER_BYTES = 1 << 20
_GREETING_TIMEOUT_S = 30


@dataclass(frozen=True)
class RankHandle:
    """The engine's two connections to a rank, and what the rank reported when it was ready."""

    steps: Caller
    control: Caller
    ready: RankReady


class RankRegistry:
    """Waits for every rank to connect and prove itself, and then for all to load the model."""

    def __init__(self, args: ServerArgs, peer_secrets: PeerSecrets, on_loss: Callable[[str], None]) -> None:
        self._args = args
        self._secret = peer_secrets.accepted[0]
        self._on_loss = on_loss
        self._connections: dict[tuple[int, ConnectionKind], Caller] = {}
        self._rendezvous_port = 0
        self._complete: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def ranks(self, folder: str) -> list[RankHandle]:
        args, numbers = self._args, range(self._args.topology.ranks)
        if args.nnodes == 1:
            server = await asyncio.start_unix_server(self._admit, f"{folder}/{SOCKET}")
        else:
            server = await asyncio.start_server(self._admit, sock=listen(*args.dist_address(), "--dist-init-addr"))
            logger.info("Waiting for the ranks of %d nodes at %s", args.nnodes, args.dist_init_addr)
        try:
            await asyncio.wait_for(self._complete, args.dist_timeout)
        except TimeoutError:
            absent = ", ".join(str(n) for n in numbers if (n, ConnectionKind.STEPS) not in self._connections)
            raise StartupError(f"Ranks {absent} did not come in {args.dist_timeout:g} s (--dist-timeout).") from None
        server.close()
        steps, control = ([self._connections[n, kind] for n in numbers] for kind in ConnectionKind)
        loading = [caller.call(InitRank(self._rendezvous_port), InitResult) for caller in steps]
        # Replayed graphs and symmetric memory have no timeout, so the others would wait for a frozen rank for good.
        frozen = partial(self._on_loss, f"A rank has been silent for {args.dist_timeout:g} s (--dist-timeout).")
        heartbeat = asyncio.create_task(RankHeartbeat(control, args.dist_timeout).watch(lambda: True, frozen))
        try:
            for loaded in asyncio.as_completed(loading):
                if isinstance(outcome := (await loaded).outcome, str):
                    raise StartupError(outcome)
        finally:
            heartbeat.cancel()
        ready = [outcome for loaded in loading if isinstance(outcome := loaded.result().outcome, RankReady)]
        self._check_alike(ready)
        return list(map(RankHandle, steps, control, ready))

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
            logger.warning("Refused rank %d: %r", register.rank, refusal)
            writer.close()
            return
        if self._args.nnodes > 1:
            connection = writer.get_extra_info("socket")
            keep_alive(connection, self._args.node_timeout, is_always_read=register.kind is ConnectionKind.CONTROL)
        if register.kind is ConnectionKind.STEPS:
            send_at_once(writer)
        caller = self._connections[register.rank, register.kind] = Caller(reader, writer)
        spawn(self._listen(register.rank, caller))
        if register.rank == 0:
            self._rendezvous_port = register.rendezvous_port
        if len(self._connections) == len(ConnectionKind) * self._args.topology.ranks and not self._complete.done():
            self._complete.set_result(None)

    def _refusal(self, register: Register, nonce: bytes) -> str:
        if not hmac.compare_digest(register.proof, prove(self._secret, "rank", nonce)):
            return "the nodes have different values of --disaggregation-secret, or none and different keys"
        if different := differences(register.settings, shared_settings(self._args)):
            return f"the nodes have different settings: {different}"
        if not 0 <= register.rank < self._args.topology.ranks or (register.rank, register.kind) in self._connections:
            return "another node has the same --node-rank"
        return ""

    async def _listen(self, rank: int, caller: Caller) -> None:
        await caller.listen()
        self._on_loss(f"Rank {rank} has gone.")


class RankHeartbeat:
    """Notices a frozen rank. The engine would otherwise vouch for it, to peers and to the gateway, for good."""

    def __init__(self, ranks: Sequence[Caller], timeout_s: float) -> None:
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

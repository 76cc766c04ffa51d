"""Reads through Mooncake's transfer engine: RDMA on the given devices, otherwise its TCP protocol.

Its batch calls spin a core while they wait, and report a failure while other pieces are still landing. So each piece
is a transfer of its own, whose status is final, and a read ends once every piece that it started has ended.
"""

import secrets
import threading
from functools import partial
from typing import Annotated, Literal

import msgspec

from baton.disaggregation.transports.base import (
    Access,
    Channel,
    Copies,
    MayRead,
    Memory,
    Transport,
    TransportError,
    TransportOptions,
    UnguardedAccess,
)
from baton.disaggregation.transports.channel import Channels, Extent, parse_description
from baton.disaggregation.transports.copies import cut
from baton.disaggregation.transports.mooncake_engine import EnginePool, MooncakeEngine, addresses_gpus, import_library
from baton.disaggregation.transports.pipeline import PipelinedLink, poll_while

# Pieces in flight to one peer. Those queued for a frozen TCP peer time out four at a time, so they are few.
_WINDOW_PIECES = {"tcp": 16, "rdma": 256}
_MAX_PIECE_BYTES = 4 << 20  # bounds what is still to land after an interruption
_TRIAL_PIECES = 8
_COMPLETED, _FAILED = 1, -1


class MooncakeDescription(msgspec.Struct, frozen=True):
    protocol: Literal["tcp", "rdma"]
    port: Annotated[int, msgspec.Meta(gt=0, lt=1 << 16)]
    incarnation: bytes
    address: Extent
    size_bytes: Extent


class MooncakeTransport(Transport):
    name = "mooncake"

    def __init__(self, memory: Memory, options: TransportOptions) -> None:
        self._engines = EnginePool(memory, options)
        self._channels = Channels(memory.size_bytes)
        self._options = options
        self._description = MooncakeDescription(
            protocol="rdma" if options.ib_devices else "tcp",
            port=self._engines.port,
            incarnation=secrets.token_bytes(8),
            address=memory.address,
            size_bytes=memory.size_bytes,
        )
        self._lock = threading.Lock()
        self._incarnations: dict[tuple[str, int], list[bytes]] = {}

    @staticmethod
    def probe() -> str:
        return "" if addresses_gpus(import_library()) else "host memory only; GPUs need baton-llm[mooncake]"

    def share(self, may_read: MayRead) -> Access:
        return UnguardedAccess(msgspec.msgpack.encode(self._description) if self._options.serve else b"")

    def connect(self, host: str, description: bytes) -> Channel:
        peer = parse_description(description, MooncakeDescription)
        name = f"{host}:{peer.port} over mooncake"
        if peer.protocol != self._description.protocol:
            raise TransportError(
                f"cannot connect to {name}: it uses {peer.protocol}, and this worker {self._description.protocol}"
            )
        link = _MooncakeLink(self._engines, self._segment_name(host.strip("[]"), peer), peer)
        trial = partial(link.try_peer, self._options.trial_offset)
        return self._channels.open_after_trial(name, link, peer.size_bytes, trial)

    def close(self) -> None:
        self._channels.close()
        self._engines.close()

    def may_still_write(self) -> bool:
        return self._channels.is_any_running()

    def _segment_name(self, host: str, peer: MooncakeDescription) -> str:
        """An engine never forgets what it learnt under a name, so a new peer on an old port gets a leading zero."""
        with self._lock:
            seen = self._incarnations.setdefault((host, peer.port), [])
            if peer.incarnation not in seen:
                seen.append(peer.incarnation)
            port = "0" * seen.index(peer.incarnation) + str(peer.port)
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class _MooncakeLink(PipelinedLink):
    def __init__(self, engines: EnginePool, segment: str, peer: MooncakeDescription) -> None:
        self._engines = engines
        self._segment = segment
        self._peer = peer
        self._engine: MooncakeEngine | None = None

    def try_peer(self, offset: int) -> None:
        # Unlike first contact, a probe that hangs holds no lock.
        if self._engines.first.native.send_probe(self._segment) != 0:
            raise TransportError("nothing answers there")
        self._engine = engine = self._engines.take()
        # Data takes another path than the probe: the RDMA fabric, or the host that the peer advertises.
        trial = (self._segment, [engine.memory.address + offset], [self._peer.address], [1])
        # A first round may only use up the pooled connections to a dead peer that had the same data port.
        for _ in range(2):
            transfers = [engine.native.batch_transfer_async_read(*trial) for _ in range(_TRIAL_PIECES)]
            failed = [transfer for transfer in transfers if _wait(engine, transfer) is not None]
            if not failed:
                return
        raise TransportError("it answers, but a trial read failed")

    def read(self, copies: Copies) -> None:
        engine = self._engine
        assert engine is not None
        start_read = engine.native.batch_transfer_async_read
        bases = (self._peer.address, engine.memory.address, 0)
        transfers = (
            start_read(self._segment, [destination], [source], [size_bytes])
            for source, destination, size_bytes in cut(copies + bases, _MAX_PIECE_BYTES).tolist()
        )
        self._pipeline(transfers, partial(_wait, engine), _WINDOW_PIECES[self._peer.protocol])

    def release(self) -> None:
        if self._engine is not None:
            self._engines.put_back(self._engine)
            self._engine = None


def _wait(engine: MooncakeEngine, transfer: int) -> str | None:
    """Call it once: a transfer is a raw pointer, freed with its result, or 0 if it never started."""
    status = _FAILED

    def pending() -> bool:
        nonlocal status
        status = engine.native.transfer_check_status(transfer)
        return status not in (_COMPLETED, _FAILED)

    if transfer != 0:
        poll_while(pending)
    return None if status == _COMPLETED else "the peer died, stalled or refused the read"

"""Reads through NIXL over UCX, which picks the path: RDMA, CUDA IPC, a copy between processes, or TCP.

Nothing cancels a transfer: its bytes land after its handle is released and its peer forgotten. So a read from a peer
that is frozen, on a path that needs the peer, stays open until the peer answers or dies.
"""

from functools import partial
from typing import Annotated, Any

import msgspec
import numpy as np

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
from baton.disaggregation.transports.copies import split
from baton.disaggregation.transports.nixl_agent import Agent, load_bindings
from baton.disaggregation.transports.pipeline import PipelinedLink, poll_while

# A copy between processes runs inside the call that starts it, under a lock that other peers need.
_TRANSFER_PIECES = 1024
_TRANSFER_BYTES = 16 << 20
_WINDOW_TRANSFERS = 8


class NixlDescription(msgspec.Struct, frozen=True):
    metadata: bytes
    cuda_device: Annotated[int, msgspec.Meta(ge=0, lt=1 << 16)] | None
    address: Extent
    size_bytes: Extent


class NixlTransport(Transport):
    name = "nixl"

    def __init__(self, memory: Memory, options: TransportOptions) -> None:
        agent = Agent(memory, options)
        self._agent: Agent | None = agent
        self._channels = Channels(memory.size_bytes)
        self._trial_offset = options.trial_offset
        description = NixlDescription(agent.metadata, memory.cuda_device, memory.address, memory.size_bytes)
        self._share = UnguardedAccess(msgspec.msgpack.encode(description) if options.serve else b"")

    @staticmethod
    def probe() -> str:
        load_bindings()
        return ""

    def share(self, may_read: MayRead) -> Access:
        return self._share

    def connect(self, host: str, description: bytes) -> Channel:
        peer = parse_description(description, NixlDescription)
        if (agent := self._agent) is None:
            raise TransportError("the transport is closed")
        link = _NixlLink(agent, peer)
        trial = partial(link.try_peer, self._trial_offset)
        return self._channels.open_after_trial(f"{host} over nixl", link, peer.size_bytes, trial)

    def close(self) -> None:
        self._channels.close()
        self._agent = None

    def may_still_write(self) -> bool:
        return self._channels.is_any_running()


class _NixlLink(PipelinedLink):
    def __init__(self, agent: Agent, peer: NixlDescription) -> None:
        self._agent = agent
        self._peer = peer
        self._peer_name: bytes | None = None

    def try_peer(self, offset: int) -> None:
        self._peer_name = self._agent.add_peer(self._peer.metadata)
        trial = self._start(np.array([[self._peer.address, self._agent.memory.address + offset, 1]]))
        if (cause := self._wait(trial)) is not None:
            raise TransportError(f"a trial read failed: {cause}")

    def read(self, copies: Copies) -> None:
        bases = (self._peer.address, self._agent.memory.address, 0)
        batches = split(copies + bases, _TRANSFER_PIECES, _TRANSFER_BYTES)
        self._pipeline(map(self._start, batches), self._wait, _WINDOW_TRANSFERS)

    def release(self) -> None:
        if self._peer_name is not None:
            self._agent.remove_peer(self._peer_name)
        # Lets the agent stop even while the caller keeps the closed channel.
        del self._agent

    def _start(self, batch: Copies) -> Any:
        agent = self._agent
        sources = agent.pieces(self._peer.cuda_device, batch[:, 0], batch[:, 2])
        destinations = agent.pieces(agent.memory.cuda_device, batch[:, 1], batch[:, 2])
        transfer = agent.native.createXferReq(agent.bindings.NIXL_READ, destinations, sources, self._peer_name, "", [])
        try:
            agent.native.postXferReq(transfer, "")
        except Exception:
            agent.native.releaseXferReq(transfer)
            raise
        return transfer

    def _wait(self, transfer: Any) -> str | None:
        native, pending = self._agent.native, self._agent.bindings.NIXL_IN_PROG
        try:
            poll_while(lambda: native.getXferStatus(transfer) == pending)
        except Exception as error:
            return str(error)
        finally:
            native.releaseXferReq(transfer)
        return None

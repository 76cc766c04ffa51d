"""Reads through NIXL over UCX, which picks the path: RDMA, CUDA IPC, a copy between processes, or TCP.

Nothing cancels a transfer: its bytes land after its handle is released and its peer forgotten. So a read from a peer
that is frozen, on a path that needs the peer, stays open until the peer answers or dies.
"""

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
    scratch_address: Extent


class NixlTransport(Transport):
    name = "nixl"

    def __init__(self, memory: Memory, options: TransportOptions) -> None:
        agent = Agent(memory, options)
        self._agent: Agent | None = agent
        self._channels = Channels(memory.size_bytes)
        description = NixlDescription(
            agent.metadata, memory.cuda_device, memory.address, memory.size_bytes, agent.scratch_address
        )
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
        return self._channels.open_after_trial(f"{host} over nixl", link, peer.size_bytes, link.try_peer)

    def close(self) -> None:
        self._channels.close()
        self._agent = None


class _NixlLink(PipelinedLink):
    def __init__(self, agent: Agent, peer: NixlDescription) -> None:
        self._agent = agent
        self._peer = peer
        self._peer_name: bytes | None = None

    def try_peer(self) -> None:
        agent = self._agent
        self._peer_name = agent.add_peer(self._peer.metadata)
        trial = self._start(np.array([[self._peer.scratch_address, agent.scratch_address, 1]]), None, None)
        # A late byte in the scratch area harms nobody, so a frozen peer need not keep this thread.
        if (cause := self._wait(trial, until_interrupted=True)) is not None:
            raise TransportError(f"a trial read failed: {cause}")

    def read(self, copies: Copies) -> None:
        memory = self._agent.memory
        bases = (self._peer.address, memory.address, 0)
        batches = split(copies + bases, _TRANSFER_PIECES, _TRANSFER_BYTES)
        transfers = (self._start(batch, self._peer.cuda_device, memory.cuda_device) for batch in batches)
        self._pipeline(transfers, self._wait, _WINDOW_TRANSFERS)

    def release(self) -> None:
        if self._peer_name is not None:
            self._agent.remove_peer(self._peer_name)
        # Lets the agent stop even while the caller keeps the closed channel.
        del self._agent

    def _start(self, batch: Copies, source_device: int | None, destination_device: int | None) -> Any:
        agent = self._agent
        sources = agent.pieces(source_device, batch[:, 0], batch[:, 2])
        destinations = agent.pieces(destination_device, batch[:, 1], batch[:, 2])
        transfer = agent.native.createXferReq(agent.bindings.NIXL_READ, destinations, sources, self._peer_name, "", [])
        try:
            agent.native.postXferReq(transfer, "")
        except Exception:
            agent.native.releaseXferReq(transfer)
            raise
        return transfer

    def _wait(self, transfer: Any, until_interrupted: bool = False) -> str | None:
        native, pending = self._agent.native, self._agent.bindings.NIXL_IN_PROG
        try:
            poll_while(
                lambda: native.getXferStatus(transfer) == pending and not (until_interrupted and self._interrupted)
            )
        except Exception as error:
            return str(error)
        finally:
            native.releaseXferReq(transfer)
        return None

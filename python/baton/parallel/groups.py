"""Process groups over torch.distributed: their rendezvous, their collectives, and sends between pipeline stages."""

import os
import socket
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from itertools import groupby
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from baton.parallel import nccl
from baton.parallel.topology import ParallelRank, Topology

# All-gather into one tensor, which saves NCCL a copy for each rank. Later versions of torch rename it.
_gather_into = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)

AllReduce = Callable[[Tensor], Tensor]


class GroupCoordinator:
    """The collectives of one process group. Without a handle the group is this rank alone, and nothing is sent."""

    def __init__(self, handle: dist.ProcessGroup | None = None) -> None:
        self.handle = handle
        self.rank = 0 if handle is None else handle.rank()
        self.size = 1 if handle is None else handle.size()
        self.chosen_all_reduce: AllReduce | None = None  # at start-up, and the same on every rank

    def all_reduce(self, x: Tensor) -> Tensor:
        """Returns the sum of `x` over the group, with the same bits on every rank. It may overwrite `x`."""
        if self.handle is None or not x.numel():
            return x
        return (self.chosen_all_reduce or self.backend_all_reduce)(x)

    def backend_all_reduce(self, x: Tensor) -> Tensor:
        """The all-reduce of NCCL or gloo, which sums in place."""
        dist.all_reduce(x, group=self.handle)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """All-gathers `x`, stacked along a new first dimension."""
        if self.handle is None:
            return x[None]
        stacked = x.new_empty((self.size, *x.shape))
        if x.numel():
            _gather_into(stacked.view(-1), x.contiguous().view(-1), group=self.handle)
        return stacked

    def all_to_all(self, x: Tensor) -> Tensor:
        """Sends `x[r]` to rank r, and returns what the ranks have sent to this one, stacked in their order."""
        arrived = x.new_empty(x.shape)
        dist.all_to_all_single(arrived, x.contiguous(), group=self.handle)
        return arrived

    def all_reduce_min(self, number: int, device: torch.device) -> int:
        """Returns the minimum over the group. Synchronizes with the device."""
        if self.handle is None:
            return number
        return int(self.all_gather(torch.tensor([number], dtype=torch.int64, device=device)).min())

    def all_gather_bytes(self, data: bytes, device: torch.device) -> list[bytes]:
        """All-gathers byte strings of any lengths. Synchronizes with the device."""
        if self.handle is None:
            return [data]
        sizes = self.all_gather(torch.tensor([len(data)], device=device)).flatten().tolist()
        padded = torch.frombuffer(bytearray(data.ljust(max(sizes))), dtype=torch.uint8).to(device)
        return [row[:size].tobytes() for row, size in zip(self.all_gather(padded).cpu().numpy(), sizes, strict=True)]


@dataclass(frozen=True)
class Mesh:
    """A rank's position in the topology, and the process groups that it belongs to."""

    rank_info: ParallelRank = field(default_factory=ParallelRank)
    world: GroupCoordinator = field(default_factory=GroupCoordinator)
    # The ranks of its pipeline stage, over which the experts are spread.
    stage: GroupCoordinator = field(default_factory=GroupCoordinator)
    # The attention TP group: the ranks of the stage that run the same requests.
    attention: GroupCoordinator = field(default_factory=GroupCoordinator)
    # The DP group: the ranks of the stage that hold the same shard, and run other requests.
    dp: GroupCoordinator = field(default_factory=GroupCoordinator)
    # Pairs with its counterparts in the previous and next stages. In one group, receives would queue behind sends.
    upstream: GroupCoordinator = field(default_factory=GroupCoordinator)
    downstream: GroupCoordinator = field(default_factory=GroupCoordinator)

    @property
    def topology(self) -> Topology:
        return self.rank_info.topology


@dataclass(frozen=True)
class Rendezvous:
    """The address of the TCP store through which the ranks find each other."""

    host: str
    port: int
    listener: socket.socket | None  # rank 0 has bound it: torch alone would listen on every interface
    interface: str | None  # the one that reaches the other ranks
    timeout_s: float


def _init_process_group(rank: int, ranks: int, rendezvous: Rendezvous, device: torch.device, backend: str) -> None:
    timeout = timedelta(seconds=rendezvous.timeout_s)
    if rendezvous.interface is not None:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", rendezvous.interface)
        os.environ.setdefault("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", rendezvous.interface)  # under DeepEP
        nccl.listen_on(rendezvous.interface)
    listen_fd = rendezvous.listener.detach() if rendezvous.listener else None
    store = dist.TCPStore(  # type: ignore[attr-defined]
        rendezvous.host, rendezvous.port, ranks, rank == 0, timeout, master_listen_fd=listen_fd
    )
    device_id = device if backend == "nccl" else None
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timeout, device_id=device_id)


def join_mesh(rank_info: ParallelRank, rendezvous: Rendezvous, device: torch.device, backend: str) -> Mesh:
    topology, timeout = rank_info.topology, timedelta(seconds=rendezvous.timeout_s)
    _init_process_group(rank_info.rank, topology.ranks, rendezvous, device, backend)
    made: dict[tuple[int, ...], dist.ProcessGroup] = {}

    def split(key: Callable[[ParallelRank], tuple[int, ...]]) -> GroupCoordinator:
        """Every rank takes part in making every group, in the same order."""
        own = None
        for _, members in groupby(sorted(topology.rank_infos, key=key), key):
            ranks = tuple(other.rank for other in members)
            if len(ranks) > 1 and ranks not in made:
                made[ranks] = dist.new_group(list(ranks), timeout)
            own = made.get(ranks) if rank_info.rank in ranks else own
        return GroupCoordinator(own)

    pairs = [split(partial(_pair, parity)) for parity in (0, 1)]
    return Mesh(
        rank_info,
        world=split(lambda p: ()),
        stage=split(lambda p: (p.replica, p.stage)),
        attention=split(lambda p: (p.dp_rank, p.stage)),
        dp=split(lambda p: (p.replica, p.stage, p.shard.index)),
        upstream=pairs[(rank_info.stage + 1) % 2],
        downstream=pairs[rank_info.stage % 2],
    )


def _pair(parity: int, rank_info: ParallelRank) -> tuple[int, ...]:
    """Returns a key that pairs each stage of this parity with the next."""
    return rank_info.dp_rank, rank_info.shard.index, (rank_info.stage + parity) // 2


class Pipe:
    """Point-to-point transfer of hidden states from each pipeline stage to the next."""

    def __init__(self, mesh: Mesh, width: int, dtype: torch.dtype, device: torch.device) -> None:
        self._upstream, self._downstream = mesh.upstream.handle, mesh.downstream.handle
        self.has_input, self.has_output = self._upstream is not None, self._downstream is not None
        self.empty = torch.empty((0, width), dtype=dtype, device=device)
        is_gloo = mesh.world.handle is not None and dist.get_backend(mesh.world.handle) == "gloo"
        self._carrier = torch.device("cpu") if is_gloo else device  # gloo sends only from the host
        self._max_in_flight = mesh.topology.pp + 1
        self._sending: deque[tuple[Any, Tensor]] = deque()

    def receive(self, tokens: int) -> Tensor | None:
        """Returns the previous stage's hidden states, or None on the first stage."""
        if not (self.has_input and tokens):
            return None
        hidden = self.empty.new_empty((tokens, self.empty.shape[1]), device=self._carrier)
        dist.recv(hidden, group=self._upstream, group_src=0)
        return hidden.to(self.empty.device)

    def send(self, hidden: Tensor) -> None:
        """Sends without waiting for the next stage, which may be busy with an earlier step."""
        sent = hidden.to(self._carrier, copy=True)
        self._sending.append((dist.isend(sent, group=self._downstream, group_dst=1), sent))
        if len(self._sending) > self._max_in_flight:
            self._sending.popleft()[0].wait()  # its plan's result has come back, so it has arrived

    def flush(self) -> None:
        """Waits for all sends. Call it before dropping the pipe, or gloo abandons them and the receiver hangs."""
        while self._sending:
            self._sending.popleft()[0].wait()

"""The process groups of one rank."""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from itertools import groupby

import torch
import torch.distributed as dist

from baton.parallel import nccl
from baton.parallel.group import Group
from baton.parallel.topology import Place


@dataclass(frozen=True)
class Mesh:
    place: Place = field(default_factory=Place)
    world: Group = field(default_factory=Group)
    stage: Group = field(default_factory=Group)  # the ranks among which this one's experts are spread
    attention: Group = field(default_factory=Group)  # those of the stage that share its requests
    across: Group = field(default_factory=Group)  # those of the stage with the same share of other requests
    # It and the rank at its place in the stage before, or after. In one group, receives would queue behind sends.
    upstream: Group = field(default_factory=Group)
    downstream: Group = field(default_factory=Group)


@dataclass(frozen=True)
class Meeting:
    """Where the ranks find each other."""

    host: str
    port: int
    listener: socket.socket | None  # rank 0 has bound it: torch alone would listen on every interface
    interface: str | None  # the one that reaches the other ranks
    timeout_s: float


def _meet(place: Place, meeting: Meeting, device: torch.device, backend: str) -> None:
    ranks, timeout = place.topology.ranks, timedelta(seconds=meeting.timeout_s)
    if meeting.interface is not None:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", meeting.interface)
        os.environ.setdefault("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", meeting.interface)  # under DeepEP
        nccl.listen_on(meeting.interface)
    listen_fd = meeting.listener.detach() if meeting.listener else None
    store = dist.TCPStore(  # type: ignore[attr-defined]
        meeting.host, meeting.port, ranks, place.rank == 0, timeout, master_listen_fd=listen_fd
    )
    device_id = device if backend == "nccl" else None
    dist.init_process_group(
        backend, store=store, rank=place.rank, world_size=ranks, timeout=timeout, device_id=device_id
    )


def join_mesh(place: Place, meeting: Meeting, device: torch.device, backend: str) -> Mesh:
    _meet(place, meeting, device, backend)
    topology, timeout = place.topology, timedelta(seconds=meeting.timeout_s)
    made: dict[tuple[int, ...], dist.ProcessGroup] = {}

    def split(key: Callable[[Place], tuple[int, ...]]) -> Group:
        """Every rank takes part in making every group, in the same order."""
        own = None
        for _, places in groupby(sorted(topology.places, key=key), key):
            ranks = tuple(other.rank for other in places)
            if len(ranks) > 1 and ranks not in made:
                made[ranks] = dist.new_group(list(ranks), timeout)
            own = made.get(ranks) if place.rank in ranks else own
        return Group(own)

    pairs = [split(partial(_pair, parity)) for parity in (0, 1)]
    return Mesh(
        place,
        world=split(lambda p: ()),
        stage=split(lambda p: (p.replica, p.stage)),
        attention=split(lambda p: (p.dp_rank, p.stage)),
        across=split(lambda p: (p.replica, p.stage, p.shard.index)),
        upstream=pairs[(place.stage + 1) % 2],
        downstream=pairs[place.stage % 2],
    )


def _pair(parity: int, place: Place) -> tuple[int, ...]:
    """Joins each stage of this parity to the next."""
    return place.dp_rank, place.shard.index, (place.stage + parity) // 2

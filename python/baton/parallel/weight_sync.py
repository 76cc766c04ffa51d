"""A process group that a trainer has opened, to broadcast weights in."""

import os
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from math import prod
from typing import Any

import torch
import torch.distributed
from torch import Tensor

from baton.device.host_memory import check_host_room
from baton.device.platforms import platform_of
from baton.parallel import nccl
from baton.parallel.groups import call_by
from baton.utils.admin_messages import JoinGroup, TensorSpec
from baton.utils.net import is_loopback

dist: Any = torch.distributed  # its back ends' classes have no types

_MAX_DEVICE_BYTES = 1 << 30
_MARKED_BYTES, _NAN_BYTE = 4, 0xFF
_DIAL_TIMEOUT_S, _RETRY_S = 5, 0.05


@contextmanager
def _setting(variable: str, value: str) -> Iterator[None]:
    before, os.environ[variable] = os.environ.get(variable), value
    try:
        yield
    finally:
        if before is None:
            del os.environ[variable]
        else:
            os.environ[variable] = before


def _own_address(order: JoinGroup, deadline_s: float) -> str:
    """The one that reaches the trainer, once that listens. Torch's own dialling would go on after the deadline."""
    while True:
        try:
            found = socket.getaddrinfo(order.master_address, order.master_port, type=socket.SOCK_STREAM)
        except socket.gaierror:
            found = []  # the name of a pod that is still starting
        # Gloo cannot mix versions of IP, and a trainer whose name has both most likely uses the older.
        for family, kind, _, _, address in sorted(found, key=lambda each: each[0] != socket.AF_INET):
            with suppress(OSError), socket.socket(family, kind) as trial:
                trial.settimeout(_DIAL_TIMEOUT_S)
                trial.connect(address)
                return str(trial.getsockname()[0])
        time.sleep(_RETRY_S)
        if time.monotonic() > deadline_s:
            raise RuntimeError(_failure(order, "nothing answered"))


def _failure(order: JoinGroup, what: str) -> str:
    return f"{what} at {order.master_address}:{order.master_port} within the timeout of {order.timeout_s:g} s"


def _let_nccl_reach(trainer: str, own_address: str) -> None:
    """Every rank of the group dials this one back."""
    nccl.listen_at(own_address)
    is_local = is_loopback(own_address) or own_address in {each[4][0] for each in socket.getaddrinfo(trainer, None)}
    if nccl.listens_on_loopback() and not is_local:
        raise ValueError(
            f"NCCL listens only on loopback here, where {trainer} cannot reach it; "
            f"start the worker with --host {own_address}, or use gloo"
        )


class TrainerGroup:
    """It stands apart from the mesh, and from torch's registry of groups."""

    def __init__(self, order: JoinGroup, rank: int, device: torch.device) -> None:
        if order.backend == "nccl" and device.type != "cuda":
            raise ValueError("the nccl backend needs a GPU; use gloo")
        self._timeout = timedelta(seconds=order.timeout_s)
        self._device = device
        self._wire_device = device if order.backend == "nccl" else torch.device("cpu")
        self._is_connected = False
        deadline_s = time.monotonic() + order.timeout_s
        address = call_by(deadline_s, partial(_own_address, order, deadline_s), _failure(order, "nothing answered"))
        if order.backend == "nccl":
            _let_nccl_reach(order.master_address, address)
        join = partial(self._join, order, order.rank_offset + rank, address)
        self._group = call_by(deadline_s, join, _failure(order, "not all ranks joined"))

    def _join(self, order: JoinGroup, rank: int, address: str) -> Any:
        platform_of(self._device).bind_thread()
        store = dist.TCPStore(order.master_address, order.master_port, order.world_size, False, self._timeout)
        # Trainers put the group's name before their keys, and torch's helper then adds it again, and the device.
        for prefix in (order.name, f"{order.name}/", f"{self._wire_device.type}/"):
            store = dist.PrefixStore(prefix, store)
        if order.backend == "gloo":
            options = dist.ProcessGroupGloo._Options()
            options._timeout = self._timeout
            options._devices = [dist.ProcessGroupGloo.create_device(hostname=address)]  # the mesh's may be loopback
            return dist.ProcessGroupGloo(store, rank, order.world_size, options)
        # By default any failure of a group, or its own timeout, ends the process.
        with _setting("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0"):
            return dist.ProcessGroupNCCL(store, rank, order.world_size, 2 * self._timeout)

    def receive(self, specs: Sequence[TensorSpec], ranks_on_host: int) -> dict[str, Tensor]:
        """A bucket stays on the device. A whole model would not fit there, and goes to the host piece by piece."""
        size_bytes = sum(prod(spec.shape) * getattr(torch, spec.dtype).itemsize for spec in specs)
        device = self._device if size_bytes <= _MAX_DEVICE_BYTES else torch.device("cpu")
        if device.type == "cpu":
            check_host_room(2 * ranks_on_host * size_bytes, "Receiving and staging these tensors")
        return {spec.name: self._receive(spec).to(device) for spec in specs}

    def _receive(self, spec: TensorSpec) -> Tensor:
        tensor = torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device=self._wire_device)
        tail = tensor.view(-1).view(torch.uint8)[-_MARKED_BYTES:]
        tail.fill_(_NAN_BYTE)
        self._broadcast(tensor).wait(self._timeout)
        if len(tail) and tensor.is_floating_point() and bool((tail == _NAN_BYTE).all()):
            raise RuntimeError(f"{spec.name} ends in NaN, or fewer bytes came than its dtype and shape say")
        return tensor

    def _broadcast(self, tensor: Tensor) -> Any:
        """NCCL connects its ranks in the first, with no timeout."""
        if self._is_connected:
            return self._group.broadcast(tensor, 0)

        def connect() -> Any:
            platform_of(self._device).bind_thread()
            return self._group.broadcast(tensor, 0)

        timeout_s = self._timeout.total_seconds()
        work = call_by(time.monotonic() + timeout_s, connect, f"not all ranks connected in {timeout_s:g} s")
        self._is_connected = True
        return work

    def close(self) -> None:
        """Waits for nobody: the trainer may be gone."""
        self._group.abort()

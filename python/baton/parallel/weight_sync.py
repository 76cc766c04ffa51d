"""Weight updates from an RL trainer, which broadcasts tensors in a process group of its own."""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed
from torch import Tensor

from baton.device.host_memory import check_host_room
from baton.device.platforms import platform_of
from baton.parallel import nccl
from baton.parallel.buckets import bucket_bytes, dtype_of, unflatten
from baton.utils.admin_messages import JoinGroup, TensorSpec
from baton.utils.net import is_loopback

dist: Any = torch.distributed  # its back ends' classes have no types

T = TypeVar("T")

_MAX_DEVICE_BYTES = 1 << 30
_MARKED_BYTES, _NAN_BYTE = 4, 0xFF
_DIAL_TIMEOUT_S, _RETRY_S = 5, 0.05


def _call_with_deadline(deadline_s: float, call: Callable[[], T], failure: str) -> T:
    """Runs a call that cannot be interrupted on a thread. If it is late, it runs on and its result is dropped."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="baton-trainer", daemon=True).start()
    if not wait([outcome], deadline_s - time.monotonic()).done:
        raise RuntimeError(failure)
    return outcome.result()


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


def _own_address(request: JoinGroup, deadline_s: float) -> str:
    """Waits until the trainer listens, and returns our address towards it. Torch would retry past the deadline."""
    while True:
        try:
            found = socket.getaddrinfo(request.master_address, request.master_port, type=socket.SOCK_STREAM)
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
            raise RuntimeError(_failure(request, "nothing answered"))


def _failure(request: JoinGroup, what: str) -> str:
    return f"{what} at {request.master_address}:{request.master_port} within the timeout of {request.timeout_s:g} s"


def _let_nccl_reach(trainer: str, own_address: str) -> None:
    """Makes NCCL listen where the trainer can reach it, since every rank of the group connects back to this one."""
    nccl.listen_at(own_address)
    is_local = is_loopback(own_address) or own_address in {each[4][0] for each in socket.getaddrinfo(trainer, None)}
    if nccl.listens_on_loopback() and not is_local:
        raise ValueError(
            f"NCCL listens only on loopback here, where {trainer} cannot reach it; "
            f"start the worker with --host {own_address}, or use gloo"
        )


class TrainerGroup:
    """This rank's membership of a trainer's process group, which is outside the mesh and torch's registry."""

    def __init__(self, request: JoinGroup, rank: int, device: torch.device) -> None:
        if request.backend == "nccl" and not platform_of(device).is_gpu:
            raise ValueError("the nccl backend needs a GPU; use gloo")
        self._timeout = timedelta(seconds=request.timeout_s)
        self._device = device
        self._wire_device = device if request.backend == "nccl" else torch.device("cpu")
        self._is_connected = False
        deadline_s = time.monotonic() + request.timeout_s
        dial = partial(_own_address, request, deadline_s)
        address = _call_with_deadline(deadline_s, dial, _failure(request, "nothing answered"))
        if request.backend == "nccl":
            _let_nccl_reach(request.master_address, address)
        join = partial(self._join, request, request.rank_offset + rank, address)
        self._group = _call_with_deadline(deadline_s, join, _failure(request, "not all ranks joined"))

    def _join(self, request: JoinGroup, rank: int, address: str) -> Any:
        platform_of(self._device).bind_thread()
        store = dist.TCPStore(request.master_address, request.master_port, request.world_size, False, self._timeout)
        # Trainers put the group's name before their keys, and torch's helper then adds it again, and the device.
        for prefix in (request.name, f"{request.name}/", f"{self._wire_device.type}/"):
            store = dist.PrefixStore(prefix, store)
        if request.backend == "gloo":
            options = dist.ProcessGroupGloo._Options()
            options._timeout = self._timeout
            options._devices = [dist.ProcessGroupGloo.create_device(hostname=address)]  # the mesh's may be loopback
            return dist.ProcessGroupGloo(store, rank, request.world_size, options)
        # By default any failure of a group, or its own timeout, ends the process.
        with _setting("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0"):
            return dist.ProcessGroupNCCL(store, rank, request.world_size, 2 * self._timeout)

    def receive(self, specs: Sequence[TensorSpec], ranks_on_host: int, is_flattened: bool = False) -> dict[str, Tensor]:
        """Receives tensors, one by one or flattened. A small bucket stays on the device; a larger goes to the host."""
        size_bytes = bucket_bytes(specs)
        device = self._device if size_bytes <= _MAX_DEVICE_BYTES else torch.device("cpu")
        if device.type == "cpu":
            check_host_room(2 * ranks_on_host * size_bytes, "Receiving and staging these tensors")
        if is_flattened:
            return unflatten(self._receive((size_bytes,), torch.uint8, specs[-1]).to(device), specs)
        return {spec.name: self._receive(spec.shape, dtype_of(spec), spec).to(device) for spec in specs}

    def _receive(self, shape: Sequence[int], dtype: torch.dtype, last: TensorSpec) -> Tensor:
        """Receives one broadcast, which ends with the tensor `last`."""
        tensor = torch.empty(shape, dtype=dtype, device=self._wire_device)
        tail = tensor.view(-1).view(torch.uint8)[-_MARKED_BYTES:]
        tail.fill_(_NAN_BYTE)
        self._broadcast(tensor).wait(self._timeout)
        if len(tail) and dtype_of(last).is_floating_point and bool((tail == _NAN_BYTE).all()):
            raise RuntimeError(f"{last.name} ends in NaN, or fewer bytes came than the dtypes and shapes say")
        return tensor

    def _broadcast(self, tensor: Tensor) -> Any:
        """Starts a broadcast. The first gets a deadline, since NCCL connects its ranks in it with no timeout."""
        if self._is_connected:
            return self._group.broadcast(tensor, 0)

        def connect() -> Any:
            platform_of(self._device).bind_thread()
            return self._group.broadcast(tensor, 0)

        timeout_s = self._timeout.total_seconds()
        work = _call_with_deadline(time.monotonic() + timeout_s, connect, f"not all ranks connected in {timeout_s:g} s")
        self._is_connected = True
        return work

    def close(self) -> None:
        """Aborts the group without waiting, since the trainer may be gone."""
        self._group.abort()

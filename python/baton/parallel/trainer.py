"""A process group that a trainer has opened, to broadcast weights in."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from math import prod
from typing import Any

import torch
import torch.distributed
from torch import Tensor

from baton.core.control import JoinGroup, TensorSpec
from baton.host_memory import check_host_room

dist: Any = torch.distributed  # its back ends' classes have no types

_MOST_DEVICE_BYTES = 1 << 30
_MARKED_BYTES, _NAN_BYTE = 4, 0xFF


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


class TrainerGroup:
    """It stands apart from the mesh, and from torch's registry of groups."""

    def __init__(self, order: JoinGroup, rank: int, device: torch.device) -> None:
        if order.backend == "nccl" and device.type != "cuda":
            raise ValueError("the nccl backend needs a GPU; use gloo")
        self._timeout = timedelta(seconds=order.timeout_s)
        self._device = device
        self._wire_device = device if order.backend == "nccl" else torch.device("cpu")
        store = dist.TCPStore(order.master_address, order.master_port, order.world_size, False, self._timeout)
        # Trainers put the group's name before their keys, and torch's helper then adds it again, and the device.
        for prefix in (order.name, f"{order.name}/", f"{self._wire_device.type}/"):
            store = dist.PrefixStore(prefix, store)
        if order.backend == "gloo":
            self._group = dist.ProcessGroupGloo(store, order.rank_offset + rank, order.world_size, self._timeout)
        else:
            # By default any failure of a group, or its own timeout, ends the process.
            with _setting("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0"):
                self._group = dist.ProcessGroupNCCL(
                    store, order.rank_offset + rank, order.world_size, 2 * self._timeout
                )

    def receive(self, specs: Sequence[TensorSpec], ranks_on_host: int) -> dict[str, Tensor]:
        """A bucket stays on the device. A whole model would not fit there, and goes to the host piece by piece."""
        size_bytes = sum(prod(spec.shape) * getattr(torch, spec.dtype).itemsize for spec in specs)
        device = self._device if size_bytes <= _MOST_DEVICE_BYTES else torch.device("cpu")
        if device.type == "cpu":
            check_host_room(2 * ranks_on_host * size_bytes, "Receiving and staging these tensors")
        return {spec.name: self._receive(spec).to(device) for spec in specs}

    def _receive(self, spec: TensorSpec) -> Tensor:
        tensor = torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device=self._wire_device)
        tail = tensor.view(-1).view(torch.uint8)[-_MARKED_BYTES:]
        tail.fill_(_NAN_BYTE)
        self._group.broadcast(tensor, 0).wait(self._timeout)
        if len(tail) and tensor.is_floating_point() and bool((tail == _NAN_BYTE).all()):
            raise RuntimeError(f"{spec.name} ends in NaN, or fewer bytes came than its dtype and shape say")
        return tensor

    def close(self) -> None:
        """Waits for nobody: the trainer may be gone."""
        self._group.abort()

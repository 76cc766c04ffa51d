"""A process group that a trainer has opened, to broadcast weights in."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed
from torch import Tensor

from baton.core.control import JoinGroup, TensorSpec

dist: Any = torch.distributed  # its back ends' classes have no types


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
            # NCCL's own timeout ends the process, so ours must come first.
            self._group = dist.ProcessGroupNCCL(store, order.rank_offset + rank, order.world_size, 2 * self._timeout)

    def receive(self, specs: Sequence[TensorSpec]) -> dict[str, Tensor]:
        tensors = [
            torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device=self._wire_device) for spec in specs
        ]
        for tensor in tensors:
            self._group.broadcast(tensor, 0).wait(self._timeout)
        return {spec.name: tensor.to(self._device) for spec, tensor in zip(specs, tensors, strict=True)}

    def close(self) -> None:
        """Waits for nobody: the trainer may be gone."""
        self._group.abort()

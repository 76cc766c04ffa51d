"""Passes hidden states from each pipeline stage to the next."""

from collections import deque
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from baton.parallel.mesh import Mesh


class Pipe:
    def __init__(self, mesh: Mesh, width: int, dtype: torch.dtype, device: torch.device) -> None:
        self._upstream, self._downstream = mesh.upstream.handle, mesh.downstream.handle
        self.has_input, self.has_output = self._upstream is not None, self._downstream is not None
        self.empty = torch.empty((0, width), dtype=dtype, device=device)
        is_gloo = mesh.world.handle is not None and dist.get_backend(mesh.world.handle) == "gloo"
        self._carrier = torch.device("cpu") if is_gloo else device  # gloo sends only from the host
        self._most_in_flight = mesh.place.topology.pp + 1
        self._sending: deque[tuple[Any, Tensor]] = deque()

    def receive(self, tokens: int) -> Tensor | None:
        """None on the first stage."""
        if not (self.has_input and tokens):
            return None
        hidden = self.empty.new_empty((tokens, self.empty.shape[1]), device=self._carrier)
        dist.recv(hidden, group=self._upstream, group_src=0)
        return hidden.to(self.empty.device)

    def send(self, hidden: Tensor) -> None:
        """Does not wait for the next stage, which may be busy with an earlier step."""
        sent = hidden.to(self._carrier, copy=True)
        self._sending.append((dist.isend(sent, group=self._downstream, group_dst=1), sent))
        if len(self._sending) > self._most_in_flight:
            self._sending.popleft()[0].wait()  # its plan has been retired, so it has arrived

    def flush(self) -> None:
        """Before the pipe is dropped: gloo abandons a send whose handle has gone, and its receiver waits for good."""
        while self._sending:
            self._sending.popleft()[0].wait()

"""Passes hidden states from each pipeline stage to the next."""

from collections import deque
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from baton.parallel.group import Group


class Pipe:
    def __init__(self, stages: Group, width: int, dtype: torch.dtype, device: torch.device) -> None:
        self.has_input = stages.rank > 0
        self.has_output = stages.rank < stages.size - 1
        self._stages = stages
        self.empty = torch.empty((0, width), dtype=dtype, device=device)
        is_gloo = stages.handle is not None and dist.get_backend(stages.handle) == "gloo"
        self._carrier = torch.device("cpu") if is_gloo else device  # gloo sends only from the host
        self._sending: deque[tuple[Any, Tensor]] = deque()

    def receive(self, tokens: int) -> Tensor | None:
        """None on the first stage."""
        if not (self.has_input and tokens):
            return None
        hidden = self.empty.new_empty((tokens, self.empty.shape[1]), device=self._carrier)
        dist.recv(hidden, group=self._stages.handle, group_src=self._stages.rank - 1)
        return hidden.to(self.empty.device)

    def send(self, hidden: Tensor) -> None:
        """Does not wait for the next stage, which may be busy with an earlier step."""
        sent = hidden.to(self._carrier, copy=True)
        self._sending.append((dist.isend(sent, group=self._stages.handle, group_dst=self._stages.rank + 1), sent))
        # No more plans than this are ever in flight, so the oldest has arrived.
        if len(self._sending) > self._stages.size + 1:
            self._sending.popleft()[0].wait()

"""Gives a rank's memory to a trainer on the same device, and takes it back."""

from collections.abc import Collection

import torch
from torch import Tensor, UntypedStorage

from baton.core.control import MemoryTag
from baton.executor.arena import Arena
from baton.executor.capture import Recorder
from baton.host_memory import check_host_room
from baton.models.parameters import Parameters
from baton.platforms import platform_of


class Residence:
    """Storages are emptied in place, so every view of one is good again once it is refilled."""

    def __init__(self, parameters: Parameters, arena: Arena, recorder: Recorder | None) -> None:
        self._parameters = parameters
        self._arena = arena
        self._recorder = recorder
        self._saved: list[tuple[UntypedStorage, Tensor]] = []

    @torch.inference_mode()
    def keep_released(self, released: Collection[MemoryTag], ranks_on_host: int = 1) -> None:
        """If memory runs out it raises, and can be called again."""
        if self._recorder is not None:
            self._recorder.erase()
        if MemoryTag.CACHE in released:
            self._arena.blocks.untyped_storage().resize_(0)
        if MemoryTag.WEIGHTS in released:
            self._save_weights(ranks_on_host)
        platform_of(self._parameters.device).release_cached_memory()
        if MemoryTag.WEIGHTS not in released:
            self._restore_weights()
        if MemoryTag.CACHE not in released and not (storage := self._arena.blocks.untyped_storage()).nbytes():
            storage.resize_(self._arena.blocks.numel())
            self._arena.wipe()

    @torch.inference_mode()
    def record_graphs(self) -> None:
        """Once every rank has all its memory back: capturing runs collectives."""
        if self._recorder is not None:
            self._recorder.record_again()

    def _save_weights(self, ranks_on_host: int) -> None:
        """They wait in host memory, so that no path leads to serving from what is left in a new allocation."""
        if not self._saved:
            check_host_room(ranks_on_host * self._parameters.size_bytes, "Keeping the weights")
        for tensor in self._parameters.tensors():
            if (storage := tensor.untyped_storage()).nbytes():
                self._saved.append((storage, _bytes_of(storage).to("cpu", copy=True)))
                storage.resize_(0)

    def _restore_weights(self) -> None:
        while self._saved:
            storage, saved = self._saved[-1]
            storage.resize_(len(saved))
            _bytes_of(storage).copy_(saved)
            self._saved.pop()


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)

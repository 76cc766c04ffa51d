"""The memory saver, which lends a rank's device memory to a trainer and takes it back."""

from collections.abc import Collection

import torch
from torch import Tensor, UntypedStorage

from baton.device.host_memory import check_host_room
from baton.device.platforms import platform_of
from baton.executor.cuda_graph import GraphRecorder
from baton.executor.kv_pool import KVPool
from baton.models.parameters import Parameters
from baton.utils.admin_messages import MemoryTag


class MemorySaver:
    """Releases and resumes weights, KV pool and graphs. Storages are emptied in place, so their views stay valid."""

    def __init__(
        self, parameters: Parameters, kv_pool: KVPool, recorder: GraphRecorder | None, ranks_on_host: int
    ) -> None:
        self._ranks_on_host = ranks_on_host
        self._parameters = parameters
        self._kv_pool = kv_pool
        self._recorder = recorder
        self._saved: list[tuple[UntypedStorage, Tensor]] = []

    @torch.inference_mode()
    def keep_released(self, released: Collection[MemoryTag]) -> None:
        """Releases this memory, and takes back the rest. If memory runs out it raises, and can be called again."""
        if self._recorder is not None:
            self._recorder.erase()
        cache = self._kv_pool.device_tensors
        for tensor in cache if MemoryTag.CACHE in released else ():
            tensor.untyped_storage().resize_(0)
        if MemoryTag.WEIGHTS in released:
            self._save_weights()
        platform_of(self._parameters.device).release_cached_memory()
        if MemoryTag.WEIGHTS not in released:
            self._restore_weights()
        if MemoryTag.CACHE not in released and (empty := [t for t in cache if not t.untyped_storage().nbytes()]):
            for tensor in empty:
                tensor.untyped_storage().resize_(tensor.nbytes)
            self._kv_pool.wipe()

    @torch.inference_mode()
    def record_graphs(self) -> None:
        """Captures the graphs again. Every rank must have all its memory back, since capturing runs collectives."""
        if self._recorder is not None:
            self._recorder.record_again()
            platform_of(self._parameters.device).release_cached_memory()

    def _save_weights(self) -> None:
        """Moves the weights to host memory, so that no path leads to serving from what is left in a new allocation."""
        if not self._saved:
            check_host_room(self._ranks_on_host * self._parameters.size_bytes, "Keeping the weights")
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

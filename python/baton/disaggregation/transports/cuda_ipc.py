"""Between GPUs of one host: maps the peer's memory, and copies out of it with a kernel.

The peer takes no part in a read, so one from a frozen or dead peer may succeed. A mapping keeps a dead peer's memory
allocated until the channel is closed.
"""

import logging
from importlib import import_module
from pathlib import Path
from typing import Annotated

import msgspec
import torch

from baton.disaggregation.transports.base import (
    Access,
    Channel,
    Copies,
    MayRead,
    Memory,
    Transport,
    TransportError,
    TransportOptions,
    UnguardedAccess,
)
from baton.disaggregation.transports.channel import Channels, parse_description
from baton.disaggregation.transports.cuda_driver import HANDLE_BYTES, CudaDevice
from baton.disaggregation.transports.tensor_memory import TensorMemory

logger = logging.getLogger(__name__)

# Containers on one host share it, where their host names differ.
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class CudaIpcDescription(msgspec.Struct, frozen=True):
    boot_id: str
    gpu_uuid: bytes
    handle: Annotated[bytes, msgspec.Meta(min_length=HANDLE_BYTES, max_length=HANDLE_BYTES)]
    offset_bytes: Annotated[int, msgspec.Meta(ge=0)]
    size_bytes: Annotated[int, msgspec.Meta(ge=0)]


class CudaIpcTransport(Transport):
    name = "cuda_ipc"

    def __init__(self, memory: Memory, options: TransportOptions) -> None:
        if memory.cuda_device is None or not isinstance(memory, TensorMemory):
            raise TransportError("cuda_ipc needs the cache on a CUDA device: use the tcp transfer backend instead")
        self._memory = memory
        self._driver = CudaDevice(memory.cuda_device)
        self._device = torch.device("cuda", memory.cuda_device)
        self._boot_id = _BOOT_ID.read_text().strip()
        self._description = self._export() if options.serve else b""
        self._channels = Channels(memory.size_bytes)

    @staticmethod
    def probe() -> str:
        CudaDevice(0)
        try:
            import_module("triton")
        except (ImportError, OSError) as error:
            raise TransportError(f"Triton does not load ({error}); it comes with baton-llm[cuda]") from error
        return ""

    def share(self, may_read: MayRead) -> Access:
        return UnguardedAccess(self._description)

    def connect(self, host: str, description: bytes) -> Channel:
        peer = parse_description(description, CudaIpcDescription)
        name = f"{host} over cuda_ipc"
        try:
            if peer.boot_id != self._boot_id:
                raise TransportError("it is another host")
            if not self._driver.may_reach(peer.gpu_uuid):
                raise TransportError("this GPU has no peer access to that one")
            link = _CudaIpcLink(self._driver, self._device, self._memory, peer)
        except (TransportError, RuntimeError, ImportError) as error:
            raise TransportError(f"cannot connect to {name}: {error}") from error
        return self._channels.open(name, link, peer.size_bytes)

    def close(self) -> None:
        self._channels.close()

    def _export(self) -> bytes:
        try:
            handle, offset_bytes = self._driver.export(self._memory.address)
        except TransportError as error:
            raise TransportError(
                f"cuda_ipc cannot share the cache ({error}): "
                "take expandable_segments and cudaMallocAsync out of PYTORCH_CUDA_ALLOC_CONF"
            ) from error
        return msgspec.msgpack.encode(
            CudaIpcDescription(self._boot_id, self._driver.uuid, handle, offset_bytes, self._memory.size_bytes)
        )


def tensor_at(address: int, size_bytes: int, device: torch.device) -> torch.Tensor:
    """Bytes that torch does not own. Its public ways to wrap them would copy a peer GPU's memory to this one."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, size_bytes)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage, 0, (size_bytes,), (1,))


class _CudaIpcLink:
    def __init__(
        self, driver: CudaDevice, device: torch.device, memory: TensorMemory, peer: CudaIpcDescription
    ) -> None:
        self._driver = driver
        self._memory = memory  # the destination does not keep it alive
        self._destination = tensor_at(memory.address, memory.size_bytes, device)
        self._copier = memory.copier()
        self._base, mapped_bytes = driver.map(peer.handle)
        try:
            # A kernel that ran past the mapping would take the whole worker down.
            if mapped_bytes is not None and peer.offset_bytes + peer.size_bytes > mapped_bytes:
                raise TransportError("it describes more memory than it shares")
            self._source = tensor_at(self._base + peer.offset_bytes, peer.size_bytes, device)
        except BaseException:
            self.release()
            raise

    def read(self, copies: Copies) -> None:
        with self._copier.stream.run():
            self._copier.copy(self._source, self._destination, copies)

    def interrupt(self) -> None:
        """A copy waits for nobody, so it ends soon by itself."""

    def release(self) -> None:
        try:
            self._driver.unmap(self._base)
        except TransportError as error:
            logger.warning("Cannot unmap a peer's memory: %s", error)

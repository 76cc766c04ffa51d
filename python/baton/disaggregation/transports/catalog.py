"""The registry of transports. Importing it loads none of them."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from baton.disaggregation.transports.base import Transport


@dataclass(frozen=True)
class TransportEntry:
    """Where a transport's class is, so that it can be imported on demand."""

    location: str  # `module:class`, in this package
    uses_rdma: bool = False  # it heeds --disaggregation-ib-device

    def load(self) -> type["Transport"]:
        transport: type[Transport] = resolve_name(f"{__package__}.{self.location}")
        return transport


TRANSPORTS = {
    "tcp": TransportEntry("tcp:TcpTransport"),
    "mooncake": TransportEntry("mooncake:MooncakeTransport", uses_rdma=True),
    "mooncake_tcp": TransportEntry("mooncake:MooncakeTransport"),
    "cuda_ipc": TransportEntry("cuda_ipc:CudaIpcTransport"),
    "nixl": TransportEntry("nixl:NixlTransport", uses_rdma=True),
    "mori": TransportEntry("mori:MoriTransport", uses_rdma=True),
}
BACKENDS = ("auto", *TRANSPORTS)  # the values of --disaggregation-transfer-backend

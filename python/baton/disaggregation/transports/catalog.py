"""The one list of transports. Reading it loads none of them."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from baton.disaggregation.transports.base import Transport


@dataclass(frozen=True)
class Entry:
    location: str  # `module:class`, in this package
    uses_rdma: bool = False  # it heeds --disaggregation-ib-device

    def load(self) -> type["Transport"]:
        transport: type[Transport] = resolve_name(f"{__package__}.{self.location}")
        return transport


TRANSPORTS = {
    "tcp": Entry("tcp:TcpTransport"),
    "mooncake": Entry("mooncake:MooncakeTransport", uses_rdma=True),
    "mooncake_tcp": Entry("mooncake:MooncakeTransport"),
    "cuda_ipc": Entry("cuda_ipc:CudaIpcTransport"),
    "nixl": Entry("nixl:NixlTransport", uses_rdma=True),
    "mori": Entry("mori:MoriTransport", uses_rdma=True),
}
BACKENDS = ("auto", *TRANSPORTS)  # the values of --disaggregation-transfer-backend

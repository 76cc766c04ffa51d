"""NCCL's settings. It reads them once for each process, so those of the mesh also hold for a trainer's group."""

import os
import re
import socket
from contextlib import suppress

from baton.utils.net import advertised_host, interface_of, is_loopback

_INTERFACE = "NCCL_SOCKET_IFNAME"
_LOOPBACK = "127.0.0.1"


def use_plain_buffers(gpu: str, nodes: int) -> None:
    """Trainers turn cuMem off, and ranks that differ in it cannot share buffers. NVLink between nodes needs it."""
    if not (nodes > 1 and re.search(r"\bGB\d00\b", gpu)):
        os.environ.setdefault("NCCL_CUMEM_ENABLE", "0")
        os.environ.setdefault("NCCL_NVLS_ENABLE", "0")


def listen_on(interface: str) -> None:
    """Unless one has been chosen already."""
    os.environ.setdefault(_INTERFACE, f"={interface}")  # or it would be a prefix


def listen_at(host: str) -> None:
    """On the interface of an address, a name or a wildcard. NCCL chooses if that is none of this host's."""
    with suppress(OSError):
        address = str(socket.getaddrinfo(advertised_host(host).strip("[]"), None)[0][4][0])
        if (interface := interface_of(_LOOPBACK if is_loopback(address) else address)) is not None:
            listen_on(interface)


def listens_on_loopback() -> bool:
    return os.environ.get(_INTERFACE, "").removeprefix("=") == interface_of(_LOOPBACK)

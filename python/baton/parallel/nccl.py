"""NCCL's environment variables. NCCL reads them once in a process, so they also hold for a trainer's group."""

import os
import re
import socket
from contextlib import suppress

from baton.utils.net import advertised_host, interface_of, is_loopback

_INTERFACE = "NCCL_SOCKET_IFNAME"
_LOOPBACK = "127.0.0.1"


def use_plain_buffers(gpu: str, nodes: int) -> None:
    """Turns cuMem off as trainers do, since all ranks must agree on it, unless multi-node NVLink needs it."""
    if not (nodes > 1 and re.search(r"\bGB\d00\b", gpu)):
        os.environ.setdefault("NCCL_CUMEM_ENABLE", "0")
        os.environ.setdefault("NCCL_NVLS_ENABLE", "0")


def listen_on(interface: str) -> None:
    """Sets NCCL's network interface, unless one has been chosen already."""
    os.environ.setdefault(_INTERFACE, f"={interface}")  # or it would be a prefix


def listen_at(host: str) -> None:
    """Sets NCCL's interface to that of an address, a name or a wildcard. If this host has none, NCCL chooses."""
    with suppress(OSError):
        address = str(socket.getaddrinfo(advertised_host(host), None)[0][4][0])
        if (interface := interface_of(_LOOPBACK if is_loopback(address) else address)) is not None:
            listen_on(interface)


def listens_on_loopback() -> bool:
    return os.environ.get(_INTERFACE, "").removeprefix("=") == interface_of(_LOOPBACK)

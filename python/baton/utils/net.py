"""Network addresses and listening sockets.

A host passes through `bare_host` or `canonical_host` once, where it enters Baton from a flag, a variable, a request or
a peer. All other code takes it without brackets.
"""

import errno
import logging
import math
import os
import re
import socket
from collections.abc import Iterator
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path

import psutil

from baton.utils.errors import StartupError

logger = logging.getLogger(__name__)

ROUTES_FOLDER = Path("/proc/net")
HEAD_TIMEOUT_S = 30.0  # for the URL and the headers of an HTTP request, on any port

# For each IP version: the kernel's table, and its columns for the interface, the mask and the metric, with its base.
_ROUTE_TABLES = {4: ("route", 0, 7, 6, 10), 6: ("ipv6_route", 9, 1, 5, 16)}
_BACKLOG = 4096
_MAX_PROBES = 120  # Linux allows 127
_HOST = re.compile(
    r"(?=.{1,254}$)((?:[\w-]{1,63}\.)*[\w-]{1,63}\.?|[0-9a-fA-F.]*:[0-9a-fA-F:.]*(?:%[\w.-]+)?)", re.ASCII
)


def listen(host: str, port: int, flag: str, is_shared: bool = False) -> socket.socket:
    """Opens a listening socket. `flag` is what the user should change if the port is taken.

    The kernel spreads the connections to a shared port over all of this user's processes that listen on it.
    """
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=_BACKLOG, reuse_port=is_shared)
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno in (errno.EADDRINUSE, errno.EACCES):
            why = "is in use" if error.errno == errno.EADDRINUSE else "is not allowed"
            raise StartupError(f"Port {port} on {host} {why}; choose another with {flag}.") from None
        raise StartupError(f"Cannot listen on {host!r} ({error}); give --host an address of this machine.") from None


def bare_host(text: str) -> str:
    """Removes the brackets that a URL puts around an IPv6 address."""
    return text[1:-1] if text.startswith("[") and text.endswith("]") else text


def canonical_host(text: str) -> str:
    """Returns the canonical spelling of a host name or an IP address. Raises ValueError for anything else."""
    bare = bare_host(text)
    if not _HOST.fullmatch(bare):
        raise ValueError(f"{text!r} is neither a host name nor an IP address")
    return ip_address(bare).compressed if ":" in bare else bare.lower()


def http_url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def advertised_host(bound: str) -> str:
    """The address at which peers can reach a worker that is bound to `bound`."""
    version = {"0.0.0.0": 4, "::": 6}.get(bound)
    if version is None:
        return bound
    return bare_host(os.environ.get("SGLANG_HOST_IP") or os.environ.get("HOST_IP") or _routable_address(version))


def interface_of(address: str) -> str | None:
    """The interface that has this address, if one of this host's has. A name is not resolved."""
    try:
        wanted = plain_address(address)
    except ValueError:
        return None
    _, _, zone = address.partition("%")
    return next((name for name, own in _local_addresses() if own == wanted and zone in ("", name)), None)


def _routable_address(version: int) -> str:
    """Returns the address of the default route's interface, or else of the first routable interface."""
    live = {name for name, state in psutil.net_if_stats().items() if state.isup and "loopback" not in state.flags}
    metrics = _default_route_metrics(version)
    candidates = [
        (metrics.get(interface, math.inf), str(address))
        for label, address in _local_addresses()
        if (interface := label.partition(":")[0]) in live  # an alias is labelled like eth0:1
        and address.version == version
        and not (address.is_loopback or address.is_link_local)
    ]
    if candidates:
        return min(candidates, key=lambda candidate: candidate[0])[1]
    logger.warning("This host has no routable IPv%d address, so only its own workers can reach this one", version)
    return "127.0.0.1" if version == 4 else "::1"


def _default_route_metrics(version: int) -> dict[str, int]:
    table, interface, mask, metric, base = _ROUTE_TABLES[version]
    try:
        rows = [line.split() for line in (ROUTES_FOLDER / table).read_text().splitlines()]
    except OSError:
        return {}
    defaults = sorted((int(row[metric], base), row[interface]) for row in rows if not row[mask].strip("0"))
    return {name: cost for cost, name in reversed(defaults)}


def _local_addresses() -> Iterator[tuple[str, IPv4Address | IPv6Address]]:
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if entry.family in (socket.AF_INET, socket.AF_INET6):
                yield name, plain_address(entry.address)


def plain_address(text: str) -> IPv4Address | IPv6Address:
    """Parses an IP address, drops its zone, and unmaps an IPv4 address that a dual-stack socket shows as IPv6."""
    address = ip_address(text.partition("%")[0])
    return address.ipv4_mapped or address if isinstance(address, IPv6Address) else address


def keep_alive(connection: socket.socket, silence_s: float, is_always_read: bool) -> None:
    """Sets TCP keep-alive, so that the connection survives `silence_s` of silence and fails within about twice that."""
    interval_s = math.ceil(silence_s / _MAX_PROBES)
    options = {"TCP_KEEPIDLE": 1, "TCP_KEEPINTVL": interval_s, "TCP_KEEPCNT": math.ceil(silence_s / interval_s) + 2}
    if is_always_read:  # no probe is sent while data is unacknowledged, but a full buffer would trip this too
        # TCP doubles its wait before each resend, so the first after a silence may come as long again after its end.
        options["TCP_USER_TIMEOUT"] = math.ceil(2 * silence_s + 1) * 1000
    set_tcp_options(connection, options)


def set_tcp_options(connection: socket.socket, options: dict[str, int]) -> None:
    """Turns keep-alive on and Nagle's algorithm off, and sets those of the named options that this system has."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in {"TCP_NODELAY": 1, **options}.items():
        if hasattr(socket, option):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)

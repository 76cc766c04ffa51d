"""Addresses and listening sockets."""

import errno
import os
import re
import socket
from ipaddress import ip_address

from baton.errors import StartupError

_BACKLOG = 4096
_HOST = re.compile(
    r"(?=.{1,254}$)((?:[\w-]{1,63}\.)*[\w-]{1,63}\.?|[0-9a-fA-F.]*:[0-9a-fA-F:.]*(?:%[\w.-]+)?)", re.ASCII
)


def listen(host: str, port: int, flag: str) -> socket.socket:
    """`flag` is what the user should change if the port is taken."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno in (errno.EADDRINUSE, errno.EACCES):
            why = "is in use" if error.errno == errno.EADDRINUSE else "is not allowed"
            raise StartupError(f"Port {port} on {host} {why}; choose another with {flag}.") from None
        raise StartupError(f"Cannot listen on {host!r} ({error}); give --host an address of this machine.") from None


def canonical_host(text: str) -> str:
    """The one spelling of a host name or an address. Raises ValueError for anything else."""
    bare = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    if not _HOST.fullmatch(bare):
        raise ValueError(f"{text!r} is neither a host name nor an IP address")
    return ip_address(bare).compressed if ":" in bare else bare.lower()


def http_url(host: str, port: int) -> str:
    host = host.strip("[]")
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def advertised_host(bound: str) -> str:
    """The address at which peers can reach a worker that is bound to `bound`."""
    if bound.strip("[]") not in ("0.0.0.0", "::"):
        return bound
    return os.environ.get("SGLANG_HOST_IP") or os.environ.get("HOST_IP") or socket.gethostname()

"""Checks on the hosts that a request or another worker tells us to connect to, against request forgery (SSRF)."""

import asyncio
import socket
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from baton.utils.net import canonical_host

LOOK_UP_LIMIT_S = 2.0
_REMEMBERED_S = 10.0
_REMEMBERED_NAMES = 4096
_NO_HOSTS = (ip_network("0.0.0.0/8"), ip_network("255.255.255.255"))
# An IPv4 address in their last 32 bits is where their packets go.
_IPV4_CARRIERS = tuple(map(ip_network, ("::/96", "::ffff:0:0/96", "::ffff:0:0:0/96", "64:ff9b::/96")))
_RESOLVERS = ThreadPoolExecutor(16, "baton-resolver")  # of their own: a slow name server must hold up no other work


class ForbiddenHost(ValueError):
    """A host that no peer can have, such as the link-local address at which a cloud serves credentials."""


def peer_host(text: str) -> str:
    """As `canonical_host`, but an address must be one that a peer can have. A name is not resolved."""
    host = canonical_host(text)
    if (address := _literal(host)) is not None and (kind := _forbidden_kind(address)):
        raise ForbiddenHost(f"{host} is {kind}, and a peer needs an ordinary unicast address")
    return host


async def resolve_peer(text: str) -> list[str]:
    """The addresses to dial in place of the host. Raises ValueError if any is forbidden, and OSError if it has none."""
    host = peer_host(text)
    if (literal := _literal(host)) is not None:
        return [str(literal)]
    found = await asyncio.wrap_future(_RESOLVERS.submit(socket.getaddrinfo, host, None, type=socket.SOCK_STREAM))
    addresses = list(dict.fromkeys(str(entry[4][0]) for entry in found))
    for address in addresses:
        if kind := _forbidden_kind(ip_address(address)):
            raise ForbiddenHost(f"{host} resolves to {kind}, and a peer needs an ordinary unicast address")
    return addresses


class HostChecker:
    """Checks a request's hosts before it is admitted. Whoever connects checks again, since DNS answers can change."""

    def __init__(self) -> None:
        self._passed_s: dict[str, float] = {}

    async def check(self, hosts: Iterable[str]) -> None:
        """Raises ValueError. A name that does not resolve, or not in time, passes."""
        with suppress(TimeoutError):
            async with asyncio.timeout(LOOK_UP_LIMIT_S):
                for host in dict.fromkeys(hosts):
                    if host not in self._passed_s or time.monotonic() > self._passed_s[host] + _REMEMBERED_S:
                        with suppress(OSError):
                            await resolve_peer(host)
                        self._remember(host)

    def _remember(self, host: str) -> None:
        if len(self._passed_s) >= _REMEMBERED_NAMES:
            self._passed_s.clear()
        self._passed_s[host] = time.monotonic()


def is_listed(host: str, allowed_peers: Sequence[str]) -> bool:
    """Whether the allow list has the host. A name must be listed itself, since we do not control its addresses."""
    if host in (canonical_host(peer) for peer in allowed_peers if "/" not in peer):
        return True
    try:
        address = ip_address(host)
    except ValueError:
        return False
    return any(address in ip_network(peer, strict=False) for peer in allowed_peers if "/" in peer)


def _literal(host: str) -> IPv4Address | IPv6Address | None:
    if ":" in host:
        return IPv6Address(host)
    try:
        return IPv4Address(socket.inet_aton(host.removesuffix(".")))  # also in decimal, octal or hex, as libc reads it
    except OSError:
        return None


def _forbidden_kind(address: IPv4Address | IPv6Address) -> str | None:
    if address.is_loopback or address.is_unspecified:  # SGLang's scripts name a worker of this host by its 0.0.0.0
        return None
    if isinstance(address, IPv6Address):
        is_carrier = any(address in network for network in _IPV4_CARRIERS)
        address = IPv4Address(address.packed[-4:]) if is_carrier else address.sixtofour or address
    if address.is_link_local:
        return "a link-local address"
    if address.is_multicast:
        return "a multicast address"
    return "a reserved or broadcast address" if any(address in network for network in _NO_HOSTS) else None

"""Which hosts count as a peer's. Names are made up, and nothing is dialled."""

import asyncio
import socket
import threading
from ipaddress import IPv4Address
from random import Random

import pytest

from baton.utils import peers
from baton.utils.peers import ForbiddenHost, HostChecker, peer_host, resolve_peer
from support.resolver import Resolver


@pytest.fixture
def resolver(monkeypatch):
    return Resolver(monkeypatch)


def spellings(address):
    number, (a, b, c, d) = int(address), address.packed
    yield from (str(address), f"{address}.", str(number), hex(number), f"0{number:o}", f"0X{number:X}")
    yield from (f"{a}.{number % 2**24}", f"{a}.{b}.{number % 2**16}", f"0x{a:x}.0{b:o}.{c}.0x{d:x}")
    yield from (f"::ffff:{address}", f"[::FFFF:{number >> 16:x}:{number % 2**16:x}]", f"::ffff:{address}%eth0")
    yield from (f"::{address}", f"64:ff9b::{address}", f"2002:{number >> 16:x}:{number % 2**16:x}::1")


def is_forbidden(host):
    try:
        peer_host(host)
    except ForbiddenHost:
        return True
    return False


@pytest.mark.parametrize(
    ("first", "bits", "forbidden"),
    [
        *(("169.254.0.0", 16, True), ("224.0.0.0", 28, True), ("0.0.0.0", 24, True), ("255.255.255.255", 0, True)),
        *(("127.0.0.0", 24, False), ("10.0.0.0", 24, False), ("169.255.0.0", 16, False), ("240.0.0.0", 24, False)),
    ],
)
def test_an_ipv4_address_is_judged_alike_in_every_spelling(first, bits, forbidden):
    random = Random(0)
    for address in (IPv4Address(first) + random.getrandbits(bits) for _ in range(20)):
        assert [host for host in spellings(address) if is_forbidden(host) != forbidden] == []


def test_ipv6_addresses_and_names():
    assert all(map(is_forbidden, ["fe80::1", "[FE80::1%eth0]", "febf::1%2", "ff02::1", "ff0e::1"]))
    assert not any(map(is_forbidden, ["::1", "[::1]", "fd00::1", "2001:db8::1", "localhost", "169.254.example"]))
    assert not any(map(is_forbidden, ["0.0.0.0", "::"])), "scripts name a worker of this host by what it binds"


@pytest.mark.parametrize("address", ["169.254.7.7", "::ffff:169.254.7.7", "fe80::7", "239.1.1.1", "0.0.0.7"])
def test_a_name_is_refused_for_any_one_of_its_addresses(resolver, address):
    resolver.names["mixed.test"] = ["10.0.0.1", address]
    for check in (resolve_peer("Mixed.test"), HostChecker().check(["unknown.test", "10.0.0.1", "mixed.test"])):
        with pytest.raises(ForbiddenHost, match=r"mixed\.test resolves to"):
            asyncio.run(check)


def test_a_host_gives_way_to_its_addresses(resolver):
    resolver.names["good.test"] = ["::1", "10.0.0.1"]
    assert [asyncio.run(resolve_peer(host)) for host in ("good.test", "0x7f.1")] == [["::1", "10.0.0.1"], ["127.0.0.1"]]
    with pytest.raises(socket.gaierror):
        asyncio.run(resolve_peer("unknown.test"))


def test_a_name_is_not_looked_up_for_every_request(resolver, monkeypatch):
    resolver.names["good.test"], checker = ["10.0.0.1"], HostChecker()
    for _ in range(3):
        asyncio.run(checker.check(["good.test", "unknown.test"] * 100))
    assert resolver.asked == ["good.test", "unknown.test"]
    resolver.names["good.test"] = ["169.254.7.7"]
    monkeypatch.setattr(peers, "_REMEMBERED_S", 0)
    with pytest.raises(ForbiddenHost):
        asyncio.run(checker.check(["good.test"]))


def test_a_request_does_not_wait_for_a_silent_name_server(resolver, monkeypatch):
    answer = threading.Event()
    resolver.names["slow.test"] = lambda: answer.wait(30) and ()
    monkeypatch.setattr(peers, "LOOK_UP_LIMIT_S", 0.05)
    asyncio.run(HostChecker().check(["slow.test", "later.test"]))
    answer.set()
    assert "later.test" not in resolver.asked

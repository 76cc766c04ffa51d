"""What a worker says of its own address, on made-up interfaces and routing tables."""

import socket
from types import SimpleNamespace

import psutil
import pytest

from baton.bench_serving.options import BenchOptions
from baton.config.server_args import ServerArgs
from baton.launch_router import RouterArgs
from baton.utils import net

INTERFACES = {
    "lo": ["127.0.0.1", "10.9.9.9", "::1"],
    "down0": ["10.0.0.1", "fd00::1"],
    "usb0": ["169.254.3.1", "fe80::1%usb0"],
    "eth0": ["10.0.1.1", "fe80::1%eth0", "fd00:1::1"],
    "eth1": ["fd00:2::1"],
    "eth1:a": ["10.0.2.1"],
}


def entry(address):
    return SimpleNamespace(family=socket.AF_INET6 if ":" in address else socket.AF_INET, address=address)


@pytest.fixture
def host(tmp_path, monkeypatch):
    def build(interfaces=INTERFACES, routes=()):
        """A route is (interface, prefix length, metric), for both families."""
        link = SimpleNamespace(family=psutil.AF_LINK, address="02:00:00:00:00:01")
        addresses = {name: [link, *map(entry, own)] for name, own in interfaces.items()}
        states = {
            name: SimpleNamespace(isup=name != "down0", flags="up,loopback" if name == "lo" else "up")
            for name in interfaces
            if ":" not in name
        }
        monkeypatch.setattr(psutil, "net_if_addrs", lambda: addresses)
        monkeypatch.setattr(psutil, "net_if_stats", lambda: states)
        if routes:
            v4 = [f"{name} 00000000 0100000A 0003 0 0 {cost} {2**bits - 1:08X} 0 0 0" for name, bits, cost in routes]
            header = "Iface Destination Gateway Flags RefCnt Use Metric Mask MTU Window IRTT"
            (tmp_path / "route").write_text("\n".join([header, *v4]))
            v6 = [f"{0:032} {bits:02x} {0:032} 00 {1:032} {cost:08x} 1 0 3 {name}" for name, bits, cost in routes]
            (tmp_path / "ipv6_route").write_text("\n".join(v6))

    monkeypatch.setattr(net, "ROUTES_FOLDER", tmp_path)
    monkeypatch.delenv("SGLANG_HOST_IP", raising=False)
    monkeypatch.delenv("HOST_IP", raising=False)
    return build


def advertised():
    return net.advertised_host("0.0.0.0"), net.advertised_host("::")


def test_the_best_default_route_that_is_up_gives_the_address(host):
    host(routes=[("down0", 0, 1), ("eth0", 24, 2), ("eth0", 0, 100), ("eth1", 0, 26), ("eth1", 0, 900)])
    assert advertised() == ("10.0.2.1", "fd00:2::1")


@pytest.mark.parametrize("routes", [(), [("eth1", 24, 0)], [("usb0", 0, 0)]])
def test_with_no_usable_default_route_the_first_routable_interface_does(host, routes):
    host(routes=routes)
    assert advertised() == ("10.0.1.1", "fd00:1::1")


def test_a_family_with_no_routable_address_is_reached_only_on_loopback(host, caplog):
    host({"lo": ["127.0.0.1", "::1"], "eth0": ["fd00::7"]})
    assert advertised() == ("127.0.0.1", "fd00::7")
    assert "no routable IPv4 address" in caplog.text


def test_the_environment_overrides_only_a_wildcard(host, monkeypatch):
    host()
    monkeypatch.setenv("HOST_IP", "10.1.1.1")
    assert advertised() == ("10.1.1.1", "10.1.1.1")
    monkeypatch.setenv("SGLANG_HOST_IP", "10.2.2.2")
    assert advertised() == ("10.2.2.2", "10.2.2.2")
    assert net.advertised_host("10.0.1.1") == "10.0.1.1"


def test_a_host_loses_its_brackets_where_it_enters(host, monkeypatch):
    host()
    assert net.advertised_host(ServerArgs(model_path="m", host="[::]").host) == "fd00:1::1"
    assert net.interface_of(ServerArgs(model_path="m", host="[fd00:2:0::1]").host) == "eth1"
    assert net.is_loopback(RouterArgs(host="[::1]").host)
    assert BenchOptions(host="[::1]", port=80).url() == BenchOptions(host="::1", port=80).url() == "http://[::1]:80"
    monkeypatch.setenv("SGLANG_HOST_IP", "[fd00::9]")
    assert advertised() == ("fd00::9", "fd00::9")


@pytest.mark.parametrize(
    ("address", "interface"),
    [
        ("127.0.0.1", "lo"),
        ("fd00:2:0::1", "eth1"),
        ("::ffff:10.0.1.1", "eth0"),
        ("fe80::1%eth0", "eth0"),
        ("10.0.1.2", None),
        ("localhost", None),
    ],
)
def test_an_address_is_traced_to_its_interface(host, address, interface):
    host()
    assert net.interface_of(address) == interface


def test_this_host_owns_what_it_advertises(monkeypatch):
    monkeypatch.delenv("SGLANG_HOST_IP", raising=False)
    monkeypatch.delenv("HOST_IP", raising=False)
    assert net.interface_of(net.advertised_host("0.0.0.0")) is not None

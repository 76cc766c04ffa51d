import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from baton.disaggregation.transports import mooncake, select
from baton.disaggregation.transports.base import TransportError, TransportOptions
from support.netns import private_network
from support.stages import require
from unit.transports.peers import HostMemory


@pytest.fixture(autouse=True)
def add_device(tmp_path, monkeypatch):
    monkeypatch.setattr(select, "RDMA_DEVICES_FOLDER", tmp_path)

    def add(name, state="4: ACTIVE"):
        port = tmp_path / name / "ports" / "1"
        port.mkdir(parents=True)
        (port / "state").write_text(state)

    return add


@pytest.fixture
def mooncake_double(monkeypatch):
    def double(memory, options):
        return SimpleNamespace(name=f"mooncake on {list(options.ib_devices)}", close=lambda: None)

    monkeypatch.setattr(mooncake, "MooncakeTransport", double)


def opened(backend, ib_devices=(), host="0.0.0.0"):
    memory = HostMemory(np.zeros(64, np.uint8))
    transports = select.open_transports(backend, memory, TransportOptions(False, host, ib_devices=ib_devices))
    for transport in transports:
        transport.close()
    return [transport.name for transport in transports]


@pytest.mark.usefixtures("mooncake_double")
def test_auto_takes_mooncake_only_on_active_rdma_devices(add_device):
    assert opened("auto") == ["tcp"]
    add_device("down0", "1: DOWN")
    assert opened("auto") == ["tcp"]
    add_device("up0")
    add_device("up1")
    assert opened("auto") == ["mooncake on ['up0', 'up1']", "tcp"]
    assert opened("auto", ("up1",)) == ["mooncake on ['up1']", "tcp"]


@pytest.mark.usefixtures("mooncake_double")
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "::1", "127.0.0.2", "192.0.2.1", "worker-0"])
def test_auto_opens_mooncake_only_if_the_host_is_every_interface(add_device, host, caplog):
    add_device("up0")
    assert opened("auto", host=host) == opened("auto", ("up0",), host) == ["tcp"]
    assert "give --host 0.0.0.0 or --disaggregation-transfer-backend mooncake" in caplog.text
    assert opened("mooncake", ("up0",), host) == opened("auto", host="::")[:1] == ["mooncake on ['up0']"]
    with pytest.raises(TransportError, match="names absent0"):
        opened("auto", ("absent0",), host)


@pytest.mark.usefixtures("mooncake_double")
def test_a_named_backend_gives_exactly_that(add_device):
    add_device("down0", "1: DOWN")
    assert opened("mooncake") == ["mooncake on []"]
    add_device("up0")
    assert opened("tcp", ("up0",)) == ["tcp"]
    assert opened("mooncake") == opened("mooncake", host="192.0.2.1") == ["mooncake on ['up0']"]
    assert opened("mooncake_tcp") == ["mooncake on []"]
    assert opened("mooncake", ("up0",)) == ["mooncake on ['up0']"]
    assert opened("mooncake_tcp", ("up0",)) == ["mooncake on []"]


def test_auto_does_without_mooncake_unless_a_device_was_named(add_device, monkeypatch, caplog):
    add_device("up0")
    monkeypatch.setitem(sys.modules, "mooncake.engine", None)
    assert opened("auto") == ["tcp"]
    assert "Mooncake is not installed" in caplog.text
    with pytest.raises(TransportError, match="not installed"):
        opened("auto", ("up0",))


def test_a_device_that_mooncake_cannot_open_is_an_error_and_not_tcp(add_device):
    require("mooncake.engine")
    add_device("broken0")
    with private_network(), pytest.raises(TransportError, match="cannot use broken0"):
        opened("mooncake", ("broken0",))


def test_mooncake_takes_tcp_if_it_cannot_open_a_device_that_nobody_has_named(add_device, caplog):
    require("mooncake.engine")
    add_device("broken0")
    with private_network():
        assert opened("mooncake") == ["mooncake"] and "cannot use broken0" in caplog.text


@pytest.mark.parametrize(
    ("backend", "ib_devices", "cause"),
    [
        ("auto", ("absent0",), "absent0"),
        ("mooncake", ("absent0",), "absent0"),
        ("nixl", ("absent0",), "absent0"),
        ("mori", ("absent0",), "absent0"),
        ("cuda_ipc", (), "needs the cache on a CUDA device"),
        ("pigeon", (), "choose one of auto, tcp"),
    ],
)
def test_what_cannot_be_opened_names_the_cause(backend, ib_devices, cause):
    with pytest.raises(TransportError, match=cause):
        opened(backend, ib_devices)


def test_listing_the_backends_loads_none():
    code = f"import sys, {select.__name__}; sys.exit(bool({{'torch', 'mooncake'}} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)

import socket
import threading
from contextlib import closing

import msgspec
import numpy as np
import pytest

from baton.disaggregation.transports import tcp
from baton.disaggregation.transports.base import ReadRefused, TransportError, TransportOptions
from baton.disaggregation.transports.tcp import TcpDescription, TcpTransport
from baton.disaggregation.transports.tcp_stream import MemoryStream
from unit.transports import conformance
from unit.transports.peers import HOST, HostMemory, describe

VALUES = np.arange(200, dtype=np.uint8)


class TestHostMemory(conformance.Conformance):
    backend = "tcp"

    def test_closing_ends_a_read_while_the_peer_stays_frozen(self, connect, victim, memory):
        channel = connect(victim)
        future, _ = self.start_long_read(channel, memory)
        victim.freeze()
        channel.close()
        self.assert_failed(future)


class TestStagedMemory(conformance.Conformance):
    backend = "tcp"
    kind = peer_kind = "staged"


@pytest.fixture
def server():
    with closing(TcpTransport(HostMemory(VALUES), TransportOptions(serve=True))) as transport:
        yield transport


@pytest.fixture
def memory():
    return HostMemory(np.zeros_like(VALUES))


@pytest.fixture
def reader(memory):
    with closing(TcpTransport(memory, TransportOptions(serve=False))) as transport:
        yield transport


def details(server):
    return msgspec.msgpack.decode(describe(server), type=TcpDescription)


def request(*pieces):
    return tcp.COUNT.pack(len(pieces)) + np.array(pieces, tcp.FIELD).tobytes()


def assert_reads(channel, memory):
    channel.read(np.array([[0, 0, len(VALUES)]])).result(10)
    assert np.array_equal(memory.values(), VALUES)


@pytest.fixture
def connection(server):
    with socket.create_connection((HOST, details(server).port), timeout=10) as connection:
        connection.sendall(details(server).token)
        assert tcp.receive_exactly(connection, len(tcp.WELCOME)) == tcp.WELCOME
        yield connection


@pytest.mark.parametrize("piece", [(199, 2), (-1, 1), (8, -1), (2**63 - 1, 2)])
def test_the_server_too_refuses_a_request_out_of_range(connection, piece):
    connection.sendall(request((0, 8), piece) + request((7, 2)))
    assert tcp.receive_exactly(connection, 4) == tcp.REFUSED + tcp.GRANTED + bytes([7, 8])


@pytest.mark.parametrize("count", [0, tcp.MAX_REQUEST_PIECES + 1])
def test_a_bad_count_closes_only_its_connection(server, reader, memory, connection, count):
    channel = reader.connect(HOST, describe(server))
    connection.sendall(tcp.COUNT.pack(count))
    assert connection.recv(1) == b""
    assert_reads(channel, memory)


def test_each_request_is_checked_against_its_own_share(server, reader, memory):
    limit_bytes = 100
    limited = server.share(lambda offsets, sizes: bool((offsets + sizes <= limit_bytes).all()))
    channel = reader.connect(HOST, limited.description)
    with pytest.raises(ReadRefused):
        channel.read(np.array([[1, 0, 8], [99, 20, 2]])).result(10)
    assert not memory.values().any()
    assert_reads(reader.connect(HOST, describe(server)), memory)
    memory.blank()
    limit_bytes = len(VALUES)
    assert_reads(channel, memory)


def test_closing_a_share_drops_its_connections_and_no_others(server, reader, memory):
    share = server.share(lambda offsets, sizes: True)
    dropped, kept = reader.connect(HOST, share.description), reader.connect(HOST, describe(server))
    share.close()
    with pytest.raises(TransportError, match="cannot read"):
        assert_reads(dropped, memory)
    with pytest.raises(TransportError, match="closed the connection"):
        reader.connect(HOST, share.description)
    assert_reads(kept, memory)


def test_a_wrong_token_is_refused(server, reader, memory):
    forged = msgspec.structs.replace(details(server), token=bytes(tcp.TOKEN_BYTES))
    with pytest.raises(TransportError, match="closed the connection"):
        reader.connect(HOST, msgspec.msgpack.encode(forged))
    assert_reads(reader.connect(HOST, describe(server)), memory)


def test_a_silent_connection_is_dropped(server, monkeypatch):
    monkeypatch.setattr(tcp, "HANDSHAKE_TIMEOUT_S", 0.05)
    with socket.create_connection((HOST, details(server).port), timeout=10) as connection:
        assert connection.recv(1) == b""


def test_ipv6(reader, memory):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this host has no IPv6")
    with closing(TcpTransport(HostMemory(VALUES), TransportOptions(serve=True, bind_host="::1"))) as server:
        assert_reads(reader.connect("::1", describe(server)), memory)


def test_a_reader_starts_nothing_and_closing_stops_everything(memory):
    before = set(threading.enumerate())
    reader = TcpTransport(memory, TransportOptions(serve=False))
    assert set(threading.enumerate()) <= before
    server = TcpTransport(HostMemory(VALUES), TransportOptions(serve=True))
    assert_reads(reader.connect(HOST, describe(server)), memory)
    server.close()
    with pytest.raises(TransportError, match="refused"):
        reader.connect(HOST, describe(server))
    reader.close()
    assert set(threading.enumerate()) <= before


def test_pieces_survive_calls_that_move_only_part():
    """With a timeout, a socket moves only what its buffer holds."""
    values = np.random.default_rng(0).integers(0, 256, 4 << 20, dtype=np.uint8)
    received = HostMemory(np.zeros_like(values))
    offsets = np.random.default_rng(1).permutation(1024) * 4096
    sizes = np.full(1024, 4096)
    left, right = socket.socketpair()
    with left, right:
        left.settimeout(10)
        right.settimeout(10)
        sender = threading.Thread(target=MemoryStream(left, HostMemory(values)).send, args=(offsets, sizes))
        sender.start()
        MemoryStream(right, received).receive(offsets, sizes)
        sender.join()
    assert np.array_equal(received.values(), values)

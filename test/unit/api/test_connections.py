"""Connections that never get to a request, calls from web pages, and the hosts that a request may name."""

import asyncio
import gc
import socket
import struct
from contextlib import suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from types import SimpleNamespace

import pytest
import requests

from baton.cli import read_command
from baton.config.worker_parser import from_keywords
from baton.disaggregation import bootstrap
from baton.disaggregation.identity import Identity
from baton.launch_router import read_command as read_router_command
from baton.server import serve
from baton.server.gateway.session import peer_socket
from baton.utils.auth import Keys
from baton.utils.cors import read_origins
from baton.utils.errors import StartupError
from baton.utils.modes import Mode
from support.resolver import Resolver
from support.servers import bootstrap_fields, wait_until
from unit.api import servers

PAGE = "https://chat.example:8443"
HALF = b"GET /ping HTTP/1.1\r\nHost: t"
LIMIT_S = 0.3


@pytest.fixture(scope="module")
def worker():
    with servers.worker() as running:
        yield running


@pytest.fixture
def impatient(worker, monkeypatch):
    monkeypatch.setattr(serve, "HEAD_TIMEOUT_S", LIMIT_S)
    connection = HTTPConnection("127.0.0.1", worker.port, timeout=10)
    connection.connect()
    yield connection
    connection.close()


def test_a_connection_that_is_reset_leaves_nothing_behind(worker):
    def protocols():
        gc.collect()
        return sum(type(each) is serve._HttpProtocol for each in gc.get_objects())

    before = protocols()
    for _ in range(5):
        connection = HTTPConnection("127.0.0.1", worker.port, timeout=10)
        connection.request("GET", "/ping")
        connection.getresponse().read()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        connection.close()
    wait_until(lambda: protocols() <= before)


def is_closed_despite(drip, connection):
    connection.settimeout(LIMIT_S / 6)
    for _ in range(200):
        try:
            connection.sendall(drip)
            with suppress(TimeoutError):
                return connection.recv(1) == b""
        except ConnectionError:
            return True
    return False


@pytest.mark.parametrize(("first", "drip"), [(b"", b""), (HALF, b""), (HALF, b"t")])
def test_a_connection_without_a_request_is_closed(impatient, first, drip):
    impatient.sock.sendall(first)
    assert is_closed_despite(drip, impatient.sock)


@pytest.mark.parametrize(("body_bytes", "first", "drip"), [(0, HALF, b""), (0, b"\r\n", b""), (10**6, b"x", b"x")])
def test_so_is_one_that_trickles_after_a_reply(impatient, body_bytes, first, drip):
    impatient.request("GET", "/ping", headers={"content-length": body_bytes})
    assert impatient.getresponse().read() == b""
    impatient.sock.sendall(first)
    assert is_closed_despite(drip, impatient.sock)


def test_slow_bodies_idle_connections_and_websockets_outlast_that_limit(impatient, worker, caplog):
    def outlast():
        with socket.create_connection(("127.0.0.1", worker.port), timeout=10) as later:
            assert later.recv(1) == b""

    impatient.request("POST", "/generate", b'{"text": ', {"content-length": 14})
    with servers.gateway(worker):
        outlast()
        impatient.send(b'"hi"}')
        assert b"hello" in impatient.getresponse().read()
        outlast()
        assert "is down" not in caplog.text
    impatient.request("GET", "/ping")
    assert impatient.getresponse().status == 200


@pytest.mark.parametrize("first", [b"", HALF])
def test_the_bootstrap_server_closes_them_too(monkeypatch, first):
    async def run():
        listener = socket.create_server(("127.0.0.1", 0))
        async with bootstrap.serve_bootstrap(listener, bootstrap.Listing(Identity(0, 0, {}, ()), 1)):
            with socket.create_connection(listener.getsockname()) as connection:
                connection.sendall(first)
                return await asyncio.to_thread(is_closed_despite, first[-1:], connection)

    monkeypatch.setattr(bootstrap, "HEAD_TIMEOUT_S", LIMIT_S)
    assert asyncio.run(run())


def preflight(server, origin):
    asked = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,x-stainless-os"}
    return requests.options(server.url + "/v1/chat/completions", headers={"origin": origin, **asked}, timeout=10)


def test_only_an_allowed_page_may_call_and_its_preflight_needs_no_key(worker):
    assert "access-control-allow-origin" not in preflight(worker, PAGE).headers
    with servers.worker(Keys("key"), origins=[PAGE]) as server:
        reply = preflight(server, PAGE)
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, PAGE)
        assert "authorization" in reply.headers["access-control-allow-headers"]
        assert "access-control-allow-origin" not in preflight(server, "https://other.example").headers
        for key, status, text in (("key", 200, "[DONE]"), ("guess", 401, "--api-key")):
            headers, body = {"origin": PAGE, "x-api-key": key}, {"text": "hi", "stream": True}
            reply = requests.post(server.url + "/generate", json=body, headers=headers, timeout=10)
            assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (status, PAGE)
            assert text in reply.text


@pytest.mark.parametrize(
    "words",
    [
        ["--allowed-origins", f'["{PAGE}", "http://[::1]"]'],
        ["--allowed-origins", f"{PAGE.upper()}/, http://[::1]"],
        ["--cors-allowed-origins", PAGE, "http://[::1]"],
    ],
)
def test_origins_are_spelt_as_for_vllm_or_sglang_router(words):
    for args in (read_command(["up", "--model=m", *words])[1], read_router_command(["--decode=u", *words])[0]):
        assert read_origins(args.allowed_origins) == (PAGE, "http://[::1]")


@pytest.mark.parametrize("text", ["chat.example", f"{PAGE}/path", "https://*.example", "[1]", '["*"'])
def test_an_origin_that_no_browser_sends_is_refused(text):
    with pytest.raises(StartupError, match="--allowed-origins"):
        from_keywords({"model": "m", "allowed_origins": text})


@pytest.fixture
def resolver(monkeypatch):
    resolver = Resolver(monkeypatch)
    resolver.names = {"near.test": ["10.0.0.1", "169.254.7.7"], "far.test": ["10.0.0.1"]}
    yield resolver
    assert resolver.strays == []


FORBIDDEN = ["169.254.7.7", "2851997447", "[::ffff:a9fe:707]", "[fe80::7%25lo]", "224.0.0.7", "near.test"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_bootstrap_host_must_be_one_that_a_peer_can_have(worker, resolver, monkeypatch, stream):
    def post(host):
        body = {"text": ["hi", "ho"], "stream": stream} | bootstrap_fields(1, 1, ["127.0.0.1", host])
        return worker.call("POST", "/generate", json=body)

    monkeypatch.setattr(worker.service.frontend, "mode", Mode.DECODE)
    for host in FORBIDDEN:
        reply = post(host)
        assert reply.status_code == 400 and "bootstrap_host" in reply.text and "unicast" in reply.text, host
    assert [post(host).status_code for host in ("far.test", "gone.test", "::1")] == [200] * 3


def test_so_must_a_new_worker(worker, resolver):
    with servers.gateway(worker) as gateway:
        for host in FORBIDDEN:
            reply = gateway.call("POST", "/workers", json={"url": f"http://{host}:1"})
            assert reply.status_code == 400 and "unicast" in reply.text, host
        assert gateway.call("POST", "/workers", json={"url": "http://gone.test:1"}).status_code == 202
        resolver.names["gone.test"] = ["169.254.7.7"]
        wait_until(lambda: "unicast" in gateway.call("GET", "/workers").text)
    with pytest.raises(OSError, match="link-local"):
        peer_socket((socket.AF_INET6, socket.SOCK_STREAM, 0, "", ("fe80::7", 1, 0, 1)))


def test_a_gateway_does_not_follow_a_redirect_with_its_key(worker):
    class Redirect(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(307)
            self.send_header("location", worker.url + self.path)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Redirect) as detour:
        Thread(target=detour.serve_forever, args=(0.01,), daemon=True).start()
        listed = SimpleNamespace(url=f"http://127.0.0.1:{detour.server_port}")
        try:
            with pytest.raises(StartupError, match="redirect"), servers.gateway(listed, startup_timeout_s=0.5):
                pass
        finally:
            detour.shutdown()

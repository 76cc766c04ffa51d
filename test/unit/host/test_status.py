"""`baton status`, against a real gateway and worker, and against servers that are neither."""

import json
import random
import re
import socket
import subprocess
import sys
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from types import SimpleNamespace

import pytest

from baton.cli import main
from baton.cluster import status
from baton.cluster.status import Fleet, Worker, describe
from baton.utils.auth import Keys
from support.servers import free_port, wait_until
from unit.api import servers

KEYS = Keys("for users", "for admins")
BUSY = Worker("http://b:1", "decode", "up", None, "m", "v2", "0123456789abcdef", 12, 3, 0.456, 0.1, 120.4, 9.87, 2)


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setattr("baton.cli.configure_logging", lambda: None)
    return lambda *words: (main(["status", *words]), *capsys.readouterr())


@pytest.fixture(scope="module")
def worker():
    with servers.worker(KEYS) as worker:
        yield worker


@contextmanager
def answering(*replies):
    """A server that sends each of these to one request, and then the last again. Gives its URL and the paths."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            self.wfile.write(replies[min(len(paths), len(replies)) - 1])

    paths = []
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", paths
        server.shutdown()


def http(code, body="", headers=""):
    return f"HTTP/1.0 {code} X\r\n{headers}\r\n{body}".encode()


def test_each_model_has_a_table_and_every_problem_is_told():
    workers = [
        Worker("http://d:1", "decode", "starting", "it has not answered yet"),
        BUSY,
        Worker("http://c:10", "prefill", "unused", "it runs another version of Baton", "m", "v1", running=0),
    ]
    assert describe(Fleet(workers, {"m": 3})).splitlines() == [
        "m: 1 of 2 up, and the load needs 3",
        "WORKER       ROLE     VERSION      STATE   RUNNING  WAITING  CACHE  HOST  TTFT ms  TPOT ms  SWITCHES",
        "http://c:10  prefill  v1           unused        0        -      -     -        -        -         -",
        "http://b:1   decode   v2 01234567  up           12        3    46%   10%      120      9.9         2",
        "http://c:10 is not used: it runs another version of Baton",
        "",
        "Model not known yet: 0 of 1 up",
        "WORKER      ROLE    VERSION  STATE     RUNNING  WAITING  CACHE  HOST  TTFT ms  TPOT ms  SWITCHES",
        "http://d:1  decode  -        starting        -        -      -     -        -        -         -",
        "http://d:1 is not used: it has not answered yet",
    ]
    assert describe(Fleet([], {})) == "The gateway has no workers."


def test_no_text_of_a_worker_controls_the_terminal():
    generator = random.Random(0)
    for _ in range(200):
        texts = ["".join(generator.choices("a通\n\r\x1b\x07\x9b\u202e\u2028\ud800%{", k=6)) for _ in range(7)]
        lines = describe(Fleet([Worker(*texts)], {})).split("\n")
        assert len(lines) == 4 and all(map(str.isprintable, lines))
    assert describe(Fleet([Worker("u", "decode", "up", "a" * 10**6, "通义\x1b[2J")], {})).startswith(r"通义\x1b[2J: ")
    assert len(describe(Fleet([Worker(*["a" * 10**6] * 7)], {}))) < 10**4


@pytest.mark.parametrize(("variable", "key"), [("BATON_API_KEY", KEYS.user), ("BATON_ADMIN_API_KEY", KEYS.admin)])
def test_a_gateway_shows_its_workers_to_either_key(run, worker, monkeypatch, variable, key):
    with servers.gateway(worker, KEYS) as gateway:
        assert "needs a key; set BATON_API_KEY" in run(gateway.url)[2]
        monkeypatch.setenv(variable, "guess")
        assert "refuses the key" in run(gateway.url)[2]
        monkeypatch.setenv(variable, key)
        code, out, _ = run(gateway.url.removeprefix("http://") + "/")
    heading, _, row = out.splitlines()
    assert (code, heading) == (0, "tiny: 1 of 1 up") and row.split()[:4] == [worker.url, "decode", "default", "up"]


@pytest.mark.stage("integration")
def test_the_table_and_the_gauge_tell_a_lost_worker_from_an_unfit_one(run):
    def states():
        listed = gateway.call("GET", "/workers").json()["workers"]
        return [(worker["state"], worker["model"]) for worker in listed]

    with servers.worker() as good, servers.worker() as unfit, servers.gateway(good) as gateway:
        gateway.call("POST", "/workers", json={"url": unfit.url, "worker_type": "prefill"})
        gateway.call("POST", "/workers", json={"url": f"http://127.0.0.1:{free_port()}"})
        wait_until(lambda: states() == [("up", "tiny"), ("unused", None), ("down", None)])
        assert f"{unfit.url} is not used: it runs with --disaggregation-mode null" in run(gateway.url)[1]
        counts = re.findall(
            r'^baton:workers{.*role="(\w+)",state="(\w+)"} 1.0', gateway.call("GET", "/metrics").text, re.M
        )
    assert counts == [("prefill", "unused"), ("decode", "up"), ("decode", "down")]


@pytest.mark.parametrize(
    ("replies", "said"),
    [
        ([http(404)], "is not a gateway or a worker"),
        ([http(200, "<html>\x1b")], "is not a gateway or a worker"),
        ([http(200, '{"workers": [{"url": "u", "worker_type": "decode"}], "total": 1}')], "is not a gateway"),
        ([http(200, '{"x": ' + "[" * 10**5)], "is not a gateway or a worker"),
        ([http(404), http(200, "{}")], "is not a gateway or a worker"),
        ([http(302, headers="Location: /elsewhere\r\n")], "it answers /workers with 302"),
        ([http(503)], "while it starts"),
        ([b"SSH-2.0-\x1b\r\n"], "does not speak HTTP"),
        ([b""], "Cannot reach"),
    ],
)
def test_anything_else_gets_one_clear_line(run, replies, said):
    with answering(*replies) as (url, paths):
        code, out, err = run(url)
    assert (code, out) == (2, "") and said in err and err[:-1].isprintable() and "/elsewhere" not in paths


def test_a_server_that_is_gone_or_silent_is_named(run, monkeypatch):
    monkeypatch.setattr(status, "TIMEOUT_S", 0.05)
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{own.getsockname()[1]}"
        assert f"Cannot reach {url} (Connection refused)" in run(url)[2]
        own.listen()
        assert f"{url} did not answer" in run(url)[2]


@pytest.mark.parametrize("url", ["", "ftp://a", "http://", "http://[", "a:b", "a:99999", "http://me:hidden@a", "a b"])
def test_a_bad_url_is_refused_and_not_repeated(run, url):
    code, _, err = run(url)
    assert code == 2 and "must look like http://HOST:PORT" in err and "hidden" not in err


def test_watching_outlasts_a_restart_and_ends_with_ctrl_c(run, monkeypatch):
    def sleep(seconds):
        if len(paths) == 3:
            raise KeyboardInterrupt

    empty = http(200, json.dumps({"workers": [], "needed_workers": {}}))
    monkeypatch.setattr(status, "time", SimpleNamespace(sleep=sleep, strftime=str))
    with answering(empty, http(503), empty) as (url, paths):
        code, out, err = run(url, "--watch")
    assert (code, err, out.count("has no workers"), out.count("answers 503")) == (130, "", 2, 1) and "\x1b" not in out


def test_it_loads_neither_torch_nor_a_web_framework():
    script = "import sys, baton.cli; baton.cli.main(['status', 'ftp://a']); print(*sys.modules)"
    loaded = set(subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split())
    assert "baton.cluster.status" in loaded and not loaded & {"torch", "fastapi", "aiohttp", "uvicorn", "tokenizers"}

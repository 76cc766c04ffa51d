"""Real workers, gateways and routers in processes of their own."""

import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import requests
from prometheus_client.parser import text_string_to_metric_families

from baton.utils.net import http_url
from support.stages import JOB, shard

# Below the range from which the kernel numbers outgoing connections, so a port stays free across a restart.
_PORTS = range(20_000, 32_000)
_numbers = itertools.count(os.getpid() % 24 * 500)


def free_port():
    # A port is chosen some time before it is bound, so no two jobs may draw from the same ones.
    index, count = shard(os.environ.get(JOB, "1/1"))
    own = _PORTS[index - 1 :: count]
    for port in (own[next(_numbers) % len(own)] for _ in own):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")


def wait_until(condition, timeout_s=10, what="the condition", period_s=0.02):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{what() if callable(what) else what} did not hold within {timeout_s} s"
        time.sleep(period_s)
    return value


def as_flags(options):
    """`page_size=4, disable_radix_cache=True` as a command line."""
    named = {"--" + name.replace("_", "-"): value for name, value in options.items() if value is not None}
    return [word for name, value in named.items() for word in ([name] if value is True else [name, str(value)])]


def with_doubles(*folders):
    """The environment of a server that finds modules in these folders first."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")]))}


def greedy(prompt, new_tokens, **sampling):
    """A body for `/generate` whose reply `Oracle.check_result` can judge."""
    sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True, **sampling}
    return {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}


def bootstrap_fields(port, room, host="127.0.0.1"):
    """What makes a decode worker fetch from the prefill worker at that bootstrap port."""
    return {"bootstrap_host": host, "bootstrap_port": port, "bootstrap_room": room}


def bearer(key):
    return {"authorization": f"Bearer {key}"} if key else {}


def in_parallel(function, items):
    items = list(items)
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def events(response):
    """The JSON events of a stream, which must end properly."""
    for line in response.iter_lines(chunk_size=None):
        if line == b"data: [DONE]":
            return
        if line:
            yield json.loads(line.removeprefix(b"data: "))
    raise AssertionError("the stream ended without [DONE]")


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextlib.contextmanager
def stopped(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()


class Server:
    """Starts at once; `ready` waits. As a context manager it kills what is left, and shows the log on a failure."""

    health_route = "/health"
    key = None  # the bearer token of `get` and `post`

    def __init__(self, arguments, port, env=None, reached_at="127.0.0.1"):
        self.port = port
        self.reached_at = reached_at
        self.url = http_url(reached_at, port)
        self._command = [sys.executable, *map(str, arguments), "--port", str(port)]
        self._env = os.environ | {"OMP_NUM_THREADS": "1"} | (env or {})
        self._log = tempfile.NamedTemporaryFile("a", suffix=".log")  # noqa: SIM115
        self._family = set()
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=self._log, stderr=subprocess.STDOUT, env=self._env)
        return self

    def ready(self, timeout_s=120):
        def is_ready():
            assert self.process.poll() is None, f"the server exited with {self.process.returncode}:\n{self.log}"
            return self.health() == 200

        wait_until(is_ready, timeout_s, lambda: f"readiness of {self.url}:\n{self.log}\n", period_s=0.1)
        self.family()
        return self

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def family(self):
        """Its processes that are alive, orphans too."""
        if self.process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                parent = psutil.Process(self.process.pid)
                self._family |= {parent, *parent.children(recursive=True)}
        return [process for process in self._family if is_alive(process)]

    def front_ends(self):
        others = (process for process in self.family() if process.name() == "baton-front-end")
        return [psutil.Process(self.process.pid), *sorted(others, key=lambda process: process.pid)]

    def listeners(self):
        """The (host, port) of every TCP socket on which one of its processes listens."""
        sockets = (each for process in self.family() for each in process.net_connections("tcp"))
        return {tuple(each.laddr) for each in sockets if each.status == psutil.CONN_LISTEN}

    def signal_all(self, number):
        for process in self.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def kill(self):
        self.signal_all(signal.SIGKILL)
        self.process.wait()
        wait_until(lambda: not self.family())

    @contextlib.contextmanager
    def frozen(self):
        self.signal_all(signal.SIGSTOP)
        try:
            yield
        finally:
            self.signal_all(signal.SIGCONT)

    def __enter__(self):
        return self

    def __exit__(self, kind, *details):
        self.kill()
        if kind is not None:
            print(f"--- {' '.join(self._command)}\n{self.log[-6000:]}")
        self._log.close()

    def health(self):
        try:
            return self.get(self.health_route, timeout=5).status_code
        except requests.RequestException:
            return None

    def get(self, route, timeout=60):
        return requests.get(self.url + route, timeout=timeout, headers=bearer(self.key))

    def post(self, route, body=None, timeout=120, headers=None, **options):
        headers = bearer(self.key) | (headers or {})
        return requests.post(self.url + route, json=body, timeout=timeout, headers=headers, **options)

    def generate(self, body):
        response = self.post("/generate", body)
        assert response.status_code == 200, response.text
        return response.json()

    def stream(self, body, route="/generate"):
        """A response to iterate with `events`; closing it disconnects."""
        return self.post(route, body | {"stream": True}, stream=True)

    def unread_request(self, body):
        """The socket of a request that nobody reads. Closing it is the client's departure."""
        connection, data = socket.create_connection((self.reached_at, self.port)), json.dumps(body).encode()
        head = f"POST /generate HTTP/1.1\r\nHost: test\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
        connection.sendall(head.encode() + b"\r\n\r\n" + data)
        return connection

    def metric(self, name, **labels):
        """The sum of the matching series, of which there must be some."""
        samples = [s for family in text_string_to_metric_families(self.get("/metrics").text) for s in family.samples]
        values = [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]
        assert values, f"there is no series {name} {labels}"
        return sum(values)


class Worker(Server):
    def __init__(self, model, mode="null", *, port=None, env=None, reached_at="127.0.0.1", **options):
        """Options are flags. The pool is small and the pages are of 4 tokens, unless they say otherwise."""
        defaults = {"page_size": 4, "max_total_tokens": 2048, "device": "cpu", "disaggregation_mode": mode}
        options = defaults | {"disaggregation_bootstrap_port": free_port()} | options
        self.bootstrap_port = options["disaggregation_bootstrap_port"]
        self.options = options
        arguments = ["-m", "launch_server", "--model-path", model, *as_flags(options)]
        super().__init__(arguments, port or free_port(), env, reached_at)

    def address(self, room):
        return bootstrap_fields(self.bootstrap_port, room, self.reached_at)

    def engine(self):
        (process,) = [process for process in self.family() if "baton.engine.process" in process.cmdline()]
        return process

    def ranks(self):
        ranks = [process for process in self.family() if process.name().startswith("baton-rank-")]
        return sorted(ranks, key=lambda process: int(process.name().rpartition("-")[2]))

    def loads(self):
        return self.get("/v1/loads").json()["loads"]

    def load(self):
        (only,) = self.loads()
        return only

    def computed_tokens(self, **labels):
        return self.metric("sglang:realtime_tokens_total", mode="prefill_compute", **labels)

    def fallbacks(self, **labels):
        return self.metric("baton:handoff_fallbacks_total", **labels)

    def assert_clean(self, timeout_s=5):
        """Soon it holds no block, no request and no transfer. No kernel has given way to another."""
        assert self.metric("baton:kernel_fallbacks") == 0, self.log

        def leftovers():
            return {
                (load["dp_rank"], name): value
                for load in self.loads()
                for name, value in (load | load["disaggregation"]).items()
                if value and (name.endswith("_reqs") or name == "num_used_tokens")
            }

        wait_until(lambda: not leftovers(), timeout_s, lambda: f"an end to {leftovers()} on {self.url}")


class Nodes(Worker):
    """A worker whose nodes all run on this host. It stands for the first, and its family has the processes of all."""

    def __init__(self, model, mode="null", *, nnodes, **options):
        options |= {"nnodes": nnodes, "dist_init_addr": f"127.0.0.1:{free_port()}"}
        common = {name: value for name, value in options.items() if name != "tokenizer_worker_num"}
        self.others = [Worker(model, mode, node_rank=number, **common) for number in range(1, nnodes)]
        super().__init__(model, mode, **options)

    def family(self):
        return [*super().family(), *(process for other in self.others for process in other.family())]

    def schedulers(self):
        nodes = [super().family(), *(other.family() for other in self.others)]
        return [process for node in nodes for process in node if process.name() == "baton-scheduler"]

    def __exit__(self, *details):
        for other in self.others:
            other.__exit__(*details)
        super().__exit__(*details)


def _routing_flags(prefills, decodes):
    flags = [word for worker in prefills for word in ("--prefill", worker.url, worker.bootstrap_port) if word]
    return ["--pd-disaggregation", *flags, *(word for worker in decodes for word in ("--decode", worker.url))]


class Gateway(Server):
    def __init__(self, prefills, decodes, **options):
        super().__init__(
            ["-m", "baton.launch_router", *_routing_flags(prefills, decodes), *as_flags(options)], free_port()
        )

    def wait_for_workers(self):
        wait_until(lambda: all(worker["is_healthy"] for worker in self.get("/workers").json()["workers"]))


class SglangRouter(Server):
    """The real one. Start it after its workers are ready, or it backs off for long."""

    health_route = "/readiness"

    def __init__(self, prefills, decodes, **options):
        self._workers = len(prefills) + len(decodes)
        options = {"host": "127.0.0.1", "prometheus_host": "127.0.0.1", "prometheus_port": free_port(), **options}
        arguments = ["-m", "sglang_router.launch_router", *_routing_flags(prefills, decodes), *as_flags(options)]
        super().__init__(arguments, free_port())

    def ready(self, timeout_s=120):
        super().ready(timeout_s)
        self.wait_for_workers()
        return self

    def wait_for_workers(self):
        def healthy():
            return sum(worker["is_healthy"] for worker in self.get("/workers").json()["workers"])

        wait_until(lambda: healthy() == self._workers, 30)


ROUTERS = {"gateway": Gateway, "sglang-router": SglangRouter}


@contextlib.contextmanager
def running(*servers, timeout_s=120):
    """Waits for servers that start side by side, and kills them at the end."""
    with contextlib.ExitStack() as stack:
        for server in servers:
            stack.enter_context(server)
        for server in servers:
            server.ready(timeout_s)
        yield servers if len(servers) > 1 else servers[0]

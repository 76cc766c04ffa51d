"""Several front ends on one port, of a worker and of a gateway. They must behave as if they were one."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psutil
import pytest
import requests

from support.oracle import oracle_for, random_prompt
from support.servers import Gateway, Worker, bearer, events, greedy, running, stopped, wait_until
from support.stages import QUICK_INTEGRATION

pytestmark = QUICK_INTEGRATION

KEY, ADMIN_KEY = "for users", "for operators"
KEYS = {"api_key": KEY, "admin_api_key": ADMIN_KEY}
QUEUE = 6


class Connection:
    """A connection that one front end has accepted, and that stays open between its requests."""

    def __init__(self, server, session):
        self._url, self._session = server.url, session
        with session.get(f"{server.url}/health", stream=True) as response:
            self._socket = response.raw.connection.sock
            port = self._socket.getsockname()[1]
            assert not response.content
        (self.front_end,) = (
            number
            for number, process in enumerate(server.front_ends())
            if any(each.raddr and each.raddr.port == port for each in process.net_connections("tcp"))
        )

    def call(self, method, route, body=None, key=ADMIN_KEY, **options):
        return self._session.request(method, self._url + route, json=body, headers=bearer(key), timeout=60, **options)

    def send_head_alone(self, line):
        self._socket.settimeout(10)
        self._socket.sendall(f"{line} HTTP/1.1\r\nHost: test\r\nContent-Length: 1000\r\n\r\n".encode())
        return self._socket.recv(100)

    def get(self, route):
        return self.call("GET", route)

    def post(self, route, body=None, **options):
        return self.call("POST", route, body, **options)


@contextmanager
def one_to_each(server):
    """The kernel chooses the front end, so this connects until it has reached all."""
    with ExitStack() as stack:
        found = {}
        for _ in range(200):
            connection = Connection(server, stack.enter_context(requests.Session()))
            found.setdefault(connection.front_end, connection)
            if len(found) == len(server.front_ends()):
                break
        yield [found[number] for number in range(len(server.front_ends()))]


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint(max_position_embeddings=16384)


@pytest.fixture(scope="module")
def worker(model):
    limits = {"max_queued_requests": QUEUE, "max_total_tokens": 65536, "random_seed": 0}
    with running(Worker(model, tokenizer_worker_num=3, **limits, **KEYS)) as worker:
        worker.key = ADMIN_KEY
        yield worker


@pytest.fixture(scope="module")
def gateway(worker):
    with running(Gateway([], [worker], tokenizer_worker_num=3, **KEYS)) as gateway:
        gateway.key = ADMIN_KEY
        yield gateway


@pytest.fixture(params=["worker", "gateway"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def connections(server):
    with one_to_each(server) as connections:
        assert len(connections) == 3
        yield connections


def test_each_answers_rightly_and_the_metrics_of_any_count_for_all(server, connections, model):
    names = "sglang:num_requests_total", "sglang:generation_tokens_total", "sglang:e2e_request_latency_seconds_count"
    before = [server.metric(name) for name in names]
    for number, connection in enumerate(connections):
        prompt = random_prompt(9, number)
        oracle_for(model).check_result(prompt, connection.post("/generate", greedy(prompt, 5)).json(), 5)
    for connection in connections:
        assert "sglang:num_requests_total" in connection.get("/metrics").text
        assert [server.metric(name) - old for name, old in zip(names, before, strict=True)] == [3, 15, 3]
    assert server.metric("sglang:http_requests_active", endpoint="/generate") == 0


def test_an_abort_finds_its_request_on_any_front_end(server, connections):
    for reader, aborter in zip(connections, [*connections[1:], connections[0]], strict=True):
        body = greedy([1, 2], 10_000) | {"stream": True, "rid": "elsewhere", "return_logprob": False}
        with reader.post("/generate", body, stream=True) as response:
            next(stream := events(response))
            assert aborter.post("/abort_request", {"rid": "elsewhere"}, key=KEY).ok
            assert list(stream)[-1]["meta_info"]["finish_reason"]["type"] == "abort"


@pytest.mark.parametrize("abort", [{"rid": "relayed"}, {"abort_all": True}])
def test_a_worker_aborts_the_streams_of_a_gateway_too(worker, gateway, abort):
    stream = events(gateway.post("/generate", greedy([1], 16000) | {"stream": True, "rid": "relayed"}, stream=True))
    next(stream)
    assert worker.post("/abort_request", abort).ok
    assert list(stream)[-1]["meta_info"]["finish_reason"]["type"] == "abort"


def test_a_stored_conversation_goes_on_at_any_front_end(connections):
    previous, ids = None, []
    for number, connection in enumerate([*connections[1:], *connections]):
        body = {"input": f"turn {number}", "max_output_tokens": 2, "previous_response_id": previous}
        ids.append(previous := connection.post("/v1/responses", body).json()["id"])
    for connection in connections:
        items = connection.get(f"/v1/responses/{previous}/input_items?order=asc&limit=100").json()["data"]
        asked = [item for item in items if item.get("role") == "user"]
        assert [f"turn {number}" in str(item) for number, item in enumerate(asked)] == [True] * 5
        reference = {"input": [{"type": "item_reference", "id": asked[0]["id"]}], "max_output_tokens": 1}
        assert connection.post("/v1/responses", reference).ok
    assert connections[1].call("DELETE", f"/v1/responses/{previous}").ok
    for connection in connections:
        assert connection.get(f"/v1/responses/{previous}").status_code == 404
        refused = connection.post("/v1/responses", {"input": "more", "previous_response_id": previous})
        assert refused.json()["error"]["code"] == "previous_response_not_found"


def test_keys_and_errors_are_the_same_at_each(connections):
    for connection in connections:
        assert connection.call("GET", "/server_info", key=None).status_code == 401
        assert connection.post("/abort_request", {"abort_all": True}, key=KEY).status_code == 403
        assert connection.post("/abort_request", {"rid": 7}).json()["error"]["param"] == "rid"
        assert connection.post("/abort_request", {"rid": "\ud800"}).status_code == 400
        assert connection.get("/v1/loads?dp_rank=9").status_code == 400
        assert connection.get("/nowhere").status_code == 404


def test_the_queue_has_one_limit_and_a_pause_reaches_all(worker):
    with one_to_each(worker) as filling, one_to_each(worker) as asking, ThreadPoolExecutor() as threads:
        assert asking[1].post("/pause_generation", {"mode": "in_place"}).ok
        waiting = [threads.submit(each.post, "/generate", greedy([1, 2], 2, n=QUEUE // 3)) for each in filling]
        wait_until(lambda: worker.metric("sglang:num_paused_reqs") == QUEUE)
        assert [each.post("/generate", greedy([1], 1)).json()["error"]["code"] for each in asking] == ["queue_full"] * 3
        assert asking[2].post("/pause_generation", {"mode": "abort"}).ok
        reasons = {sample["meta_info"]["finish_reason"]["type"] for each in waiting for sample in each.result().json()}
        assert reasons == {"abort"} and asking[0].post("/continue_generation").ok
        assert all(each.post("/generate", greedy([1], 1)).ok for each in asking)


def test_new_weights_are_named_by_all(worker):
    with one_to_each(worker) as connections:
        assert connections[2].post("/update_weight_version", {"new_version": "next"}).ok
        for connection in connections:
            assert connection.get("/get_weight_version").json() == {"weight_version": "next"}
            assert connection.post("/generate", greedy([1], 1)).json()["meta_info"]["weight_version"] == "next"


def test_a_scrape_does_not_wait_for_a_frozen_front_end_and_loses_nothing(worker):
    with one_to_each(worker) as (first, _, last):
        before = worker.metric("sglang:num_requests_total")
        assert last.post("/generate", greedy([1], 1)).ok
        with stopped(worker.front_ends()[2]):
            assert first.get("/metrics").ok
        assert worker.metric("sglang:num_requests_total") == before + 1


def test_an_abort_does_not_wait_for_a_frozen_front_end(server, connections):
    with stopped(server.front_ends()[2]):
        assert connections[1].post("/abort_request", {"rid": "none"}).ok


def test_no_front_end_takes_in_the_body_of_a_request_that_needs_no_key(connections):
    for connection in connections:
        assert connection.send_head_alone("GET /metrics").startswith(b"HTTP/1.1 200")


def test_no_front_end_answers_before_all_have_started(worker):
    with Gateway([], [worker], tokenizer_worker_num=3, **KEYS) as gateway:
        wait_until(lambda: len(gateway.front_ends()) == 3, period_s=0.005)
        with stopped(gateway.front_ends()[2]):
            for _ in range(60):
                assert gateway.health() != 200
                time.sleep(0.1)
        assert gateway.ready().get("/metrics").ok


def test_every_front_end_of_a_gateway_follows_the_list_of_workers(gateway, worker):
    with one_to_each(gateway) as connections:
        (listed,) = connections[1].get("/workers").json()["workers"]
        assert connections[2].call("DELETE", f"/workers/{listed['id']}").ok
        assert [each.post("/generate", greedy([1], 1)).status_code for each in connections] == [503] * 3
        assert connections[1].post("/workers", {"url": worker.url}).ok
        wait_until(lambda: all(each.post("/generate", greedy([1], 1)).ok for each in connections))


def test_another_server_cannot_join_the_port(worker, model):
    with Worker(model, tokenizer_worker_num=2, port=worker.port) as other:
        assert other.process.wait(60) == 2 and "is in use" in other.log


def test_equal_requests_get_different_seeds_and_sigterm_lets_all_finish(model):
    with running(Worker(model, tokenizer_worker_num=2, random_seed=0)) as worker, one_to_each(worker) as connections:
        sampled = {"input_ids": [1], "sampling_params": {"max_new_tokens": 20, "ignore_eos": True}}
        assert len({tuple(each.post("/generate", sampled).json()["output_ids"]) for each in connections}) == 2
        with ThreadPoolExecutor() as threads:
            request = threads.submit(connections[1].post, "/generate", greedy([1, 2], 600))
            wait_until(lambda: worker.load()["num_running_reqs"])
            worker.signal_all(signal.SIGTERM)
        oracle_for(model).check_result([1, 2], request.result().json(), 600, tolerance=1e-3)
        assert worker.process.wait(20) == 0 and not worker.family() and " ERROR" not in worker.log


@pytest.mark.parametrize("victim", ["the first", "another", "the engine"])
def test_losing_any_process_ends_them_all(model, victim):
    with running(Worker(model, tokenizer_worker_num=3)) as worker, one_to_each(worker) as connections:
        processes = {"the first": psutil.Process(worker.process.pid), "another": worker.front_ends()[1]}
        with ThreadPoolExecutor() as threads:
            request = threads.submit(connections[2].post, "/generate", greedy([1, 2], 2000))
            wait_until(lambda: worker.load()["num_running_reqs"])
            (processes.get(victim) or worker.engine()).kill()
            wait_until(lambda: not worker.family(), 5)
        assert worker.process.wait() != 0
        assert victim == "the first" or request.result().status_code >= 500
        assert victim != "another" or "Front end 1 was killed by signal 9." in worker.log

"""A request for which the model computes NaN fails alone, and says why."""

import pytest

import baton
from support.checkpoints import OVERFLOWING_TOKEN, with_overflow
from support.oracle import oracle_for, random_prompt
from support.servers import Gateway, Worker, events, greedy, running, wait_until
from support.stages import QUICK_INTEGRATION

pytestmark = QUICK_INTEGRATION

COUNTER = "baton:non_finite_requests_total"
TOLERANCE = 0.05  # of float16


def spoiled(seed):
    return [*random_prompt(8, seed), OVERFLOWING_TOKEN, *random_prompt(30, seed)]


@pytest.fixture(scope="module")
def model(checkpoint, tmp_path_factory):
    return with_overflow(checkpoint(), tmp_path_factory.mktemp("overflow") / "model")


@pytest.fixture(scope="module")
def fleet(model):
    with (
        running(*(Worker(model, mode, dtype="float16") for mode in ("prefill", "decode", "null"))) as workers,
        running(Gateway(workers[:1], workers[1:2])) as gateway,
    ):
        yield *workers, gateway


def error_of(server, route, body, stream):
    with server.post(route, body | {"stream": stream}) as response:
        assert response.status_code == (200 if stream else 400), response.text
        (only,) = events(response) if stream else [response.json()]
    return only["error"]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("way", ["unified", "hand-off", "gateway"])
def test_it_fails_alone_and_leaves_nothing_in_a_cache(fleet, model, way, n, stream):
    prefill, decode, unified, gateway = fleet
    server, worker = {"unified": (unified, unified), "hand-off": (decode, decode), "gateway": (gateway, decode)}[way]
    seed, rooms = (way, n, stream), iter(range(100 * n + 10 * stream, 1000))

    def address():
        return prefill.address(next(rooms)) if way == "hand-off" else {}

    before, other, prompt = worker.metric(COUNTER), random_prompt(20, seed), spoiled(seed)
    with server.stream(greedy(other, 300) | address()) as response:
        neighbour = events(response)
        next(neighbour)
        bodies = {"/generate": greedy(prompt, 5, n=n), "/v1/completions": {"prompt": prompt, "n": n}}
        for route, body in bodies.items():
            error = error_of(server, route, body | address(), stream)
            assert error["code"] == "non_finite" and "float16" in error["message"]
        *_, last = neighbour
    oracle_for(model).check_result(other, last, 300, TOLERANCE)
    wait_until(lambda: worker.metric(COUNTER) == before + 2, what=lambda: f"{before} + 2 = {worker.metric(COUNTER)}")

    opening = prompt[:8] + random_prompt(9, seed)
    result = server.generate(greedy(opening, 4) | address())
    oracle_for(model).check_result(opening, result, 4, TOLERANCE)
    assert result["meta_info"]["cached_tokens"] == 0
    assert gateway.metric("baton:resumed_streams_total") == 0
    for each in (prefill, decode, unified):
        each.assert_clean()


def test_the_worker_logs_it(fleet):
    unified = fleet[2]
    before = unified.log.count("NaN")
    error_of(unified, "/generate", greedy(spoiled("log"), 2), stream=False)
    wait_until(lambda: unified.log.count("NaN") > before, 3, "a line in the log")


def test_a_token_that_overflows_in_mid_reply_ends_it(fleet):
    body = greedy(random_prompt(20), 9, logit_bias={str(OVERFLOWING_TOKEN): 100})
    for server in fleet[2:]:
        with server.stream(body) as response:
            *begun, last = events(response)
        assert last["error"]["code"] == "non_finite"
        assert [event["output_ids"] for event in begun] in ([], [[OVERFLOWING_TOKEN]])


def test_the_engine_raises(model):
    with baton.Engine(model, device="cpu", dtype="float16", max_total_tokens=2048) as engine:
        for stream in (False, True):
            with pytest.raises(baton.RequestError, match="NaN") as raised:
                list(engine.generate(stream=stream, **greedy(spoiled(0), 4, n=2)))
            assert raised.value.code == "non_finite"
        prompt = spoiled(0)[:8]
        oracle_for(model).check_result(prompt, engine.generate(**greedy(prompt, 4)), 4, TOLERANCE)

"""What a gateway does when its workers' queues are full."""

import asyncio
from contextlib import ExitStack

import pytest

from baton.server.api import native, offline
from baton.server.gateway.service import GatewayConfig, start_gateway
from baton.utils.errors import RequestError
from unit.api import servers

BODY = {"text": "hi", "sampling_params": {"n": 8}}


@pytest.fixture(scope="module")
def workers():
    with ExitStack() as stack:
        yield [stack.enter_context(servers.worker()) for _ in range(4)]  # more than a stream may fail on


@pytest.fixture
def asked(workers, monkeypatch):
    """Has the first `refusing` workers refuse before any report says that they will. Lists each worker's submits."""

    def arrange(refusing):
        submits = [[] for _ in workers]
        for index, worker in enumerate(workers):

            def check(submit, index=index):
                submits[index].append(submit.n)
                if index < refusing:
                    raise RequestError("Full.", status=503, code="queue_full")

            monkeypatch.setattr(worker.service.frontend, "check_tokens", check)
        return submits

    return arrange


def through_gateway(workers, ask):
    async def run():
        async with start_gateway(GatewayConfig((), tuple(worker.url for worker in workers))) as service:
            (answer,) = await asyncio.gather(ask(service.frontend), return_exceptions=True)
            assert not service.frontend.backend.is_busy
            return answer

    return asyncio.run(run())


def test_a_refused_request_goes_whole_to_each_other_worker_and_is_no_lost_stream(workers, asked):
    submits = asked(refusing=3)

    async def ask(frontend):
        results = await offline.whole(native.prepare, frontend, BODY)
        assert (
            'resumed_streams_total{engine_type="gateway",model_name="tiny"} 0.0' in frontend.metrics.render().decode()
        )
        return results

    assert [result["text"] for result in through_gateway(workers, ask)] == ["hello"] * 8
    assert submits == [[8]] * 4


def test_the_last_refusal_keeps_its_code(workers, asked):
    submits = asked(refusing=4)
    error = through_gateway(workers, lambda frontend: offline.whole(native.prepare, frontend, BODY))
    assert (error.status, error.code, submits) == (503, "queue_full", [[8]] * 4)


def test_full_workers_are_passed_over_and_if_all_are_no_stream_begins(workers, asked, monkeypatch):
    submits = asked(refusing=0)
    for worker in workers[:3]:
        monkeypatch.setattr(worker.service.frontend._backlog, "_limit", 0)
    through_gateway(workers, lambda frontend: offline.whole(native.prepare, frontend, BODY))
    error = through_gateway(workers[:3], lambda frontend: native.prepare(frontend, BODY | {"stream": True}))
    assert (error.status, error.code, submits) == (503, "queue_full", [[], [], [], [8]])

"""How the gateway reads a worker's reports when it has fallen behind."""

import asyncio
import itertools
from types import SimpleNamespace

import aiohttp
import pytest

from baton.core.handoff.protocol import VERSION
from baton.core.messages import Load, Output, SamplingParams, Submit, Weights
from baton.core.tokens import packed
from baton.server.gateway import remote
from baton.server.relay import Greeting, LoadReport, TextFormat
from baton.utils import tasks
from baton.utils.modes import Mode
from baton.utils.rpc import encode
from unit.api.actor import CARD

REPORTS = 50


class Backlog:
    """A socket whose messages have all arrived, so that receiving never suspends."""

    def __init__(self, messages):
        self._messages = iter(messages)

    async def receive(self):
        if (message := next(self._messages, None)) is None:
            return SimpleNamespace(type=aiohttp.WSMsgType.CLOSED)
        return SimpleNamespace(type=aiohttp.WSMsgType.BINARY, data=encode(message))


@pytest.mark.parametrize(("report_s", "passes"), [(0.001, 1), (0.1, REPORTS)])
def test_a_backlog_of_reports_is_read_at_once_unless_each_takes_long(monkeypatch, report_s, passes):
    clock = SimpleNamespace(monotonic=itertools.count(step=report_s).__next__)
    monkeypatch.setattr(remote, "time", clock)
    monkeypatch.setattr(tasks, "time", clock)

    async def run():
        loop_passes, delivered_in = 0, []

        async def count_passes():
            nonlocal loop_passes
            while True:
                loop_passes += 1
                await asyncio.sleep(0)

        async def check(worker, greeting):
            pass

        worker = remote.RemoteWorker("http://127.0.0.1:1", Mode.DECODE, 1)
        worker.open(Submit(7, packed([1]), SamplingParams(100), 1), lambda _: delivered_in.append(loop_passes), 1)
        greeting = Greeting(CARD, TextFormat(b"", b""), {}, Weights(), Mode.DECODE, 1, b"", VERSION)
        report = LoadReport([Output(7, 0)], {}, Load(), True, False, False, Weights(), False)
        counting = asyncio.create_task(count_passes())
        with pytest.raises(remote.UnusableWorker, match="closed"):
            await worker._listen(Backlog([greeting, *[report] * REPORTS]), check)
        counting.cancel()
        return delivered_in

    delivered_in = asyncio.run(run())
    assert len(delivered_in) == REPORTS
    assert len(set(delivered_in)) == passes


@pytest.mark.parametrize("greeting", [{"card": "of another form"}, {"protocol": VERSION + 1, "news": 1}])
def test_a_worker_of_another_version_is_refused_by_name(greeting, caplog):
    async def run():
        worker = remote.RemoteWorker("http://127.0.0.1:1", Mode.DECODE, 1)
        with pytest.raises(remote.UnusableWorker, match="another version of Baton"):
            await worker._listen(Backlog([greeting]), check=None)
        return worker.state

    assert asyncio.run(run()) is remote.WorkerState.UNUSED and "upgrade a gateway" in caplog.text

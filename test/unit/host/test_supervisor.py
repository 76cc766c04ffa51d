"""How `baton up` keeps a worker running, with a script in the worker's place."""

import asyncio
import os
import sys

import psutil
import pytest

from baton.cluster import supervisor
from baton.server.serve import READY_PREFIX

# Each start does what the next word says.
SCRIPT = f"""
import os, sys, time
with open(sys.argv[1], "a+") as starts:
    print(os.getpid(), file=starts, flush=True)
    starts.seek(0)
    word = sys.argv[1 + len(starts.readlines())]
if word != "fails":
    print({READY_PREFIX!r}, flush=True)
if word == "serves":
    time.sleep(60)
os.kill(os.getpid(), 9) if word == "dies" else sys.exit(2)
"""


@pytest.fixture
def keep(tmp_path, monkeypatch):
    async def run(words):
        failure = asyncio.get_running_loop().create_future()
        kept = supervisor.Supervisor(
            "The worker", [sys.executable, "-S", "-c", SCRIPT, str(starts), *words], os.environ, ()
        )
        async with kept.running(failure), asyncio.timeout(30):
            has_started = await kept.started
            while has_started and not failure.done() and not (words[-1] == "serves" and len(pids()) == len(words)):
                await asyncio.sleep(0.01)
        assert not any(map(psutil.pid_exists, pids()))
        return has_started, len(pids()), failure.result() if failure.done() else None

    def pids():
        return list(map(int, starts.read_text().split()))

    starts = tmp_path / "starts"
    monkeypatch.setattr(supervisor, "BACK_OFF_S", (0.01, 0.02))
    return lambda *words: asyncio.run(run(words))


def test_a_worker_is_started_again_after_ever_longer_waits(keep, caplog):
    assert keep("dies", "fails", "serves") == (True, 3, None)
    assert caplog.messages == [
        "The worker was killed by signal 9; starting it again in 0.01 s",
        "The worker has ended with status 2; starting it again in 0.02 s",
    ]


@pytest.mark.parametrize("word", ["dies", "fails"])
def test_one_that_keeps_failing_is_given_up(keep, word):
    _, starts, failure = keep("dies", word, word)
    assert starts == 3 and "failed 3 times in a row" in failure


def test_failures_that_are_far_apart_do_not_add_up(keep, monkeypatch):
    monkeypatch.setattr(supervisor, "STEADY_S", 0)
    assert keep("dies", "dies", "dies", "serves") == (True, 4, None)


def test_one_that_has_never_started_is_not_tried_again(keep):
    assert keep("fails") == (False, 1, None)

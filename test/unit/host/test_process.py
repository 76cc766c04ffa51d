"""What keeps a process that streams from pausing."""

import asyncio
import subprocess
import sys

from baton.utils import tasks

FLOOD = """
import gc, sys
from baton.utils import process

process._OBJECTS_BETWEEN_FULL_COLLECTIONS, process._LARGE_HEAP_OBJECTS = 100_000, 50_000
process._MAX_DELAY_S = int(sys.argv[1])
process.shorten_gc_pauses(1000)
full = lambda: gc.get_stats()[2]["collections"]
before, flood = full(), [[] for _ in range(500_000)]
during = full() - before
del flood
few = [[] for _ in range(5000)]
print(during, full() - before)
"""


def full_collections(max_delay_s):
    """During a flood, and by the time that a few more objects have been made after it."""
    command = [sys.executable, "-c", FLOOD, str(max_delay_s)]
    return [int(count) for count in subprocess.run(command, capture_output=True, check=True).stdout.split()]


def test_a_full_collection_waits_until_a_flood_has_passed():
    assert full_collections(120) == [0, 1]


def test_it_does_not_wait_for_good():
    assert full_collections(0)[0] > 0


def test_a_long_loop_that_cannot_wait_lets_others_run(monkeypatch):
    monkeypatch.setattr(tasks, "_TURN_S", -1)

    async def run():
        done = []
        tasks.call_in_turns(done.append, range(3))
        for _ in range(3):
            done.append("other")
            await asyncio.sleep(0)
        return done

    assert asyncio.run(run()) == [0, "other", 1, "other", 2, "other"]

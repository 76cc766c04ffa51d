"""A turn of the step loop costs what changed, not what waits: the lines of the core that it runs are counted."""

import sys
from collections import deque
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest

from baton import core as core_package
from baton.core import load
from baton.core.config import SchedulerConfig
from baton.core.data_parallel import DataParallelController
from baton.core.handoff.events import Cause, Dial, LinkDown, LinkUp, Received
from baton.core.handoff.protocol import Want
from baton.core.kv_cache.radix_cache import RadixCache
from baton.core.messages import Abort, Bootstrap, Prefill, SamplingParams, Submit
from baton.core.plan import StepResult
from baton.core.tokens import packed
from support.stages import QUICK_INTEGRATION
from unit.core.rig import DECODE, PAGE_SIZE, Rig

CORE = str(Path(core_package.__file__).parent)
SMALL, LARGE = 200, 2000


class Worker:
    """Takes turns as the engine does, over a model that costs nothing."""

    def __init__(self, blocks=1 << 14, dp_ranks=1, **settings):
        settings = {"max_running": 4, "chunk_tokens": 16, "headroom_tokens": 0, "depth": 1} | settings
        self.core = DataParallelController(
            Rig().layout, SchedulerConfig(blocks, 1 << 20, 1 << 16, dp_ranks=dp_ranks, **settings)
        )
        self.core.handle(LinkUp(DECODE, incoming=True))
        self.lines, self.effects, self.ended = 0, [], set()
        self._steps = deque()

    def turn(self, *events, counts=True):
        """Returns its work."""
        results = [{rank: _result(plan) for rank, plan in self._steps.popleft().items()} for _ in list(self._steps)]
        before = self.lines
        with self._counting() if counts else nullcontext():
            self.core.tick(0.0)
            for result in results:
                self.core.process_result(result)
            for event in events:
                self.core.handle(event)
            self._steps += iter(self.core.plan, None)
            self.effects += self.core.take_outbox().effects
            outputs = self.core.take_outputs()
            self.core.loads(), self.core.is_replying, self.core.deadline_s
        self.ended |= {output.id for output in outputs if output.finish}
        return self.lines - before

    def prepare(self, events):
        self.turn(*events, counts=False)

    def connect(self):
        links = [effect.link for effect in self.effects if isinstance(effect, Dial)]
        self.prepare(map(LinkUp, links))
        return links[0]

    @contextmanager
    def _counting(self):
        def count(frame, event, argument):
            self.lines += 1
            return count

        earlier = sys.gettrace()
        sys.settrace(lambda frame, event, argument: count if frame.f_code.co_filename.startswith(CORE) else None)
        try:
            yield
        finally:
            sys.settrace(earlier)


def _result(plan):
    samples = sum(span.samples for span in plan.spans)
    return StepResult([(1,)] * samples, [b""] * samples)


def request(id, length=6, new_tokens=3, **options):
    return Submit(id, packed([id + 2] * length), SamplingParams(new_tokens), **options)


def busiest(worker, arrival=lambda id: ()):
    """Of turns in each of which a request arrives, and the one before it is given up."""
    return max(worker.turn(*arrival(id), Abort(id - 1)) for id in range(10_000, 10_012))


def a_queue(size):
    worker = Worker()
    worker.prepare(map(request, range(size)))
    return busiest(worker, lambda id: [request(id)])


def a_queue_over_dp_ranks(size):
    worker = Worker(dp_ranks=2)
    worker.prepare(map(request, range(size)))
    return busiest(worker, lambda id: [request(id)])


def hand_offs_that_wait(size):
    worker = Worker(blocks=size * 2)
    worker.prepare([request(-1, new_tokens=99), *(request(id, source=Bootstrap("a", 1, id)) for id in range(size))])
    worker.connect()
    return busiest(worker, lambda id: [request(id, source=Bootstrap("a", 1, id))])


def addresses_that_do_not_answer(size):
    worker = Worker()
    worker.prepare(request(id, source=Bootstrap("a", id, id)) for id in range(size))
    return busiest(worker, lambda id: [request(id, source=Bootstrap("a", id, id))])


def prompts_that_wait_to_be_pulled(size):
    worker = Worker(max_running=16, chunk_tokens=128)
    wants = (Received(DECODE, Want(id, id, packed([id] * 6), "", (0,))) for id in range(size))
    worker.prepare([*wants, *(Prefill(id, packed([id] * 6), id) for id in range(size, 2 * size))])
    while worker.core.loads()[0].running:
        worker.prepare([])
    assert worker.core.loads()[0].waiting == 0
    return busiest(worker, lambda id: [Prefill(id, packed([id] * 6), id)])


def samples_that_wait_for_a_row(size):
    worker = Worker(setup_tokens=16)
    worker.prepare([request(0, n=size // 2)])
    return max(worker.turn(Abort(0, sample)) for sample in range(40, 52))


def the_prompt_that_samples_fork_from(size):
    worker = Worker(chunk_tokens=size * PAGE_SIZE)
    worker.prepare([request(0, size * PAGE_SIZE, n=40)])
    for _ in range(4):  # until the first sample, which has published the prompt, has ended
        worker.prepare([])
    work = max(worker.turn() for _ in range(12))
    assert worker.core.is_busy
    return work


def a_cached_prompt_that_waits_for_room(size):
    worker = Worker(blocks=size + 2, chunk_tokens=size * PAGE_SIZE)
    worker.prepare([request(0, size * PAGE_SIZE // 2, 1)])
    worker.prepare([])
    worker.prepare([request(1, 20, 40)])
    worker.prepare([request(0, size * PAGE_SIZE)])
    work = busiest(worker)
    assert worker.core.loads()[0].waiting == 1
    return work


def a_long_prompt_in_small_chunks(size):
    worker = Worker()
    worker.prepare([request(0, size * 4)])
    return max(worker.turn() for _ in range(size * 4 // 16 - 2))


WAITING = [
    a_queue,
    a_queue_over_dp_ranks,
    hand_offs_that_wait,
    addresses_that_do_not_answer,
    prompts_that_wait_to_be_pulled,
    samples_that_wait_for_a_row,
    the_prompt_that_samples_fork_from,
    a_cached_prompt_that_waits_for_room,
    a_long_prompt_in_small_chunks,
]


def grows(work):
    """A search in a sorted queue may take a few more steps."""
    return work(LARGE) > 1.25 * work(SMALL)


@pytest.mark.parametrize("work", WAITING)
def test_a_turn_does_not_grow_with(work):
    assert not grows(work)


def test_the_fallbacks_of_a_lost_peer_are_spread_over_turns():
    def busiest_turn(size):
        worker = Worker(blocks=256, max_fallback_tokens=1 << 30, fallbacks_in_a_turn=SMALL // 2)
        worker.prepare(request(id, source=Bootstrap("a", 1, id)) for id in range(size))
        work = [worker.turn(LinkDown(worker.connect(), Cause.PEER_LOST, "gone"))]
        while worker.core.deadline_s is not None:
            work.append(worker.turn())
        assert worker.core.loads()[0].awaiting_blocks == 0
        return max(work)

    assert not grows(busiest_turn)


def test_the_reservations_of_long_hand_offs_are_spread_over_turns():
    def busiest_turn(size):
        worker = Worker(blocks=1 << 16, fetch_tokens_in_a_turn=100)
        worker.prepare(request(id, 100, source=Bootstrap("a", 1, id)) for id in range(size // 20))
        worker.connect()
        work = []
        while worker.core.deadline_s is not None:
            work.append(worker.turn())
        assert worker.core.loads()[0].receiving == size // 20
        return max(work)

    assert not grows(busiest_turn)


def test_admitting_many_at_once_costs_each_the_same():
    def work_for_each(size):
        return Worker(max_running=size, chunk_tokens=8 * size).turn(*map(request, range(size))) / size

    assert not grows(work_for_each)


def test_a_walk_over_the_queue_is_caught(monkeypatch):
    monkeypatch.setattr(load, "_waiting_cost", lambda own, _: sum(r.schedulable_length for r in own.queues.queued))
    assert grows(a_queue_over_dp_ranks)


@QUICK_INTEGRATION
def test_publishing_from_the_root_is_caught(monkeypatch):
    insert = RadixCache.insert
    monkeypatch.setattr(RadixCache, "insert", lambda *arguments: insert(*arguments[:-1], None))
    assert grows(a_long_prompt_in_small_chunks)

"""One real worker, driven by hand. The test plays its executor and its peer."""

from collections import deque

from baton.core.config import SchedulerConfig
from baton.core.engine_core import EngineCore
from baton.core.handoff.events import Dial, LinkUp, Read, ReadDone, Received, Send
from baton.core.handoff.protocol import Confirmed, Offer, Want
from baton.core.kv_cache.layout import FIRST_BLOCK, CacheField, Extent, KVCacheGroup, KVCacheLayout
from baton.core.kv_cache.radix_cache import Namespace
from baton.core.kv_cache.tier_calls import TierDone, TierResult
from baton.core.messages import Bootstrap, SamplingParams, Submit
from baton.core.plan import StepResult
from baton.core.tokens import Tokens, packed

PAGE_SIZE = 4
SAMPLED = 999
DECODE = "decode"  # the link from a decode worker


def prompt(name, length):
    """Prompts with different names share no token."""
    return packed(range(name * 100, name * 100 + length))


def source(room, port=1):
    return Bootstrap("prefill", port, room)


def shapes(plan):
    return [(span.start, span.length) for span in plan.spans]


class Rig:
    def __init__(self, blocks=64, windows=(None,), state_blocks=0, window_blocks=1, **settings):
        groups = tuple(
            KVCacheGroup(str(window), (CacheField("kv", tuple(range(width)), (0,), 1, 1),), window, width=width)
            for window, width in ((window, window_blocks if window else 1) for window in windows)
        )
        if state_blocks:
            state = CacheField("state", (1,), (0,), 1, state_blocks * PAGE_SIZE)
            groups += (KVCacheGroup("state", (state,), recurrent=True, width=state_blocks),)
        self.layout = KVCacheLayout(PAGE_SIZE, groups)
        self.core = EngineCore(self.layout, SchedulerConfig(blocks, 10_000, 100, **{"headroom_tokens": 0} | settings))
        self.scheduler, self.pool = self.core.scheduler, self.core.scheduler.cache.pool
        self.outputs, self.effects, self.failures = [], [], []
        self.tier_calls, self.prefetches = [], []  # the calls that have not been answered
        self._plans = deque()
        self.core.handle(LinkUp(DECODE, incoming=True))

    def handle(self, *events):
        for event in events:
            self.core.handle(event)
        self._collect()

    def submit(self, id, tokens, new_tokens=1, **options):
        self.handle(Submit(id, tokens, SamplingParams(new_tokens), **options))

    def want(self, room, tokens, have=0):
        """Its lease has the number of its room."""
        self.handle(Received(DECODE, Want(room, room, tokens, "", (have,))))

    def plan(self):
        if (plan := self.core.plan()) is not None:
            self._plans.append(plan)
        self._collect()
        return plan

    def process_result(self):
        samples = sum(span.samples for span in self._plans.popleft().spans)
        self.handle(StepResult([(SAMPLED,)] * samples, [b""] * samples))

    def step(self):
        plan = self.plan()
        self.process_result()
        return plan

    def run(self):
        """Steps until the worker would sleep, and returns the plans."""
        plans = []
        while self._plans:
            self.process_result()
        while (plan := self.plan()) is not None:
            plans.append(plan)
            self.process_result()
        return plans

    def connect(self):
        """Answers the last Dial, and returns its link."""
        link = self.of_kind(Dial)[-1].link
        self.handle(LinkUp(link))
        self.plan()
        return link

    def offer(self, link, want):
        """Offers all that is wanted, and returns the read."""
        end = len(want.prompt) - 1
        extents = tuple(
            Extent(have, end, (FIRST_BLOCK,) * group.width * len(self.layout.pages(have, end)))
            for group, have in zip(self.layout.groups, want.have, strict=True)
        )
        self.handle(Received(link, Offer(want.lease, extents, ())))
        return self.of_kind(Read)[-1]

    def serve(self, link, want):
        self.handle(ReadDone(self.offer(link, want).id, 1), Received(link, Confirmed(want.lease)))

    def answer(self, result=None):
        """Answers the oldest tier call, by default with success, and returns its command."""
        call = self.tier_calls.pop(0)
        self.handle(TierDone(0, call.id, result or TierResult(b"\1" * len(getattr(call.command, "entries", ())))))
        return call.command

    def tick(self, now_s):
        self.core.tick(now_s)
        self._collect()

    def of_kind(self, kind):
        return [effect for effect in self.effects if isinstance(effect, kind)]

    def sent(self, kind):
        return [send.message for send in self.of_kind(Send) if isinstance(send.message, kind)]

    @property
    def ended(self):
        return [output.id for output in self.outputs if output.finish]

    def cached(self, tokens):
        return len(self.scheduler.cache.radix.match(Namespace(), Tokens(tokens), len(tokens), None)[0][0]) * PAGE_SIZE

    def _collect(self):
        outbox = self.core.take_outbox()
        self.effects += outbox.effects
        self.failures += outbox.failures
        self.tier_calls += outbox.tier_calls
        self.prefetches += outbox.prefetches
        self.outputs += self.core.take_outputs()

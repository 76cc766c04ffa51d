"""The simulator has teeth: each of these bugs is caught, by the check that should catch it."""

import re
from random import Random

import pytest
from msgspec.structs import replace

from baton.core import plan_builder, scheduler
from baton.core.config import SpeculativeConfig
from baton.core.coordinator import Coordinator
from baton.core.data_parallel import DataParallelController
from baton.core.engine_core import EngineCore
from baton.core.handoff.links import Links
from baton.core.handoff.protocol import Link, Phase, Want
from baton.core.handoff.receiver import KVReceiver
from baton.core.handoff.sender import KVSender
from baton.core.kv_cache import radix_cache
from baton.core.kv_cache.events import Journal
from baton.core.kv_cache.host_tier import HostTier
from baton.core.kv_cache.layout import HOLE
from baton.core.kv_cache.manager import KVCacheManager
from baton.core.kv_cache.radix_cache import Namespace, RadixCache
from baton.core.lockstep import DpAttentionGroup
from baton.core.messages import Weights
from baton.core.plan_builder import PlanBuilder
from baton.core.request import Request
from baton.core.scheduler import Scheduler
from baton.core.sources.peers import Lender, PeerSource
from baton.core.sources.prefetcher import Prefetcher
from baton.core.sources.tiers import StoreSource
from simulation import audit
from simulation.scenario import SHARED_ROOMS, draw_scenario
from simulation.world import SimulationError, simulate
from support.covering import INTEGRATION

SEEDS = range(150)
CHURNING_SEEDS = [seed for seed in range(500) if draw_scenario(Random(seed)).is_churning]
MOVING_STATE_SEEDS = [
    seed
    for seed in range(1000)
    if (drawn := draw_scenario(Random(seed))).migration_rate and drawn.draft and any(g.recurrent for g in drawn.groups)
]
BLOCK_SEEDS = [seed for seed in range(500) if draw_scenario(Random(seed)).block_tokens > 1]
# Two prompts must part just where a page ends, which takes small pages.
PARTING_SEEDS = [
    seed for seed in range(1000) if (drawn := draw_scenario(Random(seed))).draft and max(drawn.page_sizes) <= 3
]
WRONG_OUTPUT = "the output differs from the oracle"
STRAY_WRITE = "which its writer no longer holds|which is published"


def skip_the_confirmation(read_done):
    def bug(self, done):
        current, _ = self._reads[done.id]
        read_done(self, done)
        if current.phase is Phase.PULLED:
            self._commit(current)

    return bug


def free_blocks_once_offered(offer):
    def bug(self, request, lease):
        offer(self, request, lease)
        if min(lease.offered) == request.end:
            self._scheduler.release(request)

    return bug


def offer_before_the_step_has_finished(offer):
    def bug(self, request, lease):
        computed, request.computed = request.computed, request.scheduled
        offer(self, request, lease)
        request.computed = computed

    return bug


def read_pins_nothing(read):
    def bug(self, current, offer):
        read(self, current, offer)
        _, pins = self._reads[max(self._reads)]
        self._scheduler.cache.pool.release(pins)
        current.pins.subtract(pins)
        pins.clear()

    return bug


def plan_pins_nothing(build):
    def bug(self):
        self._written.clear()
        return build(self)

    return bug


def borrowed_page_is_not_copied(build):
    return lambda self: replace(build(self), copies=())


def window_is_freed_too_soon(trim):
    return lambda self, table, committed: trim(self, table, committed + 1)


def checkpoint_is_not_written(build):
    return lambda self: replace(build(self), checkpoints=())


def parent_runs_on_before_its_state_is_shared(chunk_end):
    def bug(self):
        pending_forks, self.pending_forks = self.pending_forks, None
        limit, self.pending_forks = chunk_end.fget(self), pending_forks
        return limit

    return property(bug)


def hand_off_is_taken_to_bring_a_draft(up):
    return lambda self, event: up(self, replace(event, shares_draft=True))


def prefix_hits_ignore_the_next_token(init):
    def bug(self, layout, config):
        init(self, layout, config)
        self.lookahead = 0

    return bug


def prefix_hits_ignore_the_salt(child):
    def bug(self, parent, key):
        node = child(self, parent, key)
        if parent is self._root:
            node.children = child(self, parent, Namespace()).children
        return node

    return bug


def fork_leaks_a_reference(fork):
    def bug(self, table, position):
        twin = fork(self, table, position)
        self.pool.retain(twin.borrowed.values())
        return twin

    return bug


def forked_blocks_are_not_copied(build):
    def bug(self):
        plan = build(self)
        return replace(
            plan,
            new_requests=tuple(replace(new, omitted_pages=(0, *new.omitted_pages[1:])) for new in plan.new_requests),
        )

    return bug


def lost_messages_go_unnoticed(open_envelope):
    def bug(self, envelope):
        self._received = max(self._received, envelope.sequence if envelope.message is None else 0)
        return open_envelope(self, envelope)

    return bug


def forks_die_with_their_parent(end):
    def bug(self, request):
        request.pending_forks = None
        end(self, request)

    return bug


def cancel_leaves_no_tombstone(add_tombstone):
    return lambda self, room: None


def optimistic_prefill_is_answered_twice(answer):
    return lambda *args: [answer(*args), answer(*args)]


def first_stage_is_not_told_the_token(build):
    return lambda self: replace(build(self), tokens=())


def idle_ranks_skip_the_step(plan):
    def bug(self):
        step = plan(self)
        return step and {dp_rank: own for dp_rank, own in step.items() if own.spans}

    return bug


def rooms_do_not_lead_to_their_scheduler(place):
    return lambda self, request, room=None: place(self, request)


def nobody_is_woken(propose):
    return lambda self, scheduler, proposal: propose(self, scheduler, replace(proposal, is_expected=True))


def schedulers_choose_their_own_drafts(plan_ranks):
    def bug(self):
        self._agreed = replace(self._agreed, drafts=self._choose_drafts(self._decoding()))
        return plan_ranks(self)

    return bug


def want_ignores_the_optimistic(sender):
    def bug(self, link, message):
        if isinstance(message, Want) and message.room >= SHARED_ROOMS:
            return self._choose(message.prompt, message.cache_salt, message.dp_rank)
        return sender(self, link, message)

    return bug


def one_request_decodes_at_a_time(schedule_tokens):
    def bug(*args):
        shares = schedule_tokens(*args)
        return shares[:1] + [share for share in shares[1:] if share.length > 1]

    return bug


def cache_outlives_its_weights(change_weights):
    def bug(self, weights):
        self.scheduler.cache.radix.weights = weights

    return bug


def want_ignores_the_weights(want):
    return lambda self, link, message: want(self, link, replace(message, weights=self._scheduler.weights))


def scored_prompt_takes_a_prefix_hit(lookup):
    return lambda self, salt, tokens, goal, max_tokens: lookup(self, salt, tokens, goal=goal)


def hash_ignores_the_salt(root_hash):
    return lambda weights, salt: root_hash(weights, "")


def hash_ignores_the_weights(root_hash):
    return lambda weights, salt: root_hash(Weights(), salt)


def flush_spares_the_host_tier(flush):
    def bug(self):
        self.generation += 1
        self.pool.evict_all()

    return bug


def copy_is_published_before_it_lands(copy):
    def bug(self, moves, to_host, pins, on_done):
        copy(self, moves, to_host, pins, lambda: None if to_host else on_done())
        if to_host:
            on_done()

    return bug


def load_may_be_evicted(copy):
    def bug(self, moves, to_host, pins, on_done):
        if not to_host:
            self._device.release(pins.on_device)
            pins.on_device.clear()
        copy(self, moves, to_host, pins, on_done)

    return bug


def torn_page_is_believed(publish):
    return lambda self, *rest: publish(self, *rest[:-1], replace(rest[-1], succeeded=b"\1" * len(rest[-2])))


def untrusted_pages_are_stored(store):
    def bug(self, held):
        names = [node.namespace for node, *_ in held]
        for node, *_ in held:
            node.namespace = Namespace(node.namespace.salt)
        store(self, held)
        for (node, *_), name in zip(held, names, strict=True):
            node.namespace = name

    return bug


def lender_holds_nothing(offer):
    def bug(self, lent):
        offer(self, lent)
        if self.leases.get((lent.link, lent.ask.lease)) is lent and lent.entries:
            self._cache.pool.release(lent.entries)
            lent.entries = [HOLE]

    return bug


def lender_ignores_the_weights(path):
    return lambda self, ask, on_host_too: path(self, replace(ask, weights=self._cache.radix.weights), on_host_too)


def failed_peer_read_is_published(close):
    return lambda self, asked, *rest, **_: close(self, asked, *rest, is_confirmed=bool(asked.end))


def waiters_are_forgotten(drop_claim):
    return lambda self, request: self._claims.pop(request, None)


def evictions_go_untold(removed):
    return lambda self, tier, hash: None


def suspended_state_lags_its_drafts(with_drafts):
    def bug(request, *rest):
        state, request.table.state = request.table.state, HOLE
        scheduled, request.table.state = with_drafts(request, *rest), state
        return scheduled

    return bug


def last_refinement_counts_as_computed(end_pass):
    def bug(self, request, span, block):
        if (tokens := end_pass(self, request, span, block)) and request.room is None:
            request.computed = request.scheduled = span.end
        return tokens

    return bug


def block_draft_pins_only_its_drafts(reach):
    return lambda self, drafts: drafts


TIER_BUGS = [
    (hash_ignores_the_salt, radix_cache, "root_hash", WRONG_OUTPUT),
    (hash_ignores_the_weights, radix_cache, "root_hash", WRONG_OUTPUT),
    (flush_spares_the_host_tier, RadixCache, "flush", "a flush left prefixes behind|cannot be emptied"),
    (copy_is_published_before_it_lands, HostTier, "_copy", f"{WRONG_OUTPUT}|{STRAY_WRITE}"),
    (load_may_be_evicted, HostTier, "_copy", STRAY_WRITE),
    (torn_page_is_believed, StoreSource, "_publish", WRONG_OUTPUT),
    (untrusted_pages_are_stored, HostTier, "_store", "an untrusted page left"),
    (lender_holds_nothing, Lender, "_offer", WRONG_OUTPUT),
    (lender_ignores_the_weights, Lender, "_path", WRONG_OUTPUT),
    (failed_peer_read_is_published, PeerSource, "_close", WRONG_OUTPUT),
    (waiters_are_forgotten, Prefetcher, "drop_claim", "it never drains"),
    (evictions_go_untold, Journal, "removed", "the events do not tell"),
]
BUGS = [
    *TIER_BUGS,
    (suspended_state_lags_its_drafts, plan_builder, "_with_drafts", WRONG_OUTPUT),
    (last_refinement_counts_as_computed, Scheduler, "_end_pass", WRONG_OUTPUT),
    (block_draft_pins_only_its_drafts, SpeculativeConfig, "reach", f"{STRAY_WRITE}|a write to a hole"),
    (cache_outlives_its_weights, EngineCore, "change_weights", WRONG_OUTPUT),
    (want_ignores_the_weights, KVSender, "_want", WRONG_OUTPUT),
    (scored_prompt_takes_a_prefix_hit, KVCacheManager, "lookup", WRONG_OUTPUT),
    (skip_the_confirmation, KVReceiver, "read_done", WRONG_OUTPUT),
    (free_blocks_once_offered, KVSender, "_offer", WRONG_OUTPUT),
    (offer_before_the_step_has_finished, KVSender, "_offer", WRONG_OUTPUT),
    (read_pins_nothing, KVReceiver, "_read", STRAY_WRITE),
    (plan_pins_nothing, PlanBuilder, "build", STRAY_WRITE),
    (borrowed_page_is_not_copied, PlanBuilder, "build", WRONG_OUTPUT),
    (window_is_freed_too_soon, KVCacheManager, "trim", f"{WRONG_OUTPUT}|a hole was offered"),
    (checkpoint_is_not_written, PlanBuilder, "build", WRONG_OUTPUT),
    (parent_runs_on_before_its_state_is_shared, Request, "chunk_end", WRONG_OUTPUT),
    (hand_off_is_taken_to_bring_a_draft, Links, "up", "not its own"),
    (prefix_hits_ignore_the_next_token, RadixCache, "__init__", "not its own"),
    (prefix_hits_ignore_the_salt, RadixCache, "_child", WRONG_OUTPUT),
    (fork_leaks_a_reference, KVCacheManager, "fork", "reference counts differ"),
    (forked_blocks_are_not_copied, PlanBuilder, "build", f"{WRONG_OUTPUT}|{STRAY_WRITE}|a write to a hole"),
    (lost_messages_go_unnoticed, Link, "open", "it never drains|an honest peer was accused"),
    (forks_die_with_their_parent, Scheduler, "_end", "it never drains"),
    (cancel_leaves_no_tombstone, KVSender, "_add_tombstone", "it never drains"),
    (optimistic_prefill_is_answered_twice, KVSender, "_answer", "after its request had ended"),
    (first_stage_is_not_told_the_token, PlanBuilder, "build", WRONG_OUTPUT),
    (idle_ranks_skip_the_step, DataParallelController, "plan", "do not all take a step"),
    (rooms_do_not_lead_to_their_scheduler, Coordinator, "_place", "computed on two ranks"),
    (nobody_is_woken, Coordinator, "propose", "never drains"),
    (schedulers_choose_their_own_drafts, DpAttentionGroup, "_plan_ranks", "different numbers of drafts"),
    (want_ignores_the_optimistic, DataParallelController, "_sender_for", "computed on two ranks"),
    (one_request_decodes_at_a_time, scheduler, "schedule_tokens", "a decoding request starves"),
]
SHOWN_BY_FEW_SEEDS = {
    skip_the_confirmation,
    hand_off_is_taken_to_bring_a_draft,
    prefix_hits_ignore_the_next_token,
    want_ignores_the_weights,
    schedulers_choose_their_own_drafts,
    block_draft_pins_only_its_drafts,
    suspended_state_lags_its_drafts,
    *(plant for plant, *_ in TIER_BUGS if plant not in (copy_is_published_before_it_lands, lender_ignores_the_weights)),
}


@pytest.mark.parametrize(
    ("plant", "owner", "method", "symptom"),
    [pytest.param(*bug, id=bug[0].__name__, marks=INTEGRATION if bug[0] in SHOWN_BY_FEW_SEEDS else ()) for bug in BUGS],
)
def test_a_planted_bug_is_caught(monkeypatch, plant, owner, method, symptom):
    monkeypatch.setattr(owner, method, plant(getattr(owner, method)))
    if plant is read_pins_nothing:
        # The count of references would give it away at once. This shows that the harm itself is seen too.
        monkeypatch.setattr(audit, "check_references", lambda node: None)
    if plant is prefix_hits_ignore_the_salt:
        monkeypatch.setattr(audit, "check_drained", lambda node, now: None)  # likewise, the tangled tree
    seeds = CHURNING_SEEDS if any(plant is bug for bug, *_ in TIER_BUGS) else SEEDS
    seeds = MOVING_STATE_SEEDS if plant is suspended_state_lags_its_drafts else seeds
    seeds = BLOCK_SEEDS if plant is last_refinement_counts_as_computed else seeds
    seeds = PARTING_SEEDS if plant is prefix_hits_ignore_the_next_token else seeds
    assert any(re.search(rf"Seed \d+ failed .*({symptom})", failure_of(seed)) for seed in seeds)


def failure_of(seed):
    """Another check may come upon a bug first, so a later seed must show the harm that is asked for."""
    try:
        simulate(seed)
    except SimulationError as error:
        return str(error)
    return ""

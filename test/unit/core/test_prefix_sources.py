"""When a request waits for a prefix source, for how long, and with whom."""

import random
from hashlib import sha256

import pytest

from baton.core.config import PrefetchPolicy, WritePolicy
from baton.core.handoff.events import HangUp, Read, ReadDone, Received
from baton.core.handoff.protocol import Ask, Cancel, Confirmed, Offer, Pulled
from baton.core.kv_cache.hashes import page_hashes, root_hash
from baton.core.kv_cache.layout import Extent
from baton.core.kv_cache.radix_cache import Namespace
from baton.core.kv_cache.tier_calls import CopyBlocks, Fault, StoreAction, TierResult
from baton.core.messages import Abort, Hit, Holder, Prefill, Source, Weights
from baton.core.tokens import Tokens, packed
from unit.core.rig import DECODE, PAGE_SIZE, Rig, prompt, shapes

STORE = {"host_blocks": 64, "has_store": True}
MISS = TierResult(b"")


def hits(rig):
    return {output.id: output.report.hits for output in rig.outputs if output.report}


def test_the_recipe_of_a_page_hash_never_changes():
    root = sha256(b"".join(sha256(text).digest() for text in (b"baton page hash 1", b"v", b"d", b"s"))).digest()
    first = sha256(root + b"\1\0\0\0\2\0\0\0").digest()
    second = sha256(first + b"\3\0\0\0\0\1\0\0").digest()
    assert page_hashes(root_hash(Weights("v", "d"), "s"), packed([1, 2, 3, 256, 5]), 2) == [first, second]


def test_no_text_can_stand_in_for_another_in_a_hash():
    cuts = [("ab", "c", ""), ("a", "bc", ""), ("a", "b", "c"), ("", "", "abc"), ("", "", "\ud800"), ("", "", "?")]
    assert len({root_hash(Weights(version, digest), salt) for version, digest, salt in cuts}) == len(cuts)


@pytest.mark.parametrize("seed", range(20))
def test_the_resumable_pages_are_the_most_that_lack_nothing_needed(seed):
    rng = random.Random(seed)
    layout = Rig(windows=(None, rng.choice([1, 5, 9])), state_blocks=rng.randint(0, 1)).layout
    for _ in range(30):
        present = [bytes(rng.random() < share for _ in range(12)) for share in (0.97, 0.8, 0.5)[: len(layout.groups)]]
        reader = rng.choice([2, 4, 6, 8])
        known = reader * rng.randrange(3)

        def will_do(end, present=present, reader=reader, known=known):
            needed = zip(present, layout.needed_pages(known, end, reader_page_size=reader), strict=True)
            return end > known and not end % reader and all(flags[page] for flags, own in needed for page in own)

        best = max(filter(will_do, range(0, 12 * PAGE_SIZE + 1, PAGE_SIZE)), default=0)
        assert layout.resumable_pages(present, None, known, reader) * PAGE_SIZE == best


def test_eight_requests_share_one_read_of_the_store_and_one_of_the_host_tier():
    rig = Rig(**STORE)
    for id in range(8):
        rig.submit(id, prompt(1, 16) + prompt(2 + id, 1))
    assert rig.plan() is None
    assert [rig.answer().action, rig.answer().action] == [StoreAction.FIND, StoreAction.GET]
    assert rig.plan() is None and isinstance(rig.answer(), CopyBlocks)
    assert shapes(rig.step()) == [(16, 1)] * 8 and not rig.tier_calls
    assert hits(rig) == dict.fromkeys(range(8), (Hit(Source.STORAGE, 16),))


def test_a_store_that_hangs_holds_up_one_request_for_a_while_and_the_next_not_at_all():
    rig = Rig(**STORE, prefetch_grace_s=1)
    rig.submit(0, prompt(1, 17))
    assert rig.plan() is None and rig.core.deadline_s == pytest.approx(1.016)
    rig.tick(1.1)
    assert shapes(rig.step()) == [(0, 17)] and [report.fault for report in rig.prefetches] == [Fault.SLOW]
    rig.tick(1000)
    rig.submit(1, prompt(2, 17))
    assert shapes(rig.step()) == [(0, 17)]
    rig.answer(MISS)
    rig.submit(2, prompt(3, 17))
    assert rig.plan() is None and rig.tier_calls[-1].command.action is StoreAction.FIND


@pytest.mark.parametrize(
    ("policy", "read_s", "reads"), [("timeout", 0.1, 4), ("timeout", 0.01, 6), ("wait_complete", 0.1, 6)]
)
def test_a_source_that_keeps_losing_to_computing_is_rested_and_then_tried_again(policy, read_s, reads):
    rig = Rig(**STORE, prefetch_policy=PrefetchPolicy(policy))
    rig.scheduler.prefetcher.costs.observe_step(tokens=1000, seconds=1)
    for id, now_s in enumerate([0, 1, 2, 3, 4, 20]):
        rig.tick(now_s)
        rig.submit(id, prompt(id + 1, 17))
        rig.tick(now_s + read_s)
        if rig.tier_calls:
            rig.answer(MISS)
        rig.handle(Abort(id))
    assert len(rig.prefetches) == reads


def test_quick_misses_do_not_hide_slow_reads():
    rig = Rig(**STORE)
    rig.scheduler.prefetcher.costs.observe_step(tokens=1000, seconds=1)
    for id in range(10):
        rig.tick(id)
        rig.submit(id, prompt(id + 1, 17))
        if rig.tier_calls and id % 2:
            rig.answer(MISS)
        elif rig.tier_calls:
            rig.answer()
            rig.tick(id + 0.4)
            rig.answer()
        rig.handle(Abort(id))
    assert sum(report.tokens > 0 for report in rig.prefetches) == 3


def test_long_prompts_share_the_read_of_a_short_prefix():
    rig, reads = Rig(blocks=400, host_blocks=400, has_store=True, min_shared_tokens=16), 0
    for id in range(8):
        rig.submit(id, prompt(1, 16) + prompt(2 + id, 70))
    assert rig.plan() is None
    while rig.tier_calls:
        command = rig.tier_calls[0].command
        if getattr(command, "action", None) is StoreAction.FIND:
            rig.answer(TierResult(b"\1" * 4 + bytes(len(command.entries) - 4)))
        else:
            reads += not isinstance(rig.answer(), CopyBlocks)
    assert reads == 1


def test_one_turn_holds_back_only_so_many_tokens():
    rig = Rig(blocks=400, fetch_tokens_in_a_turn=100, min_shared_tokens=16)
    for id in range(20):
        rig.submit(id, prompt(1, 40) + prompt(2 + id, 1))
    rig.plan()
    assert len(rig.scheduler.queues.prefetching) == 3 and rig.core.deadline_s == 0


def test_new_pages_take_a_flushed_tree_apart():
    rig = Rig()
    rig.submit(0, prompt(1, 17))
    rig.run()
    old = rig.scheduler.cache.radix.path(Namespace(), Tokens(prompt(1, 17)), 16)
    rig.core.flush_cache()
    assert rig.pool.free == rig.pool.capacity
    rig.submit(1, prompt(1, 17))
    assert shapes(rig.run()[0]) == [(0, 17)] and [node.parent for node in old] == [None] * 4


def test_a_lease_leaves_running_requests_their_headroom():
    rig = Rig(blocks=24, headroom_tokens=512)
    rig.submit(0, prompt(1, 81))
    rig.run()
    rig.submit(1, prompt(2, 3), new_tokens=40)
    rig.step()
    rig.handle(Received(DECODE, Ask(5, prompt(1, 81), "", 0, PAGE_SIZE, Weights())))
    rig.run()
    assert rig.sent(Cancel) and not rig.scheduler.counters.retractions


def test_a_lease_under_write_back_loses_no_cached_prefix():
    rig = Rig(blocks=32, host_blocks=400, write_policy=WritePolicy.BACK)
    radix, prompts = rig.scheduler.cache.radix, [prompt(id + 1, 61) for id in range(4)]

    def settle():
        while rig.run() or rig.tier_calls:
            while rig.tier_calls:
                rig.answer()

    for id, tokens in enumerate(prompts):
        rig.submit(id, tokens)
        settle()
    for lease in (5, 6):  # the first makes room
        rig.handle(Received(DECODE, Ask(lease, prompts[0], "", 0, PAGE_SIZE, Weights())))
        settle()
    assert rig.sent(Offer)[-1].extents[0].end == 60
    assert [radix.reach(radix.path(Namespace(), Tokens(tokens), 60)) for tokens in prompts] == [60] * 4


@pytest.mark.parametrize(("new_tokens", "kept_tokens"), [(3, 64), (6, 48)])
def test_a_reply_that_outgrows_the_free_blocks_does_not_wait_for_a_write_back(new_tokens, kept_tokens):
    rig = Rig(blocks=32, host_blocks=400, write_policy=WritePolicy.BACK)
    radix, first = rig.scheduler.cache.radix, prompt(1, 65)
    rig.submit(0, first, 6)
    rig.run()
    rig.submit(1, prompt(2, 65), new_tokens)
    rig.run()
    rig.answer()  # the copy that its admission waits for
    assert len(rig.run()) == new_tokens
    while rig.tier_calls:
        rig.answer()
    assert radix.reach(radix.path(Namespace(), Tokens(first), 64)) == kept_tokens


def test_best_effort_takes_what_has_come_while_the_request_was_queued():
    rig = Rig(**STORE, prefetch_policy=PrefetchPolicy.BEST_EFFORT, max_running=1)
    rig.submit(0, prompt(1, 17))
    rig.submit(1, prompt(2, 17))
    assert shapes(rig.plan()) == [(0, 17)]
    rig.answer(MISS)
    while rig.tier_calls or 1 not in rig.ended:
        rig.answer() if rig.tier_calls else rig.run()
    assert hits(rig) == {0: (), 1: (Hit(Source.STORAGE, 16),)}


def test_a_read_outlives_its_request_and_serves_the_next():
    rig = Rig(**STORE)
    rig.submit(0, prompt(1, 17))
    rig.plan()
    rig.handle(Abort(0))
    assert rig.ended == [0]
    rig.answer(), rig.answer()
    rig.submit(1, prompt(1, 17))
    assert rig.plan() is None and isinstance(rig.answer(), CopyBlocks)
    assert shapes(rig.step()) == [(16, 1)]


@pytest.mark.parametrize("answered", range(3))
def test_what_was_being_read_at_a_weight_update_is_dropped(answered):
    rig = Rig(**STORE)
    rig.submit(0, prompt(1, 17))
    for _ in range(answered):
        rig.answer()
        rig.plan()
    rig.core.change_weights(Weights("new"))
    while rig.tier_calls:
        rig.answer()
    assert shapes(rig.step()) == [(0, 17)]


def test_a_wanted_prompt_that_waits_for_an_optimistic_one_lends_it_its_place():
    rig = Rig(min_shared_tokens=4, chunk_tokens=8)
    rig.handle(Prefill(0, prompt(1, 25), room=1))
    rig.step()
    rig.want(2, prompt(1, 24) + prompt(2, 2))
    rig.want(3, prompt(3, 25))
    assert [shapes(rig.step()) for _ in range(2)] == [[(8, 8)], [(16, 8)]]
    assert (24, 1) in shapes(rig.step())


@pytest.mark.parametrize("kind", [{}, {"windows": (None, 6)}, {"state_blocks": 2}], ids=["full", "window", "state"])
@pytest.mark.parametrize("policy", WritePolicy)
def test_a_preempted_request_comes_back_from_the_host_tier(kind, policy):
    rig = Rig(blocks=24, host_blocks=200, write_policy=policy, **kind)
    for id in range(3):
        rig.submit(id, prompt(id + 1, 6 + id), new_tokens=50)
    while rig.run() or rig.tier_calls:
        while rig.tier_calls:
            rig.answer()
    counters = rig.scheduler.counters
    assert len(rig.ended) == 3 and counters.retractions and any(report.tokens for report in rig.prefetches)
    assert counters.prefill_tokens <= 6 + 7 + 8 + counters.retractions * PAGE_SIZE


def ask_a_peer():
    rig = Rig()
    rig.submit(0, prompt(1, 17), holders=(Holder("peer", 1, 16),))
    assert rig.plan() is None
    link = rig.connect()
    return rig, link, rig.sent(Ask)[0].lease


@pytest.mark.parametrize("is_confirmed", [True, False])
def test_a_peers_pages_are_used_only_once_it_confirms_them(is_confirmed):
    rig, link, lease = ask_a_peer()
    rig.handle(Received(link, Offer(lease, (Extent(0, 12, (2, 3, 4)),), ())))
    rig.handle(ReadDone(rig.of_kind(Read)[0].id, 12))
    assert rig.sent(Pulled) and rig.plan() is None
    rig.handle(Received(link, Confirmed(lease) if is_confirmed else Cancel(lease, None, "no")))
    assert shapes(rig.step()) == [(12, 5) if is_confirmed else (0, 17)]


@pytest.mark.parametrize("extents", [(), (Extent(0, 6, (2, 3)),), (Extent(4, 8, (2,)),), (Extent(0, 20, (2,) * 5),)])
def test_an_offer_of_what_was_not_asked_for_ends_the_link_and_costs_a_miss(extents):
    rig, link, lease = ask_a_peer()
    rig.handle(Received(link, Offer(lease, extents, ())))
    assert rig.of_kind(HangUp) and shapes(rig.step()) == [(0, 17)]


@pytest.mark.parametrize(
    ("salt", "weights", "answer"), [("", Weights(), Offer), ("other", Weights(), Cancel), ("", Weights("2"), Cancel)]
)
def test_a_worker_lends_only_to_the_same_salt_and_weights_and_computes_nothing(salt, weights, answer):
    rig = Rig()
    rig.submit(0, prompt(1, 9))
    rig.run()
    rig.handle(Received(DECODE, Ask(5, prompt(1, 17), salt, 0, PAGE_SIZE, weights)))
    assert len(rig.sent(answer)) == 1 and rig.plan() is None
    rig.handle(Received(DECODE, Cancel(5, None, "enough")))
    assert rig.pool.held == 0


def test_a_read_of_the_store_is_a_miss_if_rewriting_its_prefix_takes_the_room():
    rig = Rig(host_blocks=4, has_store=True)
    rig.submit(0, prompt(1, 9))
    rig.plan()
    rig.answer(MISS)
    rig.run()
    while rig.tier_calls:
        rig.answer()
    rig.submit(1, prompt(1, 21))
    rig.plan()
    rig.scheduler.cache.host.now_s = 100  # the two pages that it has are due to be written again
    assert [rig.answer().action, rig.answer().action] == [StoreAction.FIND, StoreAction.PUT]
    assert shapes(rig.step()) == [(8, 13)]

"""Which scheduler gets a request, and what follows it there."""

from collections import Counter
from random import Random

import pytest

from baton.config.server_args import ServerArgs
from baton.core.config import SchedulerConfig
from baton.core.coordinator import Coordinator
from baton.core.engine_core import OTHER_WEIGHTS, EngineCore, RankTotals
from baton.core.handoff.events import LinkDown, LinkUp, Received, Send
from baton.core.handoff.protocol import Ask, Cancel, Pulled, Want
from baton.core.messages import Abort, FinishReason, Prefill, SamplingParams, Submit, Suspend, Weights
from baton.core.placement import PrefixAffinity
from baton.core.tokens import packed
from unit.core.rig import DECODE, Rig, prompt

CONFIG = SchedulerConfig(10_000, 1 << 20, 10_000, max_running=4, dp_ranks=6)
IDLE = RankTotals(4, 0.0, 10_000)


@pytest.fixture
def coordinator():
    coordinator = Coordinator(Rig().layout, CONFIG, 6, [range(2), range(2, 4), range(4, 6)])
    coordinator.route(LinkUp(DECODE, incoming=True))
    return coordinator


def submit(id, length=10, **options):
    return Submit(id, prompt(id, length), SamplingParams(1), **options)


def to(coordinator, event):
    (scheduler,) = coordinator.route(event)
    return scheduler


def want(lease, room, dp_rank=None):
    return Received(DECODE, Want(lease, room, prompt(room, 10), "", (0,), dp_rank))


def test_a_burst_is_spread_before_any_scheduler_has_reported(coordinator):
    assert Counter(to(coordinator, submit(id)) for id in range(24)) == {0: 8, 1: 8, 2: 8}


def test_a_report_does_not_hide_the_requests_that_are_still_on_their_way(coordinator):
    for id in range(4):
        coordinator.route(submit(id, dp_rank=0))
    coordinator.note_totals(0, [IDLE, IDLE], 0)
    assert to(coordinator, submit(9)) != 0
    coordinator.note_totals(0, [IDLE, IDLE], 4)
    assert to(coordinator, submit(10)) == 0


@pytest.mark.parametrize("full", [IDLE._replace(free_rows=0), IDLE._replace(spare_blocks=1)])
def test_room_counts_before_load(coordinator, full):
    for scheduler, totals in enumerate([full, IDLE._replace(cost=1e6), full]):
        coordinator.note_totals(scheduler, [totals] * 2, 0)
    assert to(coordinator, submit(1, 50)) == 1


def test_a_node_is_as_good_as_its_best_rank(coordinator):
    for scheduler, costs in enumerate([(50, 50), (1e6, 0), (50, 50)]):
        coordinator.note_totals(scheduler, [IDLE._replace(cost=cost) for cost in costs], 0)
    assert to(coordinator, submit(1)) == 1


def test_a_prefix_draws_requests_and_asks_of_the_same_salt(coordinator):
    coordinator.route(submit(1, 600, dp_rank=4))
    coordinator.note_totals(2, [IDLE._replace(cost=100)] * 2, 1)
    longer = prompt(1, 700)
    assert to(coordinator, Submit(2, longer, SamplingParams(1), cache_salt="another")) != 2
    assert to(coordinator, Received(DECODE, Ask(0, longer, "", 0, 4, Weights()))) == 2
    assert to(coordinator, Submit(3, longer, SamplingParams(1))) == 2


def test_affinity_never_overestimates_and_keeps_only_what_the_caches_could():
    rng, affinity, given = Random(0), PrefixAffinity(16, 20_000), []
    for _ in range(300):
        stem = rng.choice(given[-5:])[0] if given and rng.random() < 0.7 else []
        tokens = stem[: rng.randint(0, len(stem))] + rng.choices(range(1000), k=rng.randint(1, 900))
        prefixes = affinity.prefixes(packed(tokens), "")
        for scheduler, length in affinity.holders(prefixes).items():
            assert any(own == scheduler and other[:length] == tokens[:length] for other, own in given)
        affinity.add(prefixes, scheduler := rng.randrange(4))
        given.append((tokens, scheduler))
        assert affinity.holders(prefixes).get(scheduler, 0) >= min(len(tokens) // 2 - 8, len(tokens) - 256)
    assert not affinity.holders(affinity.prefixes(packed([*given[0][0], 0]), "")).get(given[0][1], 0) > 256


def test_a_room_leads_to_its_scheduler_until_its_tombstone_has_gone(coordinator):
    assert to(coordinator, Prefill(1, prompt(7, 10), 7, dp_rank=5)) == 2
    coordinator.note_ended([1])
    assert to(coordinator, want(0, 7, dp_rank=0)) == 2 == to(coordinator, Received(DECODE, Pulled(0, 1)))
    coordinator.route(LinkDown(DECODE, "peer_lost", ""))
    coordinator.tick(CONFIG.tombstone_s - 1)
    assert to(coordinator, Prefill(2, prompt(7, 10), 7, dp_rank=0)) == 2
    coordinator.note_ended([2])
    coordinator.tick(2 * CONFIG.tombstone_s)
    assert to(coordinator, Prefill(3, prompt(7, 10), 7, dp_rank=0)) == 0


def test_aborts_and_a_migration_follow_their_request(coordinator):
    coordinator.route(submit(1, dp_rank=3, n=2))
    assert to(coordinator, Suspend(1, 0, 99)) == 1
    coordinator.note_ended([1])
    assert to(coordinator, Abort(1)) == 1
    coordinator.note_ended([1])
    assert coordinator.route(Abort(1)) == () and to(coordinator, want(0, 99)) == 1


def test_only_a_pulled_that_may_have_crossed_our_cancel_is_let_pass(coordinator):
    coordinator.route(want(5, 7, dp_rank=2))
    coordinator.note_sent(Send(DECODE, Cancel(5, 7, "new weights")))
    assert coordinator.route(Received(DECODE, Pulled(5, 1))) == ()
    assert to(coordinator, Received(DECODE, Pulled(6, 1))) == 0


def test_a_stream_that_an_update_has_overtaken_does_not_go_on():
    core = EngineCore(Rig().layout, CONFIG)
    core.handle(submit(1, n=2, weights=Weights("older")))
    assert [(o.finish.reason, o.finish.message) for o in core.take_outputs()] == [
        (FinishReason.ERROR, OTHER_WEIGHTS)
    ] * 2
    assert not core.is_busy and core.plan() is None


@pytest.mark.parametrize(
    ("flags", "shares"),
    [
        ({"tp_size": 8, "attn_dp_size": 8}, {0: range(8)}),
        ({"tp_size": 16, "nnodes": 2}, {0: range(1)}),
        ({"tp_size": 16, "attn_dp_size": 4, "nnodes": 2}, {0: range(2), 1: range(2, 4)}),
        ({"tp_size": 4, "attn_dp_size": 2, "pp_size": 2, "nnodes": 4}, {0: range(1), 1: range(1, 2)}),
        ({"tp_size": 2, "dp_size": 2, "nnodes": 4}, {0: range(1), 2: range(1, 2)}),
    ],
)
def test_a_dp_rank_is_scheduled_on_the_node_of_its_first_rank(flags, shares):
    args = ServerArgs(model_path="any", dist_init_addr="a:1", **flags)
    assert args.schedulers == shares
    for rank in args.topology.rank_infos:
        assert rank.rank in args.topology.members(rank.dp_rank)


@pytest.mark.parametrize("shared", [0, 3, 256, 1030])
def test_a_stream_is_found_among_others_with_its_system_prompt(coordinator, shared):
    prompts = [prompt(0, shared) + prompt(id, 1 + 37 * id % 300) for id in range(1, 31)]
    places = [to(coordinator, Submit(id, own, SamplingParams(900))) for id, own in enumerate(prompts)]
    assert len(set(places)) == 3
    for id, (own, place) in enumerate(zip(prompts, places, strict=True)):
        stream = own + prompt(99, 29 * id)
        assert to(coordinator, Received(DECODE, Ask(id, stream, "", 0, 4, Weights(), len(stream)))) == place

"""Which DP rank gets a request, and what ranks in lockstep run together."""

import json
from collections import Counter

import pytest

from baton.core.config import SchedulerConfig
from baton.core.cost_model import prefill_cost, tokens_within
from baton.core.data_parallel import DataParallelController
from baton.core.handoff.events import LinkUp, Received
from baton.core.handoff.protocol import Cancel, Offer, Want
from baton.core.messages import Prefill, SamplingParams, Submit
from baton.core.plan import StepResult
from baton.models.config import read_config
from baton.models.mixers import attention_tokens
from support.published import DEEPSEEK_V3_1
from unit.core.rig import DECODE, SAMPLED, Rig, prompt, shapes


def worker(in_lockstep=1, dp_ranks=3, **settings):
    core = DataParallelController(
        Rig().layout, SchedulerConfig(256, 10_000, 200, dp_ranks=dp_ranks, **settings), in_lockstep
    )
    core.handle(LinkUp(DECODE, incoming=True))
    return core


def submit(id, tokens, new_tokens=1, **options):
    return Submit(id, tokens, SamplingParams(new_tokens), **options)


def want(room, tokens, dp_rank=None):
    return Received(DECODE, Want(room, room, tokens, "", (0,), dp_rank))


def place(core, event):
    """The rank that takes it as a new request, if any does."""
    before = [rank.load().waiting for rank in core.ranks]
    core.handle(event)
    return next((rank.dp_rank for rank in core.ranks if rank.load().waiting > before[rank.dp_rank]), None)


def process_result(core, step):
    samples = {dp_rank: sum(span.samples for span in plan.spans) for dp_rank, plan in step.items()}
    core.process_result(
        {dp_rank: StepResult([(SAMPLED,)] * count, [b""] * count) for dp_rank, count in samples.items()}
    )


def run(core):
    while (step := core.plan()) is not None:
        process_result(core, step)


def sent(core, kind):
    return [effect.message for effect in core.take_outbox().effects if isinstance(effect.message, kind)]


def test_requests_are_placed_by_tokens_and_not_by_count():
    core = worker(dp_ranks=2)
    assert [place(core, submit(n, prompt(n, length))) for n, length in enumerate([50, 20, 20, 20, 5])] == [
        0,
        1,
        1,
        1,
        0,
    ]


def test_attention_makes_one_long_prompt_weigh_more_than_as_many_tokens_in_short_ones():
    for scale, lighter in ((1e6, 0), (20, 1)):
        core = worker(dp_ranks=2, attention_tokens=scale)
        for room, (length, dp_rank) in enumerate([(50, 0), (20, 1), (20, 1), (20, 1)]):
            core.handle(Prefill(room, prompt(room, length), room, dp_rank=dp_rank))
        assert place(core, Prefill(9, prompt(9, 10), 9)) == lighter


def test_decoding_requests_count_by_their_context():
    core = worker(dp_ranks=2, depth=1)
    core.handle(submit(1, prompt(1, 40), 9, dp_rank=0))
    core.handle(submit(2, prompt(2, 10), 9, dp_rank=1))
    for step in list(iter(core.plan, None)):
        process_result(core, step)
    assert place(core, submit(3, prompt(3, 10))) == 1


def test_a_replica_is_not_idle_while_its_prompt_is_on_the_device():
    core, taken = worker(), []
    for room in range(3):
        taken.append(place(core, Prefill(room, prompt(room, 30), room)))
        assert core.plan() is not None
    assert taken == [0, 1, 2]


def test_a_cached_prefix_draws_a_request_unless_its_rank_has_more_to_do_than_that_saves():
    core = worker()
    core.handle(submit(1, prompt(1, 41), dp_rank=2))
    run(core)
    core.take_outputs()
    assert place(core, submit(2, prompt(1, 45), cache_salt="another")) == 0
    assert place(core, submit(3, prompt(1, 45))) == 2
    core.handle(submit(4, prompt(4, 60), dp_rank=2))
    assert place(core, submit(5, prompt(1, 45))) == 1


@pytest.mark.parametrize(
    "event", [submit(2, prompt(2, 9), dp_rank=1), Prefill(2, prompt(2, 9), 2, dp_rank=1), want(2, prompt(2, 9), 1)]
)
def test_a_named_rank_is_honoured_however_busy(event):
    core = worker()
    core.handle(submit(1, prompt(1, 90), dp_rank=1))
    assert place(core, event) == 1


def test_a_want_that_names_no_such_rank_is_refused():
    core = worker()
    assert place(core, want(1, prompt(1, 9), 3)) is None
    assert ["3 DP ranks" in cancel.reason for cancel in sent(core, Cancel)] == [True]


@pytest.mark.parametrize("named", [None, 0])
def test_a_want_finds_the_rank_of_its_optimistic_prefill(named):
    core = worker()
    core.handle(Prefill(1, prompt(1, 30), room=7, dp_rank=2))
    core.handle(want(7, prompt(1, 30), named))
    run(core)
    assert [offer.dp_rank for offer in sent(core, Offer)] == [2]
    assert [rank.counters().prefill_tokens for rank in core.ranks] == [0, 0, 29]


def test_a_late_optimistic_prefill_finds_the_rank_of_its_want():
    core = worker()
    core.handle(want(7, prompt(1, 30), 1))
    core.handle(Prefill(1, prompt(1, 30), room=7, dp_rank=2))
    run(core)
    assert [rank.counters().prefill_tokens for rank in core.ranks] == [0, 29, 0]
    assert [output.id for output in core.take_outputs()] == [1]


@pytest.mark.parametrize("cancel_comes_first", [True, False])
def test_a_cancel_calls_off_an_optimistic_prefill_on_any_rank(cancel_comes_first):
    core, events = worker(), [Prefill(1, prompt(1, 30), room=7, dp_rank=2), Received(DECODE, Cancel(0, 7, "aborted"))]
    for event in reversed(events) if cancel_comes_first else events:
        core.handle(event)
    assert core.plan() is None and [output.id for output in core.take_outputs()] == [1] and not core.is_busy


def test_a_room_that_is_used_again_is_not_tied_to_its_last_rank():
    core = worker()
    core.handle(Received(DECODE, Cancel(0, 7, "aborted")))
    assert place(core, want(7, prompt(1, 30), 2)) == 2


def test_replicas_step_alone_and_ranks_in_lockstep_with_their_own_group():
    for in_lockstep, expected in ((1, {2: [(0, 9)]}), (2, {2: [(0, 9)], 3: []})):
        core = worker(in_lockstep, dp_ranks=4)
        core.handle(submit(1, prompt(1, 9), dp_rank=2))
        assert {dp_rank: shapes(plan) for dp_rank, plan in core.plan().items()} == expected


def test_ranks_in_lockstep_run_equal_costs_and_so_fewer_tokens_of_a_long_prompt():
    core = worker(2, dp_ranks=2, chunk_tokens=32, attention_tokens=32)
    core.handle(submit(0, prompt(0, 190), dp_rank=0))
    for id in range(1, 12):
        core.handle(submit(id, prompt(id, 32), dp_rank=1))
    for _ in range(8):
        process_result(core, step := core.plan())
        config = core.ranks[0].scheduler.config
        long, short = (sum(prefill_cost(span.start, span.end, config) for span in plan.spans) for plan in step.values())
        assert long == pytest.approx(short, rel=0.15)
    assert step[0].dp_metadata.tokens[0] < step[0].dp_metadata.tokens[1] / 2


@pytest.mark.parametrize(("start", "cost_budget"), [(0, 0.5), (0, 100), (5000, 100), (100_000, 4096)])
def test_what_is_affordable_is_the_fewest_tokens_that_use_up_the_allowance(start, cost_budget):
    config = SchedulerConfig(1, 1, 1, attention_tokens=6000)
    end = start + tokens_within(start, cost_budget, config)
    assert prefill_cost(start, end - 1, config) < cost_budget <= prefill_cost(start, end, config)


def test_the_cost_of_latent_attention_follows_from_the_weights_that_a_tokens_own_rank_uses(tmp_path):
    """In DeepSeek-V3.1 those are 187.1 M a layer in attention, 396.4 M in a dense MLP and 44.0 M in a shared expert."""
    (tmp_path / "config.json").write_text(json.dumps(DEEPSEEK_V3_1))
    weights = 61 * 187.1e6 + 3 * 396.4e6 + 58 * 44.0e6
    assert attention_tokens(read_config(tmp_path)) == pytest.approx(weights / (61 * 128 * 320), rel=1e-3)


def test_placement_counts_free_rows():
    core = worker(dp_ranks=2, max_running=8)
    core.handle(submit(0, prompt(0, 190)))
    assert Counter(place(core, submit(id, prompt(id, 3))) for id in range(1, 16)) == {0: 7, 1: 8}


def test_placement_counts_free_blocks():
    core = DataParallelController(Rig().layout, SchedulerConfig(50, 10_000, 200, dp_ranks=2))
    core.handle(submit(0, prompt(0, 3), 190, dp_rank=0))
    core.handle(submit(1, prompt(1, 60), dp_rank=1))
    assert place(core, submit(2, prompt(2, 40))) == 1


def test_the_gap_between_tokens_of_a_diffusion_model_counts_all_passes_of_a_block():
    config = SchedulerConfig(400, 1000, 1000, depth=1, block_tokens=4)
    worker = DataParallelController(Rig().layout, config, 1)
    worker.handle(Submit(0, prompt(0, 1), SamplingParams(900)))
    for step in range(1, 200):  # each block takes one pass, and one more for its KV cache
        (plan,) = worker.plan().values()
        worker.tick(step * 0.01)
        blocks = [(1,) * 4] * plan.spans[0].samples
        worker.process_result({0: StepResult(blocks, [b""] * len(blocks))})
    assert worker.ranks[0].times.gap_s == pytest.approx(0.005, rel=0.15)

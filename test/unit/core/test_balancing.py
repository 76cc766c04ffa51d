"""The balancing policy, and the chunks that keep a stream's target."""

import math
import random
from collections import deque
from itertools import pairwise

import pytest
from msgspec.structs import replace

from baton.core.balancing import Admission, Demand, Estimator, Option, Placement, RolePolicy, Work, place
from baton.core.config import SchedulerConfig, Targets
from baton.core.data_parallel import DataParallelController
from baton.core.messages import Load, SamplingParams, Submit
from baton.core.plan import StepResult
from baton.core.step_times import StepTimes
from baton.core.tokens import packed
from unit.core.rig import Rig

TARGETS = Targets(2.0, 0.05)
IDLE = Load(dp_ranks=1, total_tokens=100_000, max_streams=100, cost_per_s=10_000)
DECODING = replace(IDLE, running=10, replies=10, used_tokens=10_000, gap_s=0.02, least_gap_s=0.01)
FULL = replace(DECODING, used_tokens=100_000, waiting_tokens=50_000)


def estimator(load, is_prefill=False):
    own = Estimator(TARGETS, math.inf, load, 0)
    own.is_prefill = is_prefill
    return own


def placed(prefill, decode, tokens=1000):
    options = {"P": Option(estimator(prefill, True), tokens, tokens), "D": Option(estimator(decode), tokens, tokens)}
    return place(options, TARGETS, "PD", lambda decoder: "P", min)


@pytest.mark.parametrize(
    ("prefill", "decode", "decoder", "computer", "is_late"),
    [
        (IDLE, DECODING, "D", "P", False),
        (replace(IDLE, backlog=2000), IDLE, "D", "P", False),
        (replace(IDLE, backlog=10_000), DECODING, "D", None, False),
        (replace(IDLE, backlog=10_000), replace(DECODING, backlog=10_000), "D", "P", False),
        (IDLE, FULL, "P", None, False),
        (IDLE, replace(DECODING, max_streams=7), "P", None, False),
        (IDLE, replace(DECODING, replies=150), "P", None, False),
        (replace(IDLE, backlog=30_000), replace(DECODING, backlog=30_000), "D", "P", True),
        (replace(IDLE, backlog=30_000), FULL, "D", None, True),
    ],
    ids=["quiet", "short wait", "long wait", "both wait", "no memory", "too slow", "no row", "overload", "all full"],
)
def test_a_request_spills_only_to_come_sooner(prefill, decode, decoder, computer, is_late):
    placement = placed(prefill, decode)
    assert (placement.decode, placement.prefill, placement.is_spill) == (decoder, computer, computer is None)
    assert (Admission(TARGETS.ttft_s).late_s(placement) > 0) == is_late


@pytest.mark.parametrize(
    ("prefill", "decode", "tokens"),
    [
        (IDLE, IDLE, 90_000),
        (replace(IDLE, cost_per_s=0, backlog=1e6), replace(IDLE, cost_per_s=0), 1000),
        (replace(IDLE, backlog=1e6), replace(DECODING, gap_s=0.21, least_gap_s=0.2), 100),
    ],
    ids=["too long for the target", "nothing timed", "a lone stream misses the target"],
)
def test_what_no_refusal_would_help_is_served(prefill, decode, tokens):
    assert Admission(TARGETS.ttft_s).late_s(placed(prefill, decode, tokens)) <= 0


def test_a_burst_of_short_replies_waits_for_rows_and_is_not_refused():
    waits_s = []
    for max_new_tokens in (4, 1000):
        own = estimator(replace(IDLE, least_gap_s=0.02))
        for request in range(600):
            own.expect(request, Work(0, 10, 1, max_new_tokens), 0)
        waits_s.append(own.room_s(10))
    assert waits_s[0] < TARGETS.ttft_s / 2 < TARGETS.ttft_s < waits_s[1]


def test_a_long_prompt_is_served_between_streams_where_there_is_no_prefill_worker():
    placement = place({"D": Option(estimator(DECODING), 30_000, 30_000)}, TARGETS, "D", lambda decoder: "", min)
    assert placement.first_token_s > 5 and Admission(TARGETS.ttft_s).late_s(placement) <= 0


@pytest.mark.parametrize("stalled", [0, 5])
def test_one_stalled_step_does_not_spoil_the_speed_of_prefill(stalled):
    times = StepTimes()
    for step, cost in enumerate([300] * (stalled + 1) + [100]):
        times.observe_prefill(3 if step == stalled else 0.01 + cost * 1e-4, cost, 8192, has_streams=False)
    assert times.cost_per_s > 4000


def test_prompts_go_on_in_fewer_steps_if_a_chunks_overhead_exceeds_the_slack():
    times, done, spent_s = StepTimes(), 0, 0
    for _ in range(300):
        times.note_plan(bool(budget := times.prompt_budget(0.02)))
        spent_s += (seconds := 0.0125 + (budget and 0.008 + budget * 7e-5))
        times.observe_prefill(seconds, budget, budget, True) if budget else times.observe_decode(seconds, 1, 1)
        done += budget
    assert done > 300 * 15 and spent_s < 300 * 0.02


def test_a_burst_counts_until_a_report_does():
    own = estimator(IDLE)
    for request in (1, 2, 2, 3):
        own.expect(request, Work(cost=10_000), now_s=request)
    waits_s = []
    for reported_s in (1.01, 2.5, 4):
        own.update(IDLE, reported_s)
        waits_s.append(own.prefill_s(0))
    assert waits_s == [3, 1, 0]


def test_the_margin_follows_the_errors_of_predictions():
    admission, rng = Admission(10), random.Random(0)

    def longest_admitted_s():
        return -admission.late_s(Placement("D", "P", 0, 0))

    for spread_s, expected_s in ((4, 10 - 0.97 * 4), (1, 10 - 0.97), (100, 5)):
        for _ in range(3000):
            admission.observe(1, 1 + rng.uniform(0, spread_s))
        assert longest_admitted_s() == pytest.approx(expected_s, abs=0.35)


@pytest.mark.parametrize("dp_ranks", [1, 4])
def test_demand_is_the_workers_that_the_work_would_fill(dp_ranks):
    """A quarter of the memory: full batches would take 10 + 4 * 5 ms, and make twice the tokens in a second."""
    load = replace(DECODING, used_tokens=21_250, dp_ranks=dp_ranks, gap_s=0.015 * dp_ranks, least_gap_s=0.01 * dp_ranks)
    own = estimator(load)
    for now_s in range(1, 100):
        own.update(replace(load, prefill_busy_s=0.2 * now_s * dp_ranks, decode_busy_s=0.8 * now_s * dp_ranks), now_s)
        own.measure(now_s)
    assert own.demand == pytest.approx((0.2, 0.4), rel=1e-3)
    demand = Demand.total([own.demand] * 10)
    assert [demand.needed_workers(*case) for case in ((10, 1), (7, 0.6), (10, 0.95))] == [8, 13, 11]
    assert Demand().needed_workers(10, 1) == 1


def follow(demand_at, seconds, prefills=8, workers=16):
    policy, history = RolePolicy(), [prefills]
    for now_s in range(seconds):
        history.append(history[-1] + policy.decide(now_s, history[-1], workers, demand_at(now_s)))
    return history


@pytest.mark.parametrize(("demand", "prefills"), [((12, 2), 13), ((2, 12), 2), ((9, 0), 15), ((0.01, 9), 0)])
def test_roles_reach_a_lasting_demand_and_stay(demand, prefills):
    history = follow(lambda _: Demand(*demand), 900)
    assert abs(history[30] - prefills) <= 1 and set(history[200:]) == {prefills}


@pytest.mark.parametrize("seed", range(5))
def test_noise_a_burst_or_a_light_load_makes_no_roles_flap(seed):
    rng = random.Random(seed)
    mean = rng.uniform(3, 13)
    noise = [rng.gauss(0, 0.7) for _ in range(360)]  # each lasts 10 s
    history = follow(lambda now_s: Demand(p := mean + noise[now_s // 10], 16 - p), 3600, round(mean))
    assert sum(before != after for before, after in pairwise(history)) <= 16  # one for each worker in an hour
    assert set(follow(lambda now_s: Demand(10, 6) if now_s in range(50, 55) else Demand(8, 8), 100)) == {8}
    assert set(follow(lambda _: Demand(rng.random(), 0.01), 100)) == {8}


def test_a_pool_of_only_prefill_workers_gets_a_decode_worker():
    history = follow(lambda _: Demand(), 40, prefills=3, workers=3)
    assert (history[20], history[-1]) == (3, 2)  # not at once, as an update in place passes through such pools


def run_steps(submits, until, in_lockstep, **settings):
    """A device whose step takes 10 ms, and 0.1 ms for each token. Returns the times of each request's tokens."""
    config = SchedulerConfig(4096, 10_000, 10_000, dp_ranks=in_lockstep, attention_tokens=1e9, **settings)
    core, now_s, steps, times_s = DataParallelController(Rig().layout, config, in_lockstep), 0.0, deque(), {}
    while until not in times_s:
        if submits and (not submits[0].id or times_s):
            core.handle(submits.pop(0))
        steps.extend(iter(core.plan, None))
        step = steps.popleft()
        now_s += 0.01 + 1e-4 * max(sum(span.length for span in plan.spans) for plan in step.values())
        core.tick(now_s)
        samples = {rank: sum(span.samples for span in plan.spans) for rank, plan in step.items()}
        core.process_result({rank: StepResult([(1,)] * count, [b""] * count) for rank, count in samples.items()})
        for output in core.take_outputs():
            times_s.setdefault(output.id, []).append(now_s)
    return times_s, core.loads()[0]


@pytest.mark.parametrize("in_lockstep", [1, 2])
@pytest.mark.parametrize(("tpot_s", "longest_gap_s", "prompt_s"), [(0.05, 0.05, 1.2), (0.001, 0.017, 3), (0, 0.9, 1)])
def test_a_prompt_takes_what_the_streams_target_leaves(in_lockstep, tpot_s, longest_gap_s, prompt_s):
    stream = Submit(0, packed([1, 2]), SamplingParams(5000), dp_rank=0, tpot_s=tpot_s)
    prompt = Submit(1, packed(range(8000)), SamplingParams(1), dp_rank=in_lockstep - 1)
    times_s, load = run_steps([stream, prompt], 1, in_lockstep)
    assert 0.4 * longest_gap_s < max(after - before for before, after in pairwise(times_s[0])) < longest_gap_s
    assert times_s[1][0] < prompt_s and load.cost_per_s == pytest.approx(10_000, rel=0.05)


def test_streams_beyond_the_target_wait_for_their_first_token():
    """Each stream adds 0.1 ms to a step, so about 76 fit 88% of 20 ms."""
    submits = [Submit(id, packed([id]), SamplingParams(100), tpot_s=0.02) for id in range(250)]
    times_s, load = run_steps(submits, 249, 1)
    done = [own for own in times_s.values() if len(own) == 100]
    assert len(done) > 100 and 0.016 < max((own[-1] - own[0]) / 99 for own in done) < 0.02
    assert load.max_streams == pytest.approx(76, abs=4)


def test_the_backlog_leaves_out_what_is_cached():
    rig = Rig()
    rig.submit(0, packed(range(41)))
    rig.run()
    rig.submit(1, packed(range(50)))
    assert rig.core.load().backlog == pytest.approx(10, rel=0.01)


def test_a_loose_target_between_tokens_does_not_make_a_short_queue_look_long():
    load = replace(FULL, backlog=1000)
    tight, loose = (Estimator(Targets(2.0, tpot_s), math.inf, load, 0).room_s(1000) for tpot_s in (0.05, 5.0))
    assert loose == pytest.approx(tight) == pytest.approx(0.51 * (256 * 0.02 + 0.1))

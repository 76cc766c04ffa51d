"""The dispatchers on real gloo ranks, against one rank that has all the experts."""

import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from baton.parallel.groups import Mesh
from baton.parallel.moe.base import GlobalTokenCounts
from baton.parallel.moe.deepep import CAP_VARIABLE, _cap_beside_normal_mode
from baton.parallel.moe.stats import FIRST_TIMED_STEPS, TIMED_STEP_PERIOD
from baton.parallel.topology import Topology
from baton.utils.errors import StartupError
from support.doubles import deep_ep
from unit.parallel import dispatch_cases as cases
from unit.parallel.dispatch_cases import LAYERS, Setup, Step, varied_steps
from unit.parallel.rank_pool import RankPool

TWO = Topology(tp=2, dp=2, ep=2)
ONE_PAIR = Topology(tp=2, ep=2)
FOUR = Topology(tp=4, dp=4, ep=4)
PAIRS = Topology(tp=4, dp=2, ep=4)
FP8 = Setup(dtype=torch.bfloat16, fp8=True, inner=128)
DEEPEP = Setup("deepep", dtype=torch.bfloat16)
DEEPEP_FP8 = replace(FP8, backend="deepep")
MODES = ("normal", "low_latency", "auto")
integration = pytest.mark.stage("integration")


@pytest.fixture(scope="module")
def ranks():
    with RankPool() as pool:
        yield pool


@pytest.mark.parametrize(
    "topology",
    [
        pytest.param(Topology(tp=4, dp=2, ep=2), id="gather between pairs"),
        pytest.param(Topology(tp=2, dp=2), id="gather", marks=integration),
        pytest.param(Topology(tp=4, dp=4, ep=2), id="gather of 4", marks=integration),
        pytest.param(ONE_PAIR, id="no dispatch"),
        pytest.param(Topology(tp=2, dp=2, ep=2, pp=2), id="all-to-all in two stages", marks=integration),
        pytest.param(FOUR, id="all-to-all of 4"),
        pytest.param(PAIRS, id="all-to-all between pairs"),
    ],
)
def test_ranks_together_give_what_one_does(ranks, topology):
    ranks.run(topology, cases.check_steps, Setup(), varied_steps(topology.dp))


def test_the_shared_expert_does_not_wait_for_a_late_rank(ranks, tmp_path):
    ranks.run(TWO, cases.combine_once_the_first_rank_has_worked, Setup(), tmp_path)


def test_a_token_goes_once_to_each_rank_that_needs_it(ranks):
    for rows, needed in ranks.run(PAIRS, cases.arrivals, Setup(), Step((21, 8))):
        assert 0 < rows == needed < 29


@pytest.mark.parametrize("setup", [FP8, Setup(dtype=torch.bfloat16, hidden=6, top_k=1)], ids=["fp8", "bf16"])
def test_narrow_dtypes_travel(ranks, setup):
    ranks.run(TWO, cases.check_steps, setup, varied_steps(2))


def test_the_first_eager_steps_are_timed_and_then_a_sample(ranks):
    steps = [Step((1, 1), padded_to=1), *[Step((1, 0))] * (FIRST_TIMED_STEPS + 2 * TIMED_STEP_PERIOD)]
    reports = ranks.run(TWO, cases.check_steps, Setup(), steps)
    assert [report.timed_dispatches for report in reports] == [(FIRST_TIMED_STEPS + 2) * LAYERS] * 2


def test_a_late_rank_shows_as_waiting_in_the_others(ranks):
    punctual, late = ranks.run(TWO, cases.report_with_delay, Setup(), 1.0, slow_to_move=False)
    assert punctual.wait_s > max(punctual.move_s, late.wait_s, late.move_s) + 0.3


def test_a_slow_dispatch_shows_as_moving(ranks):
    for report in ranks.run(TWO, cases.report_with_delay, Setup(), 1.0, slow_to_move=True):
        assert report.move_s > report.wait_s + 0.3


def test_deepep_gives_what_one_rank_does_in_fp8(ranks):
    ranks.run(TWO, cases.check_deepep, DEEPEP_FP8)


def test_ranks_meet_before_each_call_of_deepep_only_while_they_may_be_compiling(ranks):
    for starting, serving in ranks.run(TWO, cases.calls_of_a_step, DEEPEP):
        assert serving == ["low_latency_dispatch", "low_latency_combine"] * LAYERS
        assert starting == ["all_reduce", *(name for call in serving for name in ("all_reduce", call))]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"dtype": torch.float32}, "--dtype bfloat16"),
        ({"hidden": 256}, "hidden size 256.*Unsupported hidden"),
        ({"hidden": 136, "mode": "normal"}, "multiple of 32"),
        ({"hidden": 8192}, "up to 16368"),
        ({"experts": 64, "top_k": 33, "mode": "normal"}, "up to 32 experts"),
        ({"experts": 16, "top_k": 12}, "top-12 of 16.*num_topk"),
        ({"experts": 512, "mode": "normal"}, "top-3 of 512"),
        ({"experts": 9}, "num_experts % num_ranks"),
        ({"environment": {CAP_VARIABLE: "many"}}, "positive whole number"),
    ],
)
def test_what_deepep_cannot_take_stops_start_up(ranks, changes, words):
    for message in ranks.run(TWO, cases.refusal, replace(DEEPEP, **changes)):
        assert re.search(words, message) and "\n" not in message


def test_ranks_with_different_caps_stop_start_up(ranks):
    setups = [replace(DEEPEP, environment={CAP_VARIABLE: cap}) for cap in ("4", "8")]
    assert all("differs between ranks" in message for message in ranks.run(TWO, cases.refusal, *setups))


@pytest.mark.parametrize(
    ("changes", "limits"),
    [
        ({"mode": "normal"}, (None, 0)),
        ({"mode": "auto"}, (None, 2 * 128)),
        ({"decode_tokens": 301}, (2 * 152, 2 * 152)),
        ({"decode_tokens": 301, "fp8": True, "hidden": 2048}, (2 * 192, 2 * 192)),  # 3 tiles of DeepGEMM's
        ({"decode_tokens": 4000}, (2 * 510, 2 * 510)),
        ({"decode_tokens": 1200, "environment": {"NVSHMEM_QP_DEPTH": "2048"}}, (2 * 600, 2 * 600)),
        ({"decode_tokens": 64, "environment": {CAP_VARIABLE: "6"}}, (2 * 6, 2 * 6)),
        ({"environment": {CAP_VARIABLE: "511"}}, (2 * 512, 2 * 512)),  # for which NVSHMEM's queues get deeper
    ],
)
def test_the_limits_of_deepep_are_for_an_attention_group(ranks, changes, limits):
    setup = replace(DEEPEP, **{"mode": "low_latency", **changes})
    assert ranks.run(ONE_PAIR, cases.limits, setup) == [limits] * 2


@pytest.mark.parametrize("mode", MODES)
def test_deepep_gives_what_one_rank_does_in_slices(ranks, mode):
    ranks.run(ONE_PAIR, cases.check_deepep, replace(DEEPEP, mode=mode))


def test_auto_takes_low_latency_when_every_group_fits(ranks):
    setup, steps = replace(DEEPEP, environment={CAP_VARIABLE: "4"}), [Step((8, 0)), Step((1, 9)), Step((8, 8))]
    assert ranks.run(PAIRS, cases.uses_low_latency, setup, steps) == [[True, False, True]] * 4


@integration
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("topology", [PAIRS, FOUR], ids=["two pairs", "four groups"])
def test_deepep_with_a_hidden_size_that_the_library_has(ranks, topology, mode):
    ranks.run(topology, cases.check_deepep, replace(DEEPEP_FP8, mode=mode, hidden=2048))


@pytest.mark.parametrize(("sends_fp8", "step"), [(False, 1), (True, 128 // 16)])
def test_between_nodes_auto_keeps_its_buffer_under_2_gib(sends_fp8, step):
    model, nodes = SimpleNamespace(hidden_size=7168, experts=256, sends_fp8=sends_fp8), SimpleNamespace(size=16)
    caps = [_cap_beside_normal_mode(deep_ep, nodes, model, cap) for cap in (128, 256)]
    assert caps == [128, 2**31 // (4 * 256 * (2 * 7168 + 4 * 56)) // step * step]


@pytest.mark.parametrize(("size", "words"), [(1, "needs several ranks"), (2, r"cannot load deep_ep.*\[deepep\]")])
def test_deepep_needs_peers_and_its_library(monkeypatch, size, words):
    monkeypatch.setitem(sys.modules, "deep_ep", None)
    with pytest.raises(StartupError, match=words):
        DEEPEP.open(SimpleNamespace(mesh=Mesh(stage=SimpleNamespace(size=size)), device=torch.device("cpu")))


def test_one_rank_pays_nothing():
    model = cases.Model(SimpleNamespace(mesh=Mesh(), device=torch.device("cpu")), Setup())
    inputs, token_counts = model.inputs(0, Step((2,)), 0), GlobalTokenCounts((2,), torch.tensor([True, False]))
    recorder = cases.Recorder()
    with recorder:
        model.dispatcher.begin_step(token_counts)
    model.forward(inputs, token_counts, recorder)
    with recorder:
        assert model.dispatcher.end_step()() is None
    assert recorder.launches == []

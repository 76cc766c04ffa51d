"""The dispatchers on real gloo ranks, against one rank that has all the experts."""

from types import SimpleNamespace

import pytest
import torch

from baton.parallel.dispatch import Traffic
from baton.parallel.dispatchers.meter import FIRST_TIMED_STEPS, TIMED_STEP_PERIOD
from baton.parallel.mesh import Mesh
from baton.parallel.topology import Topology
from unit.parallel import dispatch_cases as cases
from unit.parallel.dispatch_cases import LAYERS, Setup, Step
from unit.parallel.rank_pool import RankPool

TWO = Topology(tp=2, dp=2, ep=2)
FOUR = Topology(tp=4, dp=4, ep=4)
PAIRS = Topology(tp=4, dp=2, ep=4)
FP8 = Setup(dtype=torch.bfloat16, fp8=True, inner=128)


@pytest.fixture(scope="module")
def ranks():
    with RankPool() as pool:
        yield pool


def varied_steps(groups):
    """Uneven groups, empty ones, ranks that get nothing, and graphs whose padding changes."""
    return [
        Step((7, 2, 0, 5)[:groups]),
        Step((0, 1, 0, 0)[-groups:]),
        Step((1, 0, 0, 0)[:groups]),
        Step((0,) * groups),
        Step((3, 6, 1, 1)[:groups], among=3),
        Step((4, 1, 0, 2)[:groups], padded_to=4),
        Step((0, 3, 4, 4)[:groups], padded_to=4),
        Step((1, 0, 1, 0)[:groups], padded_to=1),
        Step((2, 9, 3, 4)[:groups]),
    ]


@pytest.mark.parametrize(
    "topology",
    [
        pytest.param(Topology(tp=2, ep=2), id="no dispatch"),
        pytest.param(Topology(tp=2, dp=2), id="gather"),
        pytest.param(Topology(tp=4, dp=2, ep=2), id="gather between pairs"),
        pytest.param(Topology(tp=4, dp=4, ep=2), id="gather of 4"),
        pytest.param(Topology(tp=2, dp=2, ep=2, pp=2), id="all-to-all in two stages"),
        pytest.param(PAIRS, id="all-to-all between pairs"),
        pytest.param(FOUR, id="all-to-all of 4"),
    ],
)
def test_ranks_together_give_what_one_does(ranks, topology):
    ranks.run(topology, cases.check_steps, Setup(), varied_steps(topology.dp))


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


def test_a_slow_exchange_shows_as_moving(ranks):
    for report in ranks.run(TWO, cases.report_with_delay, Setup(), 1.0, slow_to_move=True):
        assert report.move_s > report.wait_s + 0.3


def test_one_rank_pays_nothing():
    model = cases.Model(SimpleNamespace(mesh=Mesh(), device=torch.device("cpu")), Setup())
    inputs, traffic = model.inputs(0, Step((2,)), 0), Traffic((2,), torch.tensor([True, False]))
    recorder = cases.Recorder()
    with recorder:
        model.dispatcher.begin_step(traffic)
    model.forward(inputs, traffic, recorder)
    with recorder:
        assert model.dispatcher.end_step()() is None
    assert recorder.launches == []

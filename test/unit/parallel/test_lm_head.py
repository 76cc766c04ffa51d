"""The LM head on gloo ranks under DP attention, against the whole weight."""

import pytest

from baton.parallel.topology import Topology
from unit.parallel.lm_head_cases import weight_rows_read
from unit.parallel.rank_pool import RankPool

TWO = Topology(tp=2, dp=2)
integration = pytest.mark.stage("integration")


@pytest.fixture(scope="module")
def ranks():
    with RankPool() as pool:
        yield pool


@pytest.mark.parametrize(
    ("topology", "vocabulary", "rows"),
    [
        (TWO, 96, 48),
        (TWO, 97, 49),
        pytest.param(Topology(tp=4, dp=2), 97, 25, marks=integration),
        pytest.param(Topology(tp=4, dp=4), 97, 25, marks=integration),
        pytest.param(Topology(tp=2, dp=2, replicas=2), 97, 49, marks=integration),
    ],
    ids=str,
)
def test_in_lockstep_each_rank_reads_only_its_slice(ranks, topology, vocabulary, rows):
    assert ranks.run(topology, weight_rows_read, vocabulary, 2, True) == [rows] * topology.ranks


@pytest.mark.parametrize(("tokens", "in_lockstep"), [(3, True), (1, False)])
def test_a_large_batch_and_a_step_of_one_group_read_the_whole_head(ranks, tokens, in_lockstep):
    assert ranks.run(TWO, weight_rows_read, 97, tokens, in_lockstep) == [97, 97]

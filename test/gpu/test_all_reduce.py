"""All-reduces over symmetric memory, between two GPUs. The simulated ones have a double of torch's compiled half."""

import pytest

from baton.parallel.symmetric_memory import have_nvlink
from baton.parallel.topology import Topology
from support.stages import missing
from unit.parallel.rank_pool import RankPool
from unit.selection.all_reduce_cases import choose_on_gpus, replay_both_kernels


@pytest.mark.parametrize(
    ("is_simulated", "calls"),
    [
        pytest.param(False, 32, marks=pytest.mark.stage("2-gpu")),
        pytest.param(True, 2, marks=pytest.mark.stage("sim-gpu")),
    ],
)
def test_symmetric_memory_passes_its_checks_and_replays_in_graphs(is_simulated, calls, request, tmp_path, monkeypatch):
    if is_simulated:
        for name, value in request.getfixturevalue("new_host")(gpus=2, compares=True).environment().items():
            monkeypatch.setenv(name, value)
    elif not have_nvlink([0, 1]):
        missing("needs NVLink between the first two GPUs")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with RankPool("cuda", "nccl") as ranks:
        first, second = ranks.run(Topology(tp=2), choose_on_gpus)
        assert first == second and first["all_reduce"].implementation == "symmetric_memory" and len(first) > 1
        assert not any(choice.rejected for choice in first.values())
        for size_bytes in (16, 14_336, (1 << 20) + 16):
            ranks.run(Topology(tp=2), replay_both_kernels, size_bytes, calls)

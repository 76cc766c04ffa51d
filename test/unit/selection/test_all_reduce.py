"""The selection of all-reduces on gloo ranks, with a double of symmetric memory's compiled half."""

from types import SimpleNamespace

import pytest
import torch

from baton.config.server_args import ServerArgs
from baton.parallel.groups import Mesh
from baton.parallel.topology import ParallelRank, Topology
from baton.selection.all_reduce import choose_all_reduce
from baton.utils.errors import StartupError
from unit.parallel.rank_pool import RankPool
from unit.selection.all_reduce_cases import KIB, SUMMED_BYTES, WINNERS, Start, start_and_sum, terms_of

PAIR = Topology(tp=2)
BOTH = 0, 1
FAST = ["one_shot"] * 2 + ["two_shot"] * 2 + ["nccl"] * 3  # what runs for each of `SUMMED_BYTES`
ONLY_NCCL = ["nccl"] * len(SUMMED_BYTES)
integration = pytest.mark.stage("integration")


@pytest.fixture(scope="module")
def ranks():
    with RankPool() as pool:
        yield pool


def agreed(ranks, start, topology=PAIR):
    """What a start gave, once it is seen that every rank has chosen and run the same, and has the same right sums."""
    first, *others = ranks.run(topology, start_and_sum, start)
    for other in others:
        assert (other.choices, other.timed, other.ran, other.sums) == (
            first.choices,
            first.timed,
            first.ran,
            first.sums,
        )
    for size_bytes, found in zip(SUMMED_BYTES, first.sums, strict=True):
        expected = terms_of(topology.attention_ranks, size_bytes).float().sum(0)
        torch.testing.assert_close(torch.tensor(found), expected, atol=0.06, rtol=0)
    return first


def test_each_size_runs_what_the_first_rank_timed_fastest(ranks, tmp_path):
    result = agreed(ranks, Start(tmp_path))
    assert result.ran == FAST and not any(choice.rejected for choice in result.choices.values())
    shown = {f"all_reduce_at_{kib}_kib": winner for kib, winner in zip(KIB, WINNERS, strict=True)}
    shown["all_reduce"] = "symmetric_memory"
    assert {name: choice.implementation for name, choice in result.choices.items()} == shown


def test_a_warm_start_checks_and_times_nothing(ranks, tmp_path):
    agreed(ranks, Start(tmp_path))
    warm = agreed(ranks, Start(tmp_path))
    assert warm.ran == FAST and [call for call, _ in warm.at_start] == ["allocate", "rendezvous"]


def test_all_check_again_what_one_rank_has_forgotten(ranks, tmp_path):
    agreed(ranks, Start(tmp_path))
    result = agreed(ranks, Start(tmp_path, forgetful=(1,)))
    assert result.ran == FAST and not result.timed and set(WINNERS) < {call for call, _ in result.at_start}


def test_none_times_if_one_has_no_time_and_the_next_start_does(ranks, tmp_path):
    hurried = agreed(ranks, Start(tmp_path, without_time=(1,)))
    assert hurried.ran == ONLY_NCCL and not hurried.timed
    assert agreed(ranks, Start(tmp_path)).ran == FAST


def test_ranks_wait_until_all_have_the_timing_lock(ranks, tmp_path):
    result = agreed(ranks, Start(tmp_path, locked_out={0: 1, 1: 3}))
    assert result.ran == FAST and len(result.timed) == len(KIB) * len(WINNERS)


@pytest.mark.parametrize("call", ["allocate", "rendezvous"])
def test_a_set_up_that_fails_on_one_rank_gives_way_on_all(ranks, tmp_path, call):
    for result in ranks.run(PAIR, start_and_sum, Start(tmp_path, {call: ("raises", (1,))})):
        assert result.ran == ONLY_NCCL and list(result.choices) == ["all_reduce"]
        assert list(result.choices["all_reduce"].rejected) == ["symmetric_memory"]
    assert agreed(ranks, Start(tmp_path)).ran == FAST  # it is not remembered


@pytest.mark.parametrize(
    ("fault", "where", "reason", "is_remembered"),
    [
        ("raises", BOTH, "CUDA driver error", False),
        ("drops the last vector", BOTH, "differs from the reference", True),
        ("drops the last vector", (1,), "differ between the ranks", True),
        ("rounds otherwise", (1,), "differ between the ranks", True),
    ],
)
def test_a_bad_kernel_gives_way_on_all_ranks(ranks, tmp_path, fault, where, reason, is_remembered):
    result = agreed(ranks, Start(tmp_path, {"one_shot": (fault, where)}))
    assert result.ran == ["two_shot"] * 4 + ["nccl"] * 3
    assert reason in result.choices["all_reduce_at_1_kib"].rejected["one_shot"]
    later = ranks.run(PAIR, start_and_sum, Start(tmp_path, forgetful=(1,)))
    assert [each.ran for each in later] == [result.ran if is_remembered else FAST] * 2


def test_symmetric_memory_does_not_give_way_if_the_user_named_it(ranks, tmp_path):
    for error in ranks.run(PAIR, start_and_sum, Start(tmp_path, {"allocate": ("raises", BOTH)}, flag="--named")):
        assert "--named fails in all_reduce: RuntimeError: CUDA driver error" in error


@integration
def test_a_kernel_that_hangs_ends_the_rank_and_the_next_start_leaves_it_out(ranks, tmp_path):
    with pytest.raises(EOFError):
        ranks.run(PAIR, start_and_sum, Start(tmp_path, {"two_shot": ("spins", BOTH)}, hung_after_s=3))
    for result in ranks.run(PAIR, start_and_sum, Start(tmp_path)):
        assert result.ran == ONLY_NCCL and not result.at_start
        assert "it hung" in result.choices["all_reduce"].rejected["symmetric_memory"]


@integration
@pytest.mark.parametrize("topology", [Topology(tp=4), Topology(tp=4, dp=2), Topology(tp=2, pp=2)], ids=str)
def test_all_groups_take_one_answer(ranks, tmp_path, topology):
    assert agreed(ranks, Start(tmp_path / "good"), topology).ran == FAST
    result = agreed(
        ranks, Start(tmp_path / "bad", {"two_shot": ("raises", range(4 - topology.attention_ranks, 4))}), topology
    )
    assert result.ran == ["one_shot"] * 4 + ["nccl"] * 3


@pytest.fixture
def choose(monkeypatch):
    """Says whether the last rank would go on to tune. NVLink joins the first four GPUs, and the rest in pairs."""
    links = [[max(a, b) < 4 or a // 2 == b // 2 for b in range(8)] for a in range(8)]
    monkeypatch.setattr("torch._C._distributed_c10d._detect_dma_connectivity", lambda *_: SimpleNamespace(matrix=links))
    monkeypatch.setattr("baton.selection.all_reduce.tune_all_reduce", lambda *_: tuned.append(True))
    tuned = []

    def choose(dtype=torch.bfloat16, is_nvidia=True, **flags):
        args = ServerArgs(model_path="any", dist_init_addr="first:1", **{"tp_size": 2} | flags)
        rank_info = ParallelRank(args.topology, args.topology.ranks - 1)
        group = SimpleNamespace(rank=rank_info.shard.index, size=rank_info.shard.count)
        selector = SimpleNamespace(
            platform=SimpleNamespace(has_cuda_libraries=is_nvidia, is_gpu=True), on_every_rank=bool
        )
        choose_all_reduce(selector, args, Mesh(rank_info, attention=group), dtype)
        return bool(tuned)

    return choose


@pytest.mark.parametrize(
    ("settings", "is_tuned"),
    [
        ({}, True),
        ({"tp_size": 4}, True),
        ({"tp_size": 8, "attn_dp_size": 4}, True),
        ({"tp_size": 4, "pp_size": 2, "nnodes": 2}, True),
        ({"disable_custom_all_reduce": True}, False),
        ({"disable_custom_all_reduce": True, "enable_torch_symm_mem": True}, True),
        ({"tp_size": 1, "enable_torch_symm_mem": True}, False),
    ],
    ids=str,
)
def test_it_is_the_default_for_a_group_on_one_node(choose, settings, is_tuned):
    assert choose(**settings) == is_tuned


@pytest.mark.parametrize(
    ("settings", "lacking"),
    [
        ({"is_nvidia": False}, "an NVIDIA GPU"),
        ({"gpu_id_step": 0}, "an NVIDIA GPU"),
        ({"tp_size": 3}, "attention groups of 2, 4 or 8"),
        ({"tp_size": 4, "nnodes": 2}, "attention groups of .* on one node"),
        ({"dtype": torch.float16}, "bfloat16"),
        ({"tp_size": 8}, "NVLink"),
        ({"base_gpu_id": 5}, "NVLink"),
        ({"base_gpu_id": 4, "gpu_id_step": 2}, "NVLink"),
    ],
    ids=str,
)
def test_where_it_cannot_run_it_is_left_out_and_its_flag_is_refused(choose, settings, lacking):
    assert not choose(**settings)
    with pytest.raises(StartupError, match=f"--enable-torch-symm-mem needs {lacking}"):
        choose(**settings, enable_torch_symm_mem=True)

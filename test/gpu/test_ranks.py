"""Several ranks on GPUs, in bf16, against transformers in fp32: over gloo on one GPU, and over NCCL on many.

The integration stage rehearses on CPU ranks every test that takes a `device`.
"""

import os
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from baton.device.platforms import GraphCapture
from baton.executor.worker import RankWorker
from baton.parallel.groups import GroupCoordinator, Mesh
from support.drafts import good_pair
from support.inline import InlineEngine
from support.netns import private_network
from support.oracle import oracle_for, random_prompt
from support.servers import Worker, greedy, in_parallel, running, with_doubles
from support.stages import missing, require
from support.topologies import LENGTHS, Fleet, dp_attention, hand_off

pytestmark = pytest.mark.timeout(1800)  # every rank compiles its kernels

TOLERANCE = 0.25
ON_GPU = {"device": "cuda", "dtype": "bfloat16", "page_size": 16, "cuda_graph_max_bs": 8, "attention_backend": "triton"}
FLAGS = {"cuda": ON_GPU, "cpu": {"page_size": 16}}
TOLERANCES = {"cuda": TOLERANCE, "cpu": 2e-4}
IB_DEVICES = os.environ.get("BATON_TEST_IB_DEVICE") or None

# Rounding would flip a close choice between experts, so every token takes them all.
ALL_EXPERTS = {"num_experts_per_tok": 8}
DENSE = partial(Fleet, "qwen2", config={"head_dim": 64, "vocab_size": 289})
WINDOWS = partial(Fleet, "gemma3", config={"head_dim": 64})
EXPERTS = partial(Fleet, "qwen3_moe", config=ALL_EXPERTS | {"head_dim": 64})
HYBRID = partial(Fleet, "qwen3_next", config=ALL_EXPERTS | {"head_dim": 64})
MLA = partial(Fleet, "deepseek_v3", config=ALL_EXPERTS | {"topk_group": 4})

TWO_RANKS_A_SIDE = [
    DENSE([{"tp": 2}], [{"tp": 2, "page_size": 32}]),
    WINDOWS([{"tp": 2}], [{"pp": 2}]),
    HYBRID([{"pp": 2}], [{"tp": 2}]),
    MLA([dp_attention(2, 2, ep=2)], [{"tp": 2}]),
    EXPERTS([{"dp": 2}], [dp_attention(2, 2, ep=2)]),
]
FOUR_RANKS_A_SIDE = [
    DENSE([{"tp": 2, "pp": 2}], [{"tp": 4}]),
    WINDOWS([{"tp": 4}], [{"tp": 2, "pp": 2}]),
    HYBRID([{"pp": 4}], [{"tp": 4}]),
    MLA([dp_attention(4, 4, ep=4)], [{"tp": 4}]),
    MLA([{"tp": 4, "ep": 2}], [dp_attention(4, 2, ep=4)]),
    EXPERTS([dp_attention(4, 2)], [dp_attention(2, 2, pp=2)]),
]


def precision(fleet, device):
    """Flags and a tolerance. In bf16, transformers itself misses the hybrid model's logprobs by 0.3."""
    if (fleet.family, device) == ("qwen3_next", "cuda"):
        return ON_GPU | {"dtype": "float32"}, 2e-3
    return FLAGS[device], TOLERANCES[device]


@pytest.mark.stage("1-gpu")
@pytest.mark.parametrize("fleet", TWO_RANKS_A_SIDE, ids=str)
def test_ranks_share_one_gpu_over_gloo(fleet, checkpoint, tmp_path):
    flags, tolerance = precision(fleet, "cuda")
    assert fleet.check(checkpoint, tmp_path, tolerance, timeout_s=1500, gpu_id_step=0, **flags) == [0]


def on_gpus_and_rehearsed(gpus, *values):
    """The parameters of a test whose first is `device`."""
    stages = {"cuda": f"{gpus}-gpu", "cpu": "integration"}
    return [pytest.param(device, *values, marks=pytest.mark.stage(stage)) for device, stage in stages.items()]


def check_fleet(device, fleet, first_decode_gpu, checkpoint, tmp_path, tolerance=None, **flags):
    fleet = replace(fleet, decodes=[options | {"base_gpu_id": first_decode_gpu} for options in fleet.decodes])
    usual_flags, usual_tolerance = precision(fleet, device)
    steps = fleet.check(checkpoint, tmp_path, tolerance or usual_tolerance, timeout_s=1500, **usual_flags | flags)
    # A CPU has no graphs with gloo, or with the recurrent layers that torch runs.
    has_graphs = [device == "cuda" or (own.get("tp", 1) == 1 and fleet.family != "qwen3_next") for own in fleet.decodes]
    assert list(map(bool, steps)) == has_graphs, f"the decode workers replayed {steps} graphs"


@pytest.mark.parametrize(
    ("device", "fleet", "first_decode_gpu"),
    [
        *on_gpus_and_rehearsed(2, DENSE([{}], [{"tp": 2}, {"pp": 2}]), 0),
        *(case for fleet in TWO_RANKS_A_SIDE for case in on_gpus_and_rehearsed(4, fleet, 2)),
        *(case for fleet in FOUR_RANKS_A_SIDE for case in on_gpus_and_rehearsed(8, fleet, 4)),
    ],
    ids=str,
)
def test_ranks_on_gpus_of_their_own_replay_graphs_with_nccl(device, fleet, first_decode_gpu, checkpoint, tmp_path):
    check_fleet(device, fleet, first_decode_gpu, checkpoint, tmp_path)


@pytest.mark.parametrize("transport", ["mooncake", "nixl"])
@pytest.mark.parametrize(
    ("device", "fleet", "first_decode_gpu", "wants_rdma"),
    [
        *on_gpus_and_rehearsed(2, HYBRID([{}], [{}]), 1, False),
        *on_gpus_and_rehearsed(4, DENSE([{"pp": 2}], [{"tp": 2}]), 2, True),
    ],
    ids=str,
)
def test_a_hand_off_crosses_gpus(device, fleet, first_decode_gpu, wants_rdma, transport, checkpoint, tmp_path):
    flags = {"disaggregation_transfer_backend": transport, "disaggregation_enable_kv_checksum": True}
    require({"mooncake": "mooncake.engine", "nixl": "nixl_cu13"}[transport])
    if (uses_rdma := wants_rdma and device == "cuda") and IB_DEVICES is None:
        missing("needs RDMA devices, named in BATON_TEST_IB_DEVICE")
    flags["disaggregation_ib_device"] = IB_DEVICES if uses_rdma else None
    with nullcontext() if uses_rdma else private_network():
        check_fleet(device, fleet, first_decode_gpu, checkpoint, tmp_path, **flags)


@pytest.mark.parametrize(("device", "ranks"), on_gpus_and_rehearsed(8, 4))
def test_deepep_prefills_in_normal_mode_and_decodes_in_low_latency_mode(device, ranks, checkpoint, tmp_path):
    if device == "cuda":
        require("deep_ep")
    env = with_doubles(Path(__file__).parents[1] / "support" / "doubles") if device == "cpu" else None
    prefill, decode = (dp_attention(ranks, ranks, deepep_mode=mode) for mode in ("normal", "low_latency"))
    # Low-latency mode takes no smaller hidden size.
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 128, "head_dim": 64, "initializer_range": 0.025}
    fleet = Fleet("qwen3_moe", [prefill], [decode], ALL_EXPERTS | sizes)
    flags = {"moe_a2a_backend": "deepep", "dtype": "bfloat16", "env": env}
    check_fleet(device, fleet, ranks, checkpoint, tmp_path, TOLERANCE, **flags)


@pytest.mark.parametrize(
    ("device", "algorithm", "family", "config"),
    [
        *on_gpus_and_rehearsed(4, "eagle", "llama", {}),
        *on_gpus_and_rehearsed(4, "nextn", "deepseek_v3", ALL_EXPERTS | {"topk_group": 4}),
    ],
)
def test_attention_groups_draft_after_a_hand_off(device, algorithm, family, config, checkpoint, tmp_path):
    pair = good_pair(algorithm, checkpoint(family, **config), tmp_path)
    flags = FLAGS[device] | pair.flags | dp_attention(2, 2, disable_adaptive_speculation=True)
    workers = Worker(pair.target, "prefill", **flags), Worker(pair.target, "decode", base_gpu_id=2, **flags)
    with running(*workers, timeout_s=1500) as (prefill, decode):

        def ask(length):
            return hand_off(prefill, decode, greedy(random_prompt(length), 24) | {"routed_dp_rank": length % 2})

        for length, result in zip(LENGTHS, in_parallel(ask, LENGTHS), strict=True):
            oracle_for(pair.target).check_result(random_prompt(length), result, 24, TOLERANCES[device])
        for worker in workers:
            worker.assert_clean()
        assert decode.metric("baton:handoff_failures_total") == 0
        assert (decode.metric("baton:graph_steps_total") > 0) == (device == "cuda")
        accepted = decode.metric("baton:accepted_drafts_total")
        assert accepted > 0.5 * decode.metric("baton:draft_verifications_total") > 0  # by chance it would be 1 / 288


@pytest.fixture
def nccl_group():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=torch.device("cuda", 0))
    yield GroupCoordinator(dist.group.WORLD)
    dist.destroy_process_group()


@pytest.mark.stage("1-gpu")
def test_a_graph_replays_collectives_on_new_values(nccl_group):
    x, gathered = torch.zeros(8, device="cuda"), torch.zeros((1, 8), device="cuda")
    replay = GraphCapture()(lambda: gathered.copy_(nccl_group.all_gather(nccl_group.all_reduce(x + 1))))
    for value in (3, 5):
        x.fill_(value)
        replay()
        assert gathered.tolist() == [[value + 1] * 8]


@pytest.mark.stage("1-gpu")
def test_a_decode_graph_holds_the_collectives_of_every_layer(nccl_group, checkpoint, monkeypatch):
    def all_reduce(*arguments, **options):
        captured.append(torch.cuda.is_current_stream_capturing())
        real(*arguments, **options)

    model, captured, real = checkpoint("qwen3", head_dim=64), [], dist.all_reduce
    monkeypatch.setattr(dist, "all_reduce", all_reduce)
    monkeypatch.setattr("support.inline.RankWorker", partial(RankWorker, mesh=Mesh(attention=nccl_group)))
    engine = InlineEngine(model, cuda_graph_max_prefill_tokens=32, **ON_GPU)
    assert sum(captured) == (4 + 2) * 2 * 2  # sizes of decode and of piecewise graphs, layers, and sums in each
    engine.check_greedy(oracle_for(model), [random_prompt(length) for length in (1, 17, 40)], [9, 20, 5], TOLERANCE)
    assert engine.executor.graph_steps > 0

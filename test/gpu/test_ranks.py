"""Several ranks on GPUs, in bf16, against transformers in fp32: over gloo on one GPU, and over NCCL on many."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist

from baton.executor.build import build_executor
from baton.executor.capture import CudaCapture
from baton.parallel.group import Group
from baton.parallel.mesh import Mesh
from support.inline import InlineEngine
from support.oracle import oracle_for, random_prompt
from support.topologies import Fleet, dp_attention

pytestmark = pytest.mark.timeout(1800)  # every rank compiles its kernels

TOLERANCE = 0.25
ON_GPU = {"device": "cuda", "dtype": "bfloat16", "page_size": 16, "cuda_graph_max_bs": 8, "attention_backend": "triton"}

# Rounding would flip a close choice between experts, so every token takes them all.
ALL_EXPERTS = {"num_experts_per_tok": 8}
DENSE = partial(Fleet, "qwen2", config={"head_dim": 64, "vocab_size": 289})
WINDOWS = partial(Fleet, "gemma3", config={"head_dim": 64})
EXPERTS = partial(Fleet, "qwen3_moe", config=ALL_EXPERTS | {"head_dim": 64})
HYBRID = partial(Fleet, "qwen3_next", config=ALL_EXPERTS | {"head_dim": 64})
LATENT = partial(Fleet, "deepseek_v3", config=ALL_EXPERTS | {"topk_group": 4})

TWO_RANKS_A_SIDE = [
    DENSE([{"tp": 2}], [{"tp": 2, "page_size": 32}]),
    WINDOWS([{"tp": 2}], [{"pp": 2}]),
    HYBRID([{"pp": 2}], [{"tp": 2}]),
    LATENT([dp_attention(2, 2, ep=2)], [{"tp": 2}]),
    EXPERTS([{"dp": 2}], [dp_attention(2, 2, ep=2)]),
]
FOUR_RANKS_A_SIDE = [
    DENSE([{"tp": 2, "pp": 2}], [{"tp": 4}]),
    WINDOWS([{"tp": 4}], [{"tp": 2, "pp": 2}]),
    HYBRID([{"pp": 4}], [{"tp": 4}]),
    LATENT([dp_attention(4, 4, ep=4)], [{"tp": 4}]),
    LATENT([{"tp": 4, "ep": 2}], [dp_attention(4, 2, ep=4)]),
    EXPERTS([dp_attention(4, 2)], [dp_attention(2, 2, pp=2)]),
]


@pytest.mark.stage("1-gpu")
@pytest.mark.parametrize("fleet", TWO_RANKS_A_SIDE, ids=str)
def test_ranks_share_one_gpu_over_gloo(fleet, checkpoint, tmp_path):
    assert fleet.check(checkpoint, tmp_path, TOLERANCE, timeout_s=1500, gpu_id_step=0, **ON_GPU) == [0]


@pytest.mark.parametrize(
    ("fleet", "ranks"),
    [
        pytest.param(fleet, ranks, marks=pytest.mark.stage(f"{2 * ranks}-gpu"), id=str(fleet))
        for ranks, fleets in ((2, TWO_RANKS_A_SIDE), (4, FOUR_RANKS_A_SIDE))
        for fleet in fleets
    ],
)
def test_ranks_on_gpus_of_their_own_replay_graphs_with_nccl(fleet, ranks, checkpoint, tmp_path):
    fleet = replace(fleet, decodes=[options | {"base_gpu_id": ranks} for options in fleet.decodes])
    (graph_steps,) = fleet.check(checkpoint, tmp_path, TOLERANCE, timeout_s=1500, **ON_GPU)
    assert graph_steps > 0


@pytest.fixture
def nccl_group():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=torch.device("cuda", 0))
    yield Group(dist.group.WORLD)
    dist.destroy_process_group()


@pytest.mark.stage("1-gpu")
def test_a_graph_replays_collectives_on_new_values(nccl_group):
    x, gathered = torch.zeros(8, device="cuda"), torch.zeros((1, 8), device="cuda")
    replay = CudaCapture()(lambda: gathered.copy_(nccl_group.gather(nccl_group.sum(x + 1))))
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
    monkeypatch.setattr("support.inline.build_executor", partial(build_executor, mesh=Mesh(attention=nccl_group)))
    engine = InlineEngine(model, **ON_GPU)
    assert sum(captured) == 4 * 2 * 2  # graphs, layers, and sums in each
    engine.check_greedy(oracle_for(model), [random_prompt(length) for length in (1, 17, 40)], [9, 20, 5], TOLERANCE)
    assert engine.executor.graph_steps > 0

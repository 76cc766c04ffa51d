"""The dispatchers' checks with the real DeepEP, NCCL and CUDA graphs."""

from dataclasses import replace

import pytest
import torch

from baton.parallel.topology import Topology
from support.stages import require
from unit.parallel import dispatch_cases as cases
from unit.parallel.rank_pool import RankPool

BF16 = cases.Setup(experts=64, top_k=8, hidden=2048, inner=512, dtype=torch.bfloat16)
FP8 = replace(BF16, hidden=7168, fp8=True)
each_dtype = pytest.mark.parametrize("setup", [BF16, FP8], ids=["bf16", "fp8"])


@pytest.mark.stage("8-gpu")
@each_dtype
@pytest.mark.parametrize("mode", ["normal", "low_latency", "auto"])
@pytest.mark.parametrize("dp", [8, 2])
def test_deepep_gives_what_one_rank_does(dp, mode, setup):
    require("deep_ep")
    with RankPool("cuda", "nccl") as ranks:  # new ones each time, since a process starts NVSHMEM only once
        ranks.run(Topology(tp=8, dp=dp, ep=8), cases.check_deepep, replace(setup, backend="deepep", mode=mode))


@pytest.mark.stage("2-gpu")
@each_dtype
@pytest.mark.parametrize("ep", [1, 2], ids=["gather", "all-to-all"])
def test_the_portable_dispatchers_on_nccl(ep, setup):
    with RankPool("cuda", "nccl") as ranks:
        ranks.run(Topology(tp=2, dp=2, ep=ep), cases.check_steps, setup, cases.varied_steps(2))


@pytest.mark.stage("1-gpu")
@each_dtype
@pytest.mark.parametrize("ep", [1, 2], ids=["gather", "all-to-all"])
def test_the_portable_dispatchers_on_gloo_with_cuda_tensors(ep, setup):
    with RankPool("cuda", "gloo") as ranks:
        ranks.run(Topology(tp=2, dp=2, ep=ep), cases.check_steps, setup, cases.varied_steps(2, graphs=False))

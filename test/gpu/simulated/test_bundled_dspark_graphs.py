"""DeepSeek-V4's bundled DSpark head on the CUDA path, with graphs and our kernels."""

import pytest
import torch

from baton.executor.warm_up import warm_up
from simulated_gpu.state import process
from support.bundled_dspark import PlainBundledHead, steps_of
from support.inline import InlineEngine
from support.oracle import random_prompt

pytestmark = [pytest.mark.stage("sim-gpu"), pytest.mark.timeout(900)]

FLAGS = {
    "device": "cuda",
    "dtype": "float32",
    "cuda_graph_max_bs": 1,
    "max_running_requests": 1,
    "disable_adaptive_speculation": True,
}


def test_the_drafts_of_padded_graphs_equal_a_plain_heads(checkpoint, tmp_path, monkeypatch):
    plain = PlainBundledHead(checkpoint("deepseek_v4"))
    pair = plain.save(tmp_path)
    engine = InlineEngine(pair.target, **pair.flags | FLAGS)
    warm_up(engine.executor, engine.worker.scheduler_config)
    monkeypatch.setattr(process, "is_warm", True)
    runners = engine.executor.drafter.runners
    replays = [runner.replays for runner in runners]
    steps = steps_of(engine, random_prompt(9), 5)  # the context outgrows the window of 10
    for tokens, *found in steps:
        torch.testing.assert_close(tuple(found), plain(tokens), atol=2e-3, rtol=0)
    assert all(runner.replays - before >= len(steps) - 1 for runner, before in zip(runners, replays, strict=True))

"""Diffusion models and block drafts on the CUDA path: in graphs, beside prompts, and with no wait for the device."""

import pytest
import torch

from baton.core.messages import SamplingParams, Submit
from baton.core.tokens import packed_bias
from baton.executor.warm_up import warm_up
from simulated_gpu.state import process
from support.block_drafts import PlainBlockDraft
from support.diffusion import Rule, with_rule
from support.inline import InlineEngine
from support.oracle import oracle_for, random_prompt

pytestmark = [pytest.mark.stage("sim-gpu"), pytest.mark.timeout(900)]

FLAGS = {"device": "cuda", "dtype": "float32", "chunked_prefill_size": 12, "max_total_tokens": 256}
FLAGS |= {"cuda_graph_max_bs": 2, "max_running_requests": 3, "context_length": 48}


@torch.inference_mode()
def warmed_up(engine, monkeypatch):
    warm_up(engine.executor, engine.worker.scheduler_config)
    monkeypatch.setattr(process, "is_warm", True)
    return engine


@pytest.mark.parametrize(
    ("family", "block", "rule"), [("sdar", 4, Rule(0.5)), ("llada2_moe", 12, Rule(0.2, 0.3, 1, 2.0))]
)
def test_every_step_of_a_diffusion_model_replays_a_graph(diffusion, tmp_path, monkeypatch, family, block, rule):
    model, prompts = diffusion(family, block, num_hidden_layers=2), [random_prompt(length) for length in (2, 12, 27)]
    engine = warmed_up(InlineEngine(model.folder, **FLAGS, **with_rule(tmp_path, rule)), monkeypatch)
    replies = engine.run([Submit(id, prompt, SamplingParams(6, temperature=0)) for id, prompt in enumerate(prompts)])
    assert [replies[id, 0].tokens for id in range(3)] == [model.reply(prompt, 6, rule) for prompt in prompts]
    assert engine.sample([1], max_new_tokens=3, top_k=5, logit_bias=packed_bias({7: 100})).tokens == [7] * 3
    assert engine.executor.graph_steps == engine.core.counters().steps


@pytest.mark.parametrize(("markov", "window", "is_native"), [(None, 6, True), ("rnn", None, False)])
@torch.inference_mode()
def test_a_block_draft_replays_graphs(checkpoint, tmp_path, monkeypatch, markov, window, is_native):
    plain = PlainBlockDraft(checkpoint(), 3, window, markov, is_native=is_native)
    flags = FLAGS | plain.save(tmp_path).flags | {"disable_adaptive_speculation": True}
    engine, waits, prompt = warmed_up(InlineEngine(plain.target, **flags), monkeypatch), [], random_prompt(14)

    def launch(plan):
        waits.append(engine.executor.launch(plan))
        return waits[-1]

    engine.check_greedy(oracle_for(plain.target), [prompt], [5], 2e-3, launch)
    tokens, drafted = list(prompt), 0
    for result in [wait() for wait in waits if wait().drafts]:
        tokens += result.tokens[0]
        drafted += len(drafts := list(result.drafts[0]))
        assert drafts == plain(torch.tensor([tokens]))[0][0].argmax(1).tolist()[: len(drafts)]
    assert drafted > 3 and all(runner.replays for runner in engine.executor.runners)
    assert len(engine.sample(prompt, max_new_tokens=4, top_k=5).tokens) == 4

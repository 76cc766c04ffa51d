"""Speculation on the GPU path, as far as a CPU can run it."""

import pytest

from baton.core.kv_cache.layout import FIRST_BLOCK, HOLE
from baton.core.messages import SamplingParams, Submit
from baton.core.tokens import packed_bias
from support.inline import InlineEngine
from support.oracle import random_prompt
from support.stages import require
from unit.executor.test_gpu_path import ForbidWaiting, replay_by_calling

HEAVY = pytest.mark.stage("integration")
LOOPING = {"logit_bias": packed_bias({7: 9.0, 8: 9.0}), "temperature": 0, "top_logprobs": 0}


@pytest.mark.parametrize(
    ("family", "algorithm"),
    [
        ("llama", "STANDALONE"),
        pytest.param("qwen3_5", "NGRAM", marks=HEAVY),
        pytest.param("gemma3", "STANDALONE", marks=HEAVY),
        pytest.param("deepseek_v3", "STANDALONE", marks=HEAVY),
    ],
)
def test_verifying_and_drafting_replay_graphs_and_write_only_pinned_blocks(checkpoint, family, algorithm):
    require("triton")
    model = checkpoint(family)
    flags = {"speculative_algorithm": algorithm, "speculative_num_steps": 2, "max_total_tokens": 96}
    flags["speculative_draft_model_path"] = None if algorithm == "NGRAM" else str(model)
    engine = InlineEngine(model, replay_by_calling, attention_backend="triton", cuda_graph_max_bs=2, **flags)
    executor, pool = engine.executor, engine.core.scheduler.cache.pool

    def launch(plan):
        before, graph_steps = executor.kv_pool.blocks.clone(), executor.graph_steps
        with ForbidWaiting():
            wait = executor.launch(plan)
        written = set((before != executor.kv_pool.blocks).any(dim=1).nonzero().flatten().tolist())
        pinned = {block for entry in plan.pins for block in pool.blocks_of(entry)}
        assert {block for block in written if block >= FIRST_BLOCK} <= pinned and HOLE not in written
        is_short = sum(span.length for span in plan.spans) <= 8 and not executor.target.caches.states
        assert executor.graph_steps == graph_steps + 1
        is_whole = bool(executor.target.replayed.graph_size)
        assert is_whole == (is_short or all(span.uses_decode_kernels for span in plan.spans))
        return wait

    options = LOOPING if algorithm == "NGRAM" else LOOPING | {"logit_bias": b""}
    submits = [Submit(id, random_prompt(3 + 4 * id), SamplingParams(12 - 4 * id, **options)) for id in range(2)]
    drafted, plain = engine.run(submits, launch), InlineEngine(model).run(submits)
    for key, reply in plain.items():
        assert drafted[key].tokens == reply.tokens and drafted[key].values == pytest.approx(reply.values, abs=2e-4)
    assert engine.core.counters().accepted_drafts >= 4
    assert algorithm == "NGRAM" or executor.drafter.runner.replays

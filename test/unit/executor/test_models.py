"""Each family gives transformers' logprobs through the paged cache."""

import json
import shutil

import pytest
import safetensors.torch
import torch

from baton.errors import StartupError
from support.checkpoints import FAMILIES
from support.inline import InlineEngine
from support.oracle import oracle_for, random_prompt

PROMPTS = [random_prompt(length) for length in (1, 2, 9, 16, 17, 45, 130)]
NEW_TOKENS = [5, 12, 1, 9, 20, 7, 4]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"page_size": 1, "chunked_prefill_size": 7},
        {"page_size": 6, "chunked_prefill_size": 20, "disable_overlap_schedule": True, "max_running_requests": 3},
        {"page_size": 16, "chunked_prefill_size": -1, "disable_radix_cache": True},
    ],
)
def test_family_matches_transformers(checkpoint, family, flags):
    engine = InlineEngine(checkpoint(family), **flags)
    for _ in ("cold", "with prefix hits"):
        engine.check_greedy(oracle_for(checkpoint(family)), PROMPTS, NEW_TOKENS)
    assert (engine.worker.counters().cached_tokens > 0) != flags.get("disable_radix_cache", False)


def test_biases_everywhere(checkpoint):
    model = checkpoint("llama", attention_bias=True, mlp_bias=True)
    InlineEngine(model).check_greedy(oracle_for(model), PROMPTS, NEW_TOKENS)


def test_a_chunk_longer_than_one_batch_of_queries(checkpoint):
    model = checkpoint("llama", max_position_embeddings=2048)
    engine = InlineEngine(model, max_total_tokens=4096, chunked_prefill_size=-1)
    engine.check_greedy(oracle_for(model), [random_prompt(1300), random_prompt(513)], [3, 3], tolerance=1e-3)


def test_bfloat16_stays_close(checkpoint):
    model = checkpoint("qwen3", dtype="bfloat16")
    InlineEngine(model, dtype="bfloat16").check_greedy(oracle_for(model), PROMPTS, NEW_TOKENS, tolerance=0.25)


def test_dummy_weights_need_only_the_config(checkpoint, tmp_path):
    shutil.copy(checkpoint() / "config.json", tmp_path)
    replies = [
        InlineEngine(tmp_path, load_format="dummy").sample([1, 2], max_new_tokens=4, top_logprobs=0) for _ in "ab"
    ]
    assert replies[0] == replies[1]
    assert all(-20 < value < 0 for value in replies[0].values)


def edited(source, target, edit_tensors=None, **config):
    shutil.copytree(source, target, dirs_exist_ok=True)
    (target / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    if edit_tensors:
        tensors = safetensors.torch.load_file(source / "model.safetensors")
        edit_tensors(tensors)
        safetensors.torch.save_file(tensors, target / "model.safetensors")
    return target


def test_a_stored_head_outranks_the_tie_flag(checkpoint, tmp_path):
    model = edited(checkpoint("llama"), tmp_path, tie_word_embeddings=True)
    InlineEngine(model).check_greedy(oracle_for(checkpoint("llama")), PROMPTS[:3], NEW_TOKENS[:3])


@pytest.mark.parametrize(
    ("edit_tensors", "config", "named"),
    [
        (lambda tensors: tensors.pop("lm_head.weight"), {}, "lm_head.weight"),
        (lambda tensors: tensors.update({"model.adapter.weight": torch.ones(2)}), {}, "model.adapter.weight"),
        (None, {"num_hidden_layers": 1}, "model.layers.1"),
        (None, {"hidden_act": "gelu"}, "hidden_act"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(checkpoint, tmp_path, edit_tensors, config, named):
    with pytest.raises(StartupError, match=named):
        InlineEngine(edited(checkpoint("llama"), tmp_path, edit_tensors, **config))

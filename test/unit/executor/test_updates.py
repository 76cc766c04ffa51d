"""New weights in a model that is running, for every family."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

from baton.core.control import MemoryTag
from baton.errors import StartupError
from support.checkpoints import FAMILIES
from support.covering import covering
from support.inline import InlineEngine
from support.oracle import oracle_for, random_prompt
from support.variants import as_fp8, read_tensors

PROMPTS = [random_prompt(13)]


def load(engine, folder):
    engine.built.updater.stage_checkpoint(folder, 1)
    engine.built.updater.commit()
    engine.core.flush_cache()
    return engine.built.updater.digest


def send(engine, tensors):
    engine.built.updater.stage_tensors(tensors)
    engine.built.updater.commit()
    engine.core.flush_cache()
    return engine.built.updater.digest


@pytest.mark.parametrize("family", covering(FAMILIES, quick=["qwen3_5_moe", "gemma3", "deepseek_v3"]))
def test_every_parameter_is_replaced_and_survives_a_release(checkpoint, family):
    old, new = checkpoint(family), checkpoint(family, seed=1)
    engine = InlineEngine(old)
    assert load(engine, new) == InlineEngine(new).built.updater.digest
    engine.check_greedy(oracle_for(new), PROMPTS, [3])
    for name, tensor in read_tensors(old).items():
        send(engine, {name: tensor})
    engine.built.residence.keep_released(set(MemoryTag))
    assert not engine.executor.arena.blocks.untyped_storage().nbytes()
    engine.built.residence.keep_released(set())
    engine.check_greedy(oracle_for(old), PROMPTS, [3])


def test_a_bucket_changes_nothing_else(checkpoint, tmp_path):
    mixed, name = shutil.copytree(checkpoint(), tmp_path / "mixed"), "model.layers.0.self_attn.k_proj.weight"
    bucket = {name: read_tensors(checkpoint(seed=1))[name]}
    save_file(read_tensors(mixed) | bucket, mixed / "model.safetensors")
    engine = InlineEngine(checkpoint())
    send(engine, bucket)
    engine.check_greedy(oracle_for(mixed), PROMPTS, [3])


@pytest.mark.parametrize("source", ["disk", "broadcast"])
def test_a_tied_head_that_was_stored_follows_its_embedding(checkpoint, tmp_path, source):
    old, new = (checkpoint(tie_word_embeddings=True, seed=seed) for seed in (0, 1))
    both, tensors = shutil.copytree(old, tmp_path / "both"), read_tensors(old)
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, both / "model.safetensors")
    engine = InlineEngine(both)
    load(engine, new) if source == "disk" else send(engine, read_tensors(new))
    engine.check_greedy(oracle_for(new), PROMPTS, [3])


def test_a_change_of_one_number_changes_the_digest(checkpoint, tmp_path):
    nudged, name = shutil.copytree(checkpoint(), tmp_path / "nudged"), "model.embed_tokens.weight"
    tensors, engine = read_tensors(nudged), InlineEngine(checkpoint())
    digests = [engine.built.updater.digest, send(engine, {name: tensors[name]})]
    tensors[name][len(tensors[name]) // 4, 1] += 1  # between the samples that a checkpoint's digest takes
    save_file(tensors, nudged / "model.safetensors")
    digests += [send(engine, {name: tensors[name]}), load(engine, nudged), load(engine, checkpoint())]
    assert len(set(digests)) == len(digests)


def test_fp8_weights_need_their_scales(checkpoint, tmp_path):
    quantized, widened = as_fp8(checkpoint(seed=1), tmp_path)
    engine, tensors = InlineEngine(as_fp8(checkpoint(), tmp_path / "old")[0]), read_tensors(quantized)
    name = next(name for name, tensor in tensors.items() if tensor.dtype == torch.float8_e4m3fn)
    with pytest.raises(StartupError, match="block scales in the same call"):
        send(engine, {name: tensors[name]})
    send(engine, tensors)
    engine.check_greedy(oracle_for(widened), PROMPTS, [3])

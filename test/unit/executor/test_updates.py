"""New weights in a model that is running, for every family."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

from baton.models.loader.digest import tensor_hashes, weights_digest
from baton.utils.admin_messages import MemoryTag
from baton.utils.errors import StartupError
from support.checkpoints import FAMILIES
from support.covering import covering
from support.digests import digest_of
from support.inline import InlineEngine
from support.oracle import oracle_for, random_prompt
from support.variants import as_fp8, as_packed_experts, read_tensors, rewrite

PROMPTS = [random_prompt(13)]


def commit(engine, terms):
    """Gives the hashes of the tensors that have changed."""
    engine.worker.commit_weights()
    engine.core.flush_cache()
    return tensor_hashes([terms])


def load(engine, folder):
    return commit(engine, engine.worker.updater.stage_checkpoint(folder, 1))


def send(engine, tensors):
    return commit(engine, engine.worker.updater.stage_tensors(tensors))


@pytest.mark.parametrize("family", covering(FAMILIES, quick=["qwen3_5_moe", "gemma3", "deepseek_v3"]))
def test_every_parameter_is_replaced_and_survives_a_release(checkpoint, family):
    old, new = checkpoint(family), checkpoint(family, seed=1)
    engine = InlineEngine(old)
    assert load(engine, new) == tensor_hashes([InlineEngine(new).worker.terms])
    engine.check_greedy(oracle_for(new), PROMPTS, [3])
    for name, tensor in read_tensors(old).items():
        send(engine, {name: tensor})
    engine.worker.memory_saver.keep_released(set(MemoryTag))
    assert not engine.executor.kv_pool.blocks.untyped_storage().nbytes()
    engine.worker.memory_saver.keep_released(set())
    engine.worker.memory_saver.record_graphs()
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


@pytest.mark.parametrize("form", ["plain", "packed FP8"])
def test_the_digest_is_that_of_the_tensors_however_they_came(checkpoint, tmp_path, form):
    old, new = (checkpoint("qwen3_moe", seed=seed) for seed in (0, 1))
    if form != "plain":
        old, new = (
            as_fp8(as_packed_experts(m, tmp_path / m.name / "packed"), tmp_path / m.name)[0] for m in (old, new)
        )
    engine, tensors = InlineEngine(old), read_tensors(new)
    hashes, digests = tensor_hashes([engine.worker.terms]), [digest_of(old)]
    for part in ("embed_tokens", "experts", ""):
        hashes |= send(engine, {name: tensor for name, tensor in tensors.items() if part in name})
        digests.append(weights_digest(hashes))
    assert len(set(digests)) == len(digests) and digests[-1] == digest_of(new)
    assert weights_digest(hashes | load(engine, old)) == digests[0]


@pytest.mark.parametrize("source", ["disk", "broadcast"])
def test_a_head_of_its_own_is_refused_where_it_would_be_ignored(checkpoint, tmp_path, source):
    tied, other = checkpoint(tie_word_embeddings=True), read_tensors(checkpoint(seed=1))
    engine = InlineEngine(tied)
    with pytest.raises(StartupError, match=r"lm_head\.weight differs .* would be ignored"):
        load(engine, rewrite(tied, tmp_path, other)) if source == "disk" else send(engine, other)


def test_a_tied_head_is_the_embedding_under_either_name(checkpoint, tmp_path):
    old, new = (checkpoint(tie_word_embeddings=True, seed=seed) for seed in (0, 1))
    engine, tensors = InlineEngine(old), read_tensors(new)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    both = rewrite(new, tmp_path, tensors)
    assert weights_digest(load(InlineEngine(old), both)) == digest_of(both) == digest_of(new)
    send(engine, {name: tensor for name, tensor in tensors.items() if "embed_tokens" not in name})
    engine.check_greedy(oracle_for(new), PROMPTS, [3])


def test_a_folder_with_an_adapter_is_refused(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(seed=1), tmp_path / "tuned")
    (folder / "adapter_model.safetensors").touch()
    with pytest.raises(StartupError, match=r"adapter_model\.safetensors would be ignored; merge"):
        load(InlineEngine(checkpoint()), folder)


def test_fp8_weights_need_their_scales(checkpoint, tmp_path):
    quantized, widened = as_fp8(checkpoint(seed=1), tmp_path)
    engine, tensors = InlineEngine(as_fp8(checkpoint(), tmp_path / "old")[0]), read_tensors(quantized)
    name = next(name for name, tensor in tensors.items() if tensor.dtype == torch.float8_e4m3fn)
    with pytest.raises(StartupError, match="weight_scale_inv in the same call"):
        send(engine, {name: tensors[name]})
    send(engine, tensors)
    engine.check_greedy(oracle_for(widened), PROMPTS, [3])

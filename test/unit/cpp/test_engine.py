"""Whole models on the C++ kernels, against transformers in fp32."""

import pytest
import torch

from baton.core.messages import SamplingParams, Submit
from baton.utils.errors import StartupError
from baton_kernel.cpp.library import Library
from support.checkpoints import FAMILIES
from support.covering import covering
from support.drafts import Pair, good_pair
from support.inline import InlineEngine
from support.oracle import oracle_for, random_prompt
from support.stages import QUICK_INTEGRATION
from support.variants import read_tensors

pytestmark = QUICK_INTEGRATION

PROMPTS, NEW_TOKENS = [random_prompt(length) for length in (1, 13, 70)], [6, 4, 3]
# Only these still run in torch.
IN_TORCH = {"copy_pieces", "latent_rope_and_cache", "gated_rms_norm"}
IN_TORCH |= {"causal_conv", "causal_conv_runs", "delta_runs", "delta_prefill"}
IN_TORCH |= {"rotate_heads", "index_scores", "top_k", "sparse_attention", "compress", "stream_weights", "mix_streams"}


def matrix_dtypes(engine):
    """By stored name. Routers, MLA's expansion, tables and biases stay plain."""
    slots, plain = engine.worker.updater._parameters.slots, ("gate.weight", "kv_b_proj.weight", "conv1d.weight")
    plain += ("_bias", "tid2eid", "_hc.fn", "hc_fn")
    matrices = {name: slot for name, slot in slots.items() if len(slot.shape) > 1 and not name.endswith(plain)}
    return {name: part.target.dtype for name, slot in matrices.items() for part in slot.parts}


@pytest.mark.parametrize(
    ("family", "dtype"),
    covering(FAMILIES, ["bfloat16", "float16"], quick=[("qwen3_moe", "bfloat16"), ("gemma3", "float16")]),
)
def test_16_bit_weights_stay_so_and_give_the_results_of_fp32(checkpoint, family, dtype):
    engine = InlineEngine(model := checkpoint(family, dtype=dtype), chunked_prefill_size=32)
    engine.check_greedy(oracle_for(model), PROMPTS, NEW_TOKENS)
    assert set(matrix_dtypes(engine).values()) == {getattr(torch, dtype)}
    chosen = {name: choice.implementation for name, choice in engine.worker.kernels.items()}
    assert chosen["packed_linear"] == "cpp" and {chosen[name] for name in chosen.keys() - IN_TORCH} <= {"cpp", "graph"}
    if chosen.keys() & IN_TORCH <= {"copy_pieces"}:
        assert engine.executor.graph_steps >= 3 and engine.executor.sampler.graphs.replays >= 3


def test_a_decode_step_calls_the_library_once_for_the_model_and_once_to_sample(checkpoint, monkeypatch):
    calls, run = [], Library.run
    monkeypatch.setattr(Library, "run", lambda *arguments: calls.append(1) or run(*arguments))
    engine = InlineEngine(checkpoint())
    calls.clear()
    engine.sample(PROMPTS[0], max_new_tokens=5, seed=0)
    assert len(calls) == 2 * 5


def test_graphs_and_torch_draw_the_same_tokens(checkpoint, monkeypatch):
    params = SamplingParams(12, top_k=20, top_p=0.9, repetition_penalty=1.2, seed=3, top_logprobs=2)
    submits = [Submit(0, PROMPTS[1], params, n=2), Submit(1, PROMPTS[2], SamplingParams(9, seed=4))]
    ours = (engine := InlineEngine(checkpoint())).run(submits)
    monkeypatch.setenv("BATON_SKIP_LIBRARIES", "cpp")
    for key, reply in InlineEngine(checkpoint()).run(submits).items():
        assert ours[key].tokens == reply.tokens and ours[key].values == pytest.approx(reply.values, abs=1e-4)
    assert engine.executor.sampler.graphs.replays > 8


@pytest.mark.parametrize("algorithm", ["standalone", "eagle3"])
def test_drafting_and_verifying_replay_graphs(checkpoint, tmp_path, algorithm):
    pair = (
        good_pair(algorithm, checkpoint(), tmp_path) if algorithm == "eagle3" else Pair(algorithm, *[checkpoint()] * 2)
    )
    engine = InlineEngine(pair.target, **pair.flags)
    engine.check_greedy(oracle_for(pair.target), PROMPTS, [12, 9, 7])
    assert all(runner.replays for runner in engine.executor.runners) and engine.core.counters().accepted_drafts


@pytest.mark.parametrize("source", ["disk", "broadcast"])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_an_update_is_never_rounded(checkpoint, family, source):
    def update(folder, dtype=None):
        if source == "disk" and dtype is None:
            engine.worker.updater.stage_checkpoint(folder, 1)
        else:
            engine.worker.updater.stage_tensors({name: t.to(dtype) for name, t in read_tensors(folder).items()})
        engine.worker.commit_weights()
        engine.core.flush_cache()
        replays = engine.executor.graph_steps
        engine.check_greedy(oracle_for(folder), PROMPTS, NEW_TOKENS)
        assert engine.executor.graph_steps > replays
        return set(matrix_dtypes(engine).values())

    first, second, wide = (
        checkpoint(family, seed=seed, dtype=dtype, tie_word_embeddings=True)
        for seed, dtype in enumerate(["bfloat16", "bfloat16", "float32"])
    )
    engine = InlineEngine(first)
    assert update(second) == update(first, torch.float32) == {torch.bfloat16}
    assert update(wide) == update(first) == {torch.float32}


def test_an_update_is_refused_if_all_the_experts_beside_it_have_no_room_to_widen(checkpoint, monkeypatch):
    engine, name = InlineEngine(model := checkpoint("qwen3_moe", dtype="bfloat16")), "model.layers.0.mlp.experts.0"
    weight = read_tensors(model)[f"{name}.up_proj.weight"]
    monkeypatch.setattr("baton.device.host_memory.free_host_bytes", lambda: 8 * weight.nbytes)
    with pytest.raises(StartupError, match="Widening the weights"):
        engine.worker.updater.stage_tensors({f"{name}.up_proj.weight": weight.float() + 1e-5})
    engine.check_greedy(oracle_for(model), PROMPTS, NEW_TOKENS)


def test_without_the_library_torch_runs_the_model_and_says_so_once(checkpoint, monkeypatch, caplog):
    def absent():
        raise OSError("it was not built")

    monkeypatch.setattr("baton.selection.kernels.library", absent)
    engine = InlineEngine(model := checkpoint(dtype="bfloat16"))
    engine.check_greedy(oracle_for(model), PROMPTS, NEW_TOKENS)
    assert engine.worker.choices["attention_backend"] == "torch_native"
    assert [record.levelname for record in caplog.records if "not built" in record.getMessage()] == ["WARNING"]
    with pytest.raises(StartupError, match=r"--attention-backend cpp does not load \(it was not built\)"):
        InlineEngine(model, attention_backend="cpp")


def test_a_library_that_packs_wrongly_is_left_out(checkpoint, monkeypatch, caplog):
    monkeypatch.setattr("baton.selection.kernels.pack", lambda weight: None)
    assert "packed_linear" not in InlineEngine(checkpoint()).worker.kernels and "wrongly" in caplog.text


def test_the_kernels_are_not_named_for_a_type_that_they_lack(checkpoint):
    with pytest.raises(StartupError, match="--attention-backend cpp needs --dtype float32"):
        InlineEngine(checkpoint(), attention_backend="cpp", dtype="bfloat16")

"""Replicas of experts, and their moves in mid-stream, change no reply. Real ranks over gloo, against transformers."""

import json
import random
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from baton import Engine
from baton.utils.errors import RequestError, StartupError
from support.drafts import good_pair
from support.oracle import oracle_for, random_prompt
from support.quantized import quantize
from support.servers import Worker, greedy, in_parallel, running, wait_until, with_doubles
from support.stages import QUICK_INTEGRATION, in_integration, require
from support.topologies import Fleet, check_hand_offs, dp_attention
from support.trainer import Trainer
from support.variants import as_fp8

pytestmark = QUICK_INTEGRATION

integration = pytest.mark.stage("integration")

EPLB = {"enable_eplb": True, "eplb_rebalance_num_iterations": 4}
PROMPTS = [random_prompt(length) for length in (1, 9, 30)]
GRAPHS = Path(__file__).parents[2] / "support" / "replayed_graphs"


def spread(ranks, redundant, **flags):
    return dp_attention(ranks, ranks, ep=ranks, ep_num_redundant_experts=redundant, **flags)


def rebalances(worker):
    return re.findall(r"Rebalanced .* had (\S+) times the mean load, and now (\S+)", worker.log)


def check_replies_across_rebalances(worker, twin, tokens=40):
    earlier = len(rebalances(worker))
    results = in_parallel(lambda prompt: worker.generate(greedy(prompt, tokens)), PROMPTS)
    for prompt, result in zip(PROMPTS, results, strict=True):
        oracle_for(twin).check_result(prompt, result, tokens, 2e-4)
    figures = rebalances(worker)[earlier:]
    assert len(figures) >= 2 and all(float(after) <= float(before) for before, after in figures), worker.log
    assert "stay where they are" not in worker.log
    worker.assert_clean()


# The models have 8 experts, which 3 ranks do not divide.
@pytest.mark.parametrize(
    "case",
    [
        ("deepseek_v3", None, spread(3, 4)),
        *in_integration(
            ("qwen3_moe", "fp8", dp_attention(4, 2, ep=4, ep_num_redundant_experts=4)),
            ("qwen3_moe", None, dp_attention(4, 2, ep=2, ep_num_redundant_experts=2, ep_dispatch_algorithm="static")),
            ("granitemoe", None, {"tp": 2, "ep": 2, "pp": 2, "ep_num_redundant_experts": 2}),
            ("qwen3_next", None, {"tp": 2, "ep": 2, "dp": 2, "eplb_rebalance_layers_per_chunk": 9}),
            ("gpt_oss", "mxfp4", dp_attention(4, 2, ep=2, ep_num_redundant_experts=2)),
            ("deepseek_v4", None, spread(2, 2)),
            ("deepseek_v32", "modelopt-nvfp4", spread(2, 6)),
        ),
    ],
    ids=str,
)
def test_replies_are_exact_across_rebalances(checkpoint, tmp_path, case):
    family, format, flags = case
    model = twin = checkpoint(family)
    if format:
        model, twin = as_fp8(model, tmp_path) if format == "fp8" else quantize(model, tmp_path, format)
    with running(Worker(model, **flags, **EPLB), timeout_s=240) as worker:
        check_replies_across_rebalances(worker, twin)


@integration
def test_experts_move_whose_parts_begin_in_the_middle_of_a_block(checkpoint, tmp_path):
    model, twin = as_fp8(checkpoint("qwen3_moe", moe_intermediate_size=384, hidden_size=128), tmp_path, (128, 128))
    with running(Worker(model, tp=4, ep=2, ep_num_redundant_experts=2, **EPLB), timeout_s=240) as worker:
        check_replies_across_rebalances(worker, twin)


@integration
@pytest.mark.timeout(900)  # Triton's interpreter
def test_graphs_that_were_captured_before_a_move_serve_after_it(checkpoint):
    require("triton")
    graphs = {"attention_backend": "triton", "cuda_graph_max_bs": 4, "cuda_graph_max_prefill_tokens": 0}
    flags = spread(2, 2, **graphs, max_running_requests=8, env=with_doubles(GRAPHS))
    flags |= EPLB | {"eplb_rebalance_num_iterations": 1}  # so few steps then still find experts to move
    with running(Worker(model := checkpoint("qwen3_moe"), **flags), timeout_s=600) as worker:
        check_replies_across_rebalances(worker, model, tokens=16)
        assert worker.metric("baton:graph_steps_total") >= 15


@integration
@pytest.mark.parametrize("mode", ["normal", "low_latency"])
def test_deepep_dispatches_to_slots(checkpoint, mode):
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 128, "head_dim": 64, "initializer_range": 0.025}
    model = checkpoint("qwen3_moe", num_experts_per_tok=8, **sizes)  # rounding then flips no choice
    flags = spread(2, 2, moe_a2a_backend="deepep", deepep_mode=mode, dtype="bfloat16")
    shuffled = [random.Random(layer).sample([*range(8), 0, 5], 10) for layer in range(layers_of(model))]
    flags["init_expert_location"] = json.dumps({"physical_to_logical_map": shuffled})
    with running(Worker(model, env=with_doubles(GRAPHS.parent / "doubles"), **flags), timeout_s=240) as worker:
        for prompt in PROMPTS:
            oracle_for(model).check_result(prompt, worker.generate(greedy(prompt, 4)), 4, 0.25)


@integration
def test_an_mtp_layer_shares_the_slots(checkpoint, tmp_path):
    pair = good_pair("nextn", checkpoint("deepseek_v3"), tmp_path)
    flags = spread(3, 1, disable_adaptive_speculation=True) | pair.flags | EPLB | {"eplb_rebalance_num_iterations": 2}
    with running(Worker(pair.target, **flags), timeout_s=240) as worker:
        check_replies_across_rebalances(worker, pair.target)
        assert worker.metric("baton:accepted_drafts_total") > worker.metric("baton:draft_verifications_total") / 2 > 0


@integration
def test_a_worker_with_replicas_has_the_same_digest_and_takes_hand_offs(checkpoint, tmp_path):
    Fleet("qwen3_moe", [{}], [spread(2, 8, **EPLB)]).check(checkpoint, tmp_path)


@integration
@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss"])
def test_new_weights_fill_the_slots_where_experts_have_moved(checkpoint, family):
    old, new = checkpoint(family), checkpoint(family, seed=1)
    decode, prefill = Worker(old, "decode", **spread(2, 2), **EPLB), Worker(new, "prefill")
    with running(decode, prefill, timeout_s=240):
        check_replies_across_rebalances(decode, old)
        for route, body in (
            ("/release_memory_occupation", {}),
            ("/resume_memory_occupation", {}),
            ("/update_weights_from_disk", {"model_path": str(new)}),
        ):
            assert decode.post(route, body).ok
        check_hand_offs(prefill, decode, oracle_for(new))
        check_replies_across_rebalances(decode, new)


@integration
def test_a_trainer_is_checked_after_moves(checkpoint):
    model = checkpoint("deepseek_v3")
    stored, name = load_file(model / "model.safetensors"), "model.layers.1.mlp.experts.{}.gate_proj.weight"
    with running(Worker(model, **spread(2, 2), **EPLB), timeout_s=240) as worker:
        trainer = Trainer({lambda route, body: worker.post(route, body).json(): 2})
        try:
            check_replies_across_rebalances(worker, model)
            for expert in range(8):
                (answer,) = trainer.send({name.format(expert) + "s": stored[name.format(expert)]})
                assert "has no tensor" in answer["message"]
        finally:
            trainer.close()


def layers_of(model):
    return json.loads((model / "config.json").read_text())["num_hidden_layers"]


def routed_by_transformers(model, prompts):
    oracle, counts = oracle_for(model).model, 0
    for prompt in prompts:
        with torch.inference_mode():
            logits = torch.stack(oracle(torch.tensor([prompt]), output_router_logits=True).router_logits)
        chosen = logits.topk(oracle.config.num_experts_per_tok).indices.flatten(1)
        counts += torch.stack([layer.bincount(minlength=logits.shape[2]) for layer in chosen])
    rows = iter(counts.tolist())
    return [next(rows) if hasattr(layer.mlp, "experts") else [0] * counts.shape[1] for layer in oracle.model.layers]


def test_a_record_has_the_routing_of_transformers_and_starts_a_balanced_worker(checkpoint, tmp_path):
    model, folder = checkpoint("qwen3_moe"), {"SGLANG_EXPERT_DISTRIBUTION_RECORDER_DIR": str(tmp_path / "records")}
    flags = dp_attention(4, 2, ep=2, expert_distribution_recorder_mode="stat", disable_radix_cache=True)
    with running(Worker(model, env=folder, **flags), timeout_s=240) as worker:
        for action, prompts in (("start", PROMPTS[:1]), ("start", PROMPTS), ("stop", PROMPTS)):
            assert worker.post(f"/{action}_expert_distribution_record").ok
            in_parallel(lambda prompt: worker.generate(greedy(prompt, 1)), prompts)
        file, emptied = (Path(worker.post("/dump_expert_distribution_record").text.strip()) for _ in range(2))
        assert not rebalances(worker)
    assert json.loads(file.read_text()) == {"logical_count": routed_by_transformers(model, PROMPTS)}
    assert file.parent == tmp_path / "records" and not any(map(any, json.loads(emptied.read_text())["logical_count"]))

    with running(Worker(model, **spread(2, 2, init_expert_location=file)), timeout_s=240) as worker:
        oracle_for(model).check_result(PROMPTS[2], worker.generate(greedy(PROMPTS[2], 1)), 1)
        wait_until(lambda: worker.metric("baton:expert_tokens_total") > 0)
        loads = [worker.metric("baton:expert_tokens_total", moe_ep_rank=str(rank)) for rank in range(2)]
        assert max(loads) <= 1.15 * sum(loads) / 2


@integration
def test_an_engine_records_through_the_graphs_of_a_cpu(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_EXPERT_DISTRIBUTION_RECORDER_DIR", str(tmp_path))
    with Engine(model := checkpoint("qwen3_moe"), expert_distribution_recorder_mode="stat") as engine:
        engine.start_expert_distribution_record()
        reply = engine.generate(input_ids=PROMPTS[1], sampling_params={"max_new_tokens": 6, "ignore_eos": True})
        engine.stop_expert_distribution_record()
        counts = json.loads(engine.dump_expert_distribution_record().read_text())["logical_count"]
        assert engine.get_server_info()["kernels"]["step_launch"]["implementation"] == "graph"
    assert counts == routed_by_transformers(model, [[*PROMPTS[1], *reply["output_ids"][:-1]]])


@integration
def test_what_cannot_be_recorded_or_placed_is_refused(checkpoint):
    with Engine(checkpoint("qwen3_moe")) as engine, pytest.raises(RequestError, match="recorder-mode stat"):
        engine.start_expert_distribution_record()
    with pytest.raises(StartupError, match="has no experts"):
        Engine(checkpoint(), enable_eplb=True)
    with pytest.raises(StartupError, match=r"^--init-expert-location does not fit: [^\n]*8 slots[^\n]*$"):
        Engine(checkpoint("qwen3_moe"), init_expert_location='{"physical_to_logical_map": [[0, 1]]}')

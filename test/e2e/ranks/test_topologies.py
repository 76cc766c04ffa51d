"""Any topology hands off to any other, for every family, and the answers are transformers'."""

from pathlib import Path

import pytest
import torch

from support.netns import private_network
from support.oracle import oracle_for, random_prompt
from support.servers import Worker, greedy, running, with_doubles
from support.stages import QUICK_INTEGRATION, in_integration, require
from support.topologies import Fleet, dp_attention

pytestmark = QUICK_INTEGRATION

INT4 = ("awq", "gptq")  # the C++ kernel rounds its inputs to 16 bits, which these cases show

integration = pytest.mark.stage("integration")

EVERY_TP = [{}, {"tp": 2}, {"tp": 4}]  # the models have two KV heads
CHECKSUMS = {"disaggregation_enable_kv_checksum": True}
BIASES = {"attention_bias": True, "mlp_bias": True}

# The first of the two stages has no layer with pages.
QUICK = Fleet("qwen3_next", [{"pp": 2}], [{"tp": 4, "page_size": 6, **CHECKSUMS}], {"vocab_size": 291})
FLEETS = [
    Fleet("qwen2", EVERY_TP, EVERY_TP, {"vocab_size": 289}),
    Fleet("qwen3_next", EVERY_TP, EVERY_TP),
    Fleet("llama", [{"tp": 2, "pp": 2, **CHECKSUMS}], [{"dp": 2, "page_size": 16}], BIASES),
    Fleet("qwen3", [dp_attention(2, 2)], [{"tp": 2}], fp8=True),
    Fleet("mistral", [{"dp": 2, "page_size": 6}], [{"tp": 2}]),
    Fleet("gemma3", [{"tp": 2, "dp": 2}], [{"pp": 3}]),
    Fleet("granite", [{"tp": 2}], [{"pp": 2, "disable_overlap_schedule": True}], {"tie_word_embeddings": True}),
    Fleet("granitemoe", [{"tp": 2, "ep": 2}], [dp_attention(2, 2)]),
    Fleet("qwen3_moe", [dp_attention(4, 2, ep=4)], [{"tp": 2}], fp8=True),
    Fleet("deepseek_v2", [{"tp": 2, **CHECKSUMS}], [dp_attention(2, 2, ep=2, pp=2)]),
    Fleet("deepseek_v3", [{"pp": 3}], [dp_attention(4, 2, ep=2, page_size=6)], fp8=True),
    Fleet("qwen3_5", [{"tp": 2}], [{"pp": 4}]),  # the last stage has no layer with a state
    Fleet("qwen3_5_moe", [dp_attention(4, 2)], [dp_attention(2, 2, ep=2)]),
    Fleet("deepseek_v32", [{"tp": 2, **CHECKSUMS}], [dp_attention(2, 2, ep=2, pp=2)], format="modelopt-nvfp4"),
    Fleet("glm_moe_dsa", [{"pp": 2}], [dp_attention(4, 2, ep=2, page_size=6)], format="ct-int4-experts"),
    Fleet("deepseek_v4", [{"pp": 3}], [dp_attention(2, 2, ep=2), {"tp": 4, "page_size": 6}]),
    Fleet("deepseek_v4", [{"tp": 2, **CHECKSUMS}], [{"pp": 2}], format="fp8-fp4-experts"),
    Fleet("gpt_oss", [{"tp": 2, "pp": 2}], [dp_attention(2, 2, ep=2)], format="mxfp4"),
    Fleet("glm4_moe", [{"tp": 2}], [dp_attention(2, 2, pp=2)], format="awq"),
    Fleet("glm4_moe_lite", [{"pp": 2}], [{"tp": 2, "ep": 2}], format="ct-fp8-channel"),
    Fleet("minimax_m2", [{"tp": 4}], [{"tp": 2, "ep": 2}], format="gptq"),
]
WITH_GRAPHS = [
    Fleet("qwen3_next", [{}], [{"tp": 2, "pp": 2}]),
    Fleet("deepseek_v3", [{}], [dp_attention(2, 2, ep=2)]),
    Fleet("qwen3_moe", [{}], [dp_attention(2, 2, pp=2)]),
    Fleet("granitemoe", [{}], [dp_attention(4, 2, ep=4)]),
    Fleet("deepseek_v4", [{}], [dp_attention(2, 2, ep=2)]),
]


@pytest.mark.parametrize("fleet", [QUICK, *in_integration(*FLEETS)], ids=str)
def test_hand_offs_are_exact(fleet, checkpoint, tmp_path):
    in_fp32 = {"BATON_SKIP_LIBRARIES": "cpp"} if fleet.format in INT4 else None
    fleet.check(checkpoint, tmp_path, env=in_fp32)


@pytest.mark.stage("integration")
@pytest.mark.parametrize("fleet", [fleet for fleet in FLEETS if fleet.format in INT4], ids=str)
def test_hand_offs_with_the_cpp_kernel_for_int4_are_within_its_rounding(fleet, checkpoint, tmp_path):
    fleet.check(checkpoint, tmp_path, tolerance=1e-3)


@integration
@pytest.mark.parametrize(("transport", "module"), [("mooncake", "mooncake.engine"), ("nixl", "nixl_cu13")])
def test_slices_of_heads_travel_over_each_transport(checkpoint, tmp_path, transport, module):
    require(module)
    fleet = Fleet("qwen3_next", [{"tp": 2}], [{}, {"tp": 4}])
    with private_network():
        fleet.check(checkpoint, tmp_path, disaggregation_transfer_backend=transport)


def with_graphs():
    require("triton")
    env = with_doubles(Path(__file__).parents[2] / "support" / "replayed_graphs")
    return {"attention_backend": "triton", "cuda_graph_max_bs": 4, "max_running_requests": 8, "env": env}


@integration
@pytest.mark.timeout(900)  # Triton's interpreter
@pytest.mark.parametrize("fleet", WITH_GRAPHS, ids=str)
def test_ranks_replay_padded_graphs_in_step(fleet, checkpoint, tmp_path):
    graphs = with_graphs() | {"disaggregation_peer_timeout": 60, "cuda_graph_max_prefill_tokens": 0}
    fleet = Fleet(fleet.family, [{"disaggregation_peer_timeout": 60}], [options | graphs for options in fleet.decodes])
    (graph_steps,) = fleet.check(checkpoint, tmp_path, lengths=(2, 9, 19), new_tokens=4, timeout_s=600)
    assert graph_steps >= 4


@integration
@pytest.mark.timeout(900)
@pytest.mark.parametrize("fleet", WITH_GRAPHS[:3], ids=str)
def test_no_prompt_takes_a_rank_out_of_its_graphs(fleet, checkpoint):
    model, prompts = checkpoint(fleet.family), [random_prompt(length) for length in (2, 19, 3, 9)]
    flags = fleet.decodes[0] | with_graphs() | {"chunked_prefill_size": 12, "skip_server_warmup": True}
    with running(Worker(model, **flags), timeout_s=600) as worker:
        for batch in (prompts[:1], prompts[1:]):
            replies = worker.post("/generate", greedy(batch, 3), timeout=600).json()
            for prompt, reply in zip(batch, replies, strict=True):
                oracle_for(model).check_result(prompt, reply, 3)
        assert worker.metric("baton:graph_steps_total") >= worker.metric("baton:steps_total") > 0
        worker.assert_clean()


@integration
def test_embeddings_come_from_the_last_stage(checkpoint):
    model, prompts = checkpoint("qwen3"), [random_prompt(length) for length in (1, 8, 9, 30)]
    with running(Worker(model, is_embedding=True, tp=2, pp=2, chunked_prefill_size=8)) as worker:
        results = worker.post("/encode", {"input_ids": prompts}).json()
        worker.assert_clean()
    for prompt, result in zip(prompts, results, strict=True):
        hidden = oracle_for(model).model.model(torch.tensor([prompt])).last_hidden_state[0, -1]
        assert result["embedding"] == pytest.approx((hidden / hidden.norm()).tolist(), abs=2e-5)

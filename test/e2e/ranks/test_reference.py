"""The commands with which SGLang's users serve DeepSeek-V3.1 on two nodes of eight GPUs."""

import re
from contextlib import contextmanager
from pathlib import Path

import pytest

from baton.config.server_args import ServerArgs
from baton.config.worker_parser import WorkerParser
from baton.parallel.topology import Topology
from support.drafts import with_mtp
from support.netns import private_network
from support.oracle import oracle_for, random_prompt
from support.servers import SglangRouter, Worker, free_port, greedy, in_parallel, running, with_doubles
from support.stages import QUICK_INTEGRATION
from support.topologies import check_a_burst_of_aborts
from support.variants import as_fp8

pytestmark = QUICK_INTEGRATION

BOTH = """
    --model /models/DeepSeek-V3.1-Terminus --served-model-name deepseek-v3.1 --trust-remote-code
    --host 0.0.0.0 --port 30000 --watchdog-timeout 1000000 --tp 8 --page-size 64
    --disaggregation-ib-device mlx5_0,mlx5_1,mlx5_2,mlx5_3,mlx5_4,mlx5_5,mlx5_6,mlx5_7
"""
PREFILL = """
    --disaggregation-mode prefill --attention-backend=fa3 --disable-cuda-graph --chunked-prefill-size=32768
    --dp 8 --enable-dp-attention --ep 8 --moe-a2a-backend deepep --deepep-mode normal
    --max-running-requests=512 --mem-fraction-static=0.7
"""
DECODE = """
    --disaggregation-mode decode --tool-call-parser deepseekv3 --chat-template FILE.jinja
    --speculative-algorithm EAGLE --speculative-num-steps=2 --speculative-eagle-topk=1 --speculative-num-draft-tokens=3
    --max-running-requests=128 --cuda-graph-max-bs 128 --mem-fraction-static=0.8
"""

TEMPLATE = "{% for message in messages %}{{ message['role'] }} says {{ message['content'] }}. {% endfor %}Reply:"


def flags_of(command):
    """As the options of a `Worker`."""
    found = re.findall(r"--([\w-]+)(?:[ =]([^\s-]\S*))?", BOTH + command)
    return {name.replace("-", "_"): value or True for name, value in found}


def published(source, folder):
    """In FP8 with a multi-token-prediction layer, and the dequantized twin of the model alone."""
    return as_fp8(with_mtp(source, folder / "mtp"), folder / "both")[0], as_fp8(source, folder / "alone")[1]


@contextmanager
def deployment(model, folder, prefill_flags, **flags):
    """Two ranks a side, on loopback, with a pool that suits a test."""
    (template := folder / "chat.jinja").write_text(TEMPLATE)
    flags |= {"model": model, "host": "127.0.0.1", "tp": 2, "disaggregation_ib_device": None, "max_total_tokens": 8192}
    flags |= {"disaggregation_bootstrap_port": None}
    own = {"dp": 2, "ep": 2, "attention_backend": "torch_native", **prefill_flags}, {"chat_template": template}

    def start(command, own):
        options = flags_of(command) | flags | own | {"port": free_port()}
        return Worker(options.pop("model"), options.pop("disaggregation_mode"), **options)

    with (
        private_network(),  # in which the default bootstrap port is free
        running(*map(start, (PREFILL, DECODE), own)) as (prefill, decode),
        running(SglangRouter([prefill], [decode])) as router,
    ):
        yield prefill, decode, router
        for worker in (prefill, decode):
            worker.assert_clean()
            assert worker.metric("baton:handoff_failures_total") == 0


def check_chats(router, decode, oracle, new_tokens, tolerance):
    def chat(messages):
        lengths = {"min_tokens": new_tokens, "max_tokens": new_tokens}
        body = {"model": "deepseek-ai/DeepSeek-V3.1-Terminus", "messages": messages, "temperature": 0, "logprobs": True}
        response = router.post("/v1/chat/completions", body | lengths)
        assert response.status_code == 200, response.text
        return response.json()

    chats = [[{"role": "user", "content": "".join(map(chr, random_prompt(370, seed, 128)))}] for seed in range(6)]
    prompts = [oracle.tokenizer.apply_chat_template(c, chat_template=TEMPLATE, return_dict=False) for c in chats]
    for prompt, reply in zip(prompts, in_parallel(chat, chats), strict=True):
        assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (len(prompt), new_tokens)
        expected = oracle.logits(prompt, [0]).log_softmax(-1).max().item()
        assert reply["choices"][0]["logprobs"]["content"][0]["logprob"] == pytest.approx(expected, abs=tolerance)
    # Only decode has the head, and so it computes each prompt's tail.
    assert decode.computed_tokens() == len(chats) * (128 + 1) and decode.metric("baton:draft_verifications_total") > 0
    prompt = random_prompt(400)
    oracle.check_result(prompt, router.generate(greedy(prompt, new_tokens)), new_tokens, tolerance)


def test_the_commands_parse_unchanged():
    prefill, decode = (ServerArgs(**WorkerParser().read((BOTH + command).split())) for command in (PREFILL, DECODE))
    assert (prefill.topology, decode.topology) == (Topology(tp=8, dp=8, ep=8), Topology(tp=8))
    assert (prefill.deepep_mode, decode.cuda_graph_max_bs) == ("normal", 128)
    assert (prefill.max_drafts, decode.max_drafts, decode.tool_call_parser) == (0, 2, "deepseekv3")


def test_they_serve_behind_the_router(checkpoint, tmp_path):
    model, twin = published(checkpoint("deepseek_v3"), tmp_path)
    with deployment(model, tmp_path, {"moe_a2a_backend": "none"}) as (prefill, decode, router):
        check_chats(router, decode, oracle_for(twin), new_tokens=8, tolerance=2e-4)
        prefill.assert_clean()
        for rank in (0, 1):
            for name in ("timed", "wait_seconds", "move_seconds"):
                assert prefill.metric(f"baton:dispatch_{name}_total", tp_rank=str(rank)) > 0
        choices = [prefill.metric("baton:expert_tokens_total", expert=str(n), tp_rank=str(n // 4)) for n in range(8)]
        assert sum(choices) == prefill.computed_tokens() * 2 * 3  # layers with experts, and choices in each


@pytest.mark.stage("integration")
def test_they_serve_through_deepep(checkpoint, tmp_path):
    # DeepEP takes only bf16, whose rounding would flip a close choice between experts; so every token takes all.
    model, twin = published(checkpoint("deepseek_v3", num_experts_per_tok=8, topk_group=4), tmp_path)
    env = with_doubles(Path(__file__).parents[2] / "support" / "doubles")
    with deployment(model, tmp_path, {"env": env}, dtype="bfloat16") as (_, decode, router):
        check_chats(router, decode, oracle_for(twin), new_tokens=60, tolerance=0.25)


@pytest.mark.stage("integration")
def test_a_burst_of_aborts_never_splits_their_ranks(checkpoint, tmp_path):
    model, twin = published(checkpoint("deepseek_v3"), tmp_path)
    with deployment(model, tmp_path, {"moe_a2a_backend": "none"}) as (prefill, decode, _):
        check_a_burst_of_aborts(prefill, decode, oracle_for(twin))

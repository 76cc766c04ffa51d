"""Diffusion models as users reach them: through routers, hand-offs and tiers, and on workers that fail."""

import itertools
import json

import pytest

from support.diffusion import Rule, with_rule
from support.oracle import oracle_for, random_prompt
from support.servers import Gateway, SglangRouter, Worker, events, in_parallel, running, wait_until
from support.stages import QUICK_INTEGRATION
from support.topologies import hand_off

pytestmark = [pytest.mark.stage("integration"), pytest.mark.timeout(600)]

SEEDS = itertools.count()


def body(prompt, new_tokens, **sampling):
    sampling = {"max_new_tokens": new_tokens, "temperature": 0, "ignore_eos": True} | sampling
    return {"input_ids": prompt, "sampling_params": sampling}


@pytest.fixture(scope="module")
def model(diffusion):
    return diffusion("sdar", max_position_embeddings=2048)


@pytest.fixture(scope="module")
def pair(model):
    prefill = Worker(model.folder, "prefill", page_size=6, chunked_prefill_size=10)
    with running(prefill, Worker(model.folder, "decode", dllm_algorithm="LowConfidence")) as both:
        yield both


def check_hand_offs(prefill, decode, model, rule=Rule()):  # noqa: B008
    """Only whole blocks move, and the one with a prompt's last token does not."""
    lengths = (1, *range(model.block, 2 * model.block + 2), 61)
    prompts, before = [random_prompt(n, next(SEEDS)) for n in lengths], decode.metric("baton:handoff_tokens_total")
    results = in_parallel(lambda prompt: hand_off(prefill, decode, body(prompt, 10)), prompts)
    assert [result["output_ids"] for result in results] == [model.reply(prompt, 10, rule) for prompt in prompts]
    moved = decode.metric("baton:handoff_tokens_total") - before
    assert moved == sum((n - 1) // model.block * model.block for n in lengths) and decode.fallbacks() == 0
    for worker in (prefill, decode):
        worker.assert_clean()


@QUICK_INTEGRATION
def test_prompts_that_end_anywhere_in_a_block_are_handed_off(pair, model):
    check_hand_offs(*pair, model)


@pytest.mark.parametrize(
    ("family", "block", "prefill_flags", "decode_flags"),
    [
        ("llada2_moe", 12, {"pp": 2}, {"tp": 2}),
        ("llada2_dense", 4, {"tp": 2}, {"pp": 2}),
        ("sdar_moe", 4, {}, {"tp": 2, "attn_dp_size": 2, "ep": 2}),
    ],
)
def test_several_ranks_change_nothing(diffusion, tmp_path, family, block, prefill_flags, decode_flags):
    model, rule = diffusion(family, block), Rule(0.6, 0.3, 2)
    decode = Worker(model.folder, "decode", **decode_flags, **with_rule(tmp_path, rule))
    with running(Worker(model.folder, "prefill", **prefill_flags), decode, timeout_s=300) as both:
        check_hand_offs(*both, model, rule)


@pytest.mark.parametrize("kind", [Gateway, SglangRouter])
def test_a_chat_streams_by_blocks_and_stops_at_a_string(pair, model, kind):
    messages, tokenizer = [{"role": "user", "content": "hello there"}], oracle_for(model.source).tokenizer
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    chat = {"model": str(model.folder), "messages": messages, "max_tokens": 24, "temperature": 0, "ignore_eos": True}
    with running(kind([pair[0]], [pair[1]])) as router:
        lengths = [len(event["output_ids"]) for event in events(router.stream(body(prompt, 24)))]
        assert all((len(prompt) + length) % 4 == 0 for length in lengths[:-1]) and lengths[-1] == 24
        text = router.post("/v1/chat/completions", chat).json()["choices"][0]["message"]["content"]
        assert text == tokenizer.decode(model.reply(prompt, 24), skip_special_tokens=True)
        stop = text[5:8]
        (choice,) = router.post("/v1/chat/completions", chat | {"stop": stop}).json()["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (text[: text.index(stop)], "stop")
    assert pair[1].fallbacks() == 0


@pytest.mark.parametrize(
    "field",
    [
        {"logprobs": True},
        {"frequency_penalty": 0.5},
        {"presence_penalty": 0.5},
        {"repetition_penalty": 1.1},
        {"response_format": {"type": "json_object"}},
        {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "required"},
    ],
    ids=lambda field: next(iter(field)),
)
def test_a_field_without_meaning_gets_a_400_that_says_so(pair, field):
    chat = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 4, "frequency_penalty": 0}
    with running(Gateway([pair[0]], [pair[1]])) as gateway:
        for server in (gateway, pair[1]):
            refused = server.post("/v1/chat/completions", chat | field)
            assert refused.status_code == 400 and "has no meaning for a diffusion model" in refused.text
            assert server.post("/v1/chat/completions", chat).ok


@pytest.mark.parametrize("ending", ["kill", "terminate"])
def test_a_stream_goes_on_elsewhere_as_if_nothing_had_happened(diffusion, ending):
    """A block takes many passes, so its worker all but surely ends in the middle of one."""
    model, prompt = diffusion("sdar", 32, max_position_embeddings=2048), random_prompt(45)
    decodes, request = [Worker(model.folder, "decode") for _ in range(2)], body(prompt, 1200, temperature=1.5)
    request["sampling_params"]["sampling_seed"] = 5
    with running(prefill := Worker(model.folder, "prefill"), *decodes), running(Gateway([prefill], decodes)) as gateway:
        gateway.wait_for_workers()
        next(stream := events(gateway.stream(request)))
        (victim,) = (worker for worker in decodes if worker.load()["num_running_reqs"])
        victim.kill() if ending == "kill" else victim.process.terminate()
        reply = list(stream)[-1]["output_ids"]
        moves = [gateway.metric(f"baton:{name}_total") for name in ("resumed_streams", "migrations")]
        assert moves == ([1, 0] if ending == "kill" else [0, 1])
        assert reply == gateway.generate(request)["output_ids"] and len(reply) == 1200


def test_a_greedy_reply_after_a_failover_equals_the_plain_loop(diffusion, tmp_path):
    model, prompt = diffusion("sdar", 32, max_position_embeddings=2048), random_prompt(7)
    rule = Rule(0.95, 0.9, 1, penalty_lambda=50)  # or the reply would soon repeat one token
    decodes = [Worker(model.folder, "decode", **with_rule(tmp_path, rule)) for _ in range(2)]
    with running(prefill := Worker(model.folder, "prefill"), *decodes), running(Gateway([prefill], decodes)) as gateway:
        gateway.wait_for_workers()
        next(stream := events(gateway.stream(body(prompt, 1500))))
        (victim,) = (worker for worker in decodes if worker.load()["num_running_reqs"])
        victim.kill()
        reply = list(stream)[-1]["output_ids"]
        assert gateway.metric("baton:resumed_streams_total") == 1
        (other,) = (worker for worker in decodes if worker is not victim)
        before = len(reply) - int(other.metric("sglang:generation_tokens_total"))
    assert (after := reply[before : before + 64]) == model.reply(prompt + reply[:before], 64, rule)
    assert before >= 25 and len(set(after)) > 1


def test_another_worker_finds_the_blocks_in_the_store(model, tmp_path):
    tiers = {"hicache_storage_backend": "file", "hicache_storage_prefetch_policy": "wait_complete"}
    tiers["hicache_storage_backend_extra_config"] = json.dumps({"file_storage_path": str(tmp_path / "store")})
    prompt, other_size = random_prompt(50), with_rule(tmp_path, Rule(), block_size=2)
    workers = [Worker(model.folder, **tiers | flags) for flags in ({}, {}, other_size)]
    with running(*workers) as (first, second, halved):
        first.generate(body(prompt, 6))
        wait_until(lambda: len([file for file in (tmp_path / "store").rglob("*") if file.is_file()]) >= 12)
        results = [worker.generate(body(prompt, 6)) for worker in (second, halved)]
    assert [result["meta_info"]["cached_tokens"] for result in results] == [48, 0]
    assert [r["output_ids"] for r in results] == [each.reply(prompt, 6) for each in (model, model._replace(block=2))]


@pytest.mark.parametrize(
    ("is_diffusion", "flags", "complaint"),
    [
        (False, {"dllm_algorithm": "LowConfidence"}, "is no diffusion model"),
        (True, {"speculative_algorithm": "NGRAM"}, "--speculative-algorithm has no meaning"),
        (True, {"dllm_algorithm_config": "absent.yaml"}, "give YAML with any of block_size, threshold"),
    ],
)
def test_a_flag_that_does_not_fit_stops_the_start(checkpoint, model, is_diffusion, flags, complaint):
    with Worker(model.folder if is_diffusion else checkpoint(), **flags) as worker:
        assert worker.process.wait(60) == 2 and complaint in worker.log

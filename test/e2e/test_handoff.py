"""A prefill and a decode worker give transformers' answers, behind either router and over each transport."""

from contextlib import ExitStack
from dataclasses import dataclass

import pytest

from support.netns import private_network
from support.oracle import Oracle, oracle_for, random_prompt
from support.servers import ROUTERS, Server, Worker, events, greedy, in_parallel, running
from support.stages import in_integration, require

PAGE = 4
POOL = 256
BLOCK_BYTES = 2 * 2 * 2 * PAGE * 16 * 4  # heads, layers, K and V, tokens, dimensions, fp32


@dataclass
class Pair:
    prefill: Worker
    decode: Worker
    routers: dict[str, Server]
    oracle: Oracle
    transport: str


@pytest.fixture(scope="module", params=["tcp", *in_integration("mooncake", "nixl")])
def pair(request, checkpoint):
    transport, model = request.param, checkpoint("llama")
    options = {"disaggregation_transfer_backend": transport, "max_total_tokens": POOL, "page_size": PAGE}
    with ExitStack() as stack:
        if transport != "tcp":
            require({"mooncake": "mooncake.engine", "nixl": "nixl_cu13"}[transport])
            stack.enter_context(private_network())
        prefill, decode = stack.enter_context(
            running(
                Worker(model, "prefill", chunked_prefill_size=8, **options),
                Worker(model, "decode", num_reserved_decode_tokens=0, chunked_prefill_size=8, **options),
            )
        )
        always = {"gateway": {"local_prefill_tokens": 0}}  # or its timings would choose which turns are handed off
        starting = (kind([prefill], [decode], **always.get(name, {})) for name, kind in ROUTERS.items())
        routers = stack.enter_context(running(*starting))
        yield Pair(prefill, decode, dict(zip(ROUTERS, routers, strict=True)), oracle_for(model), transport)


@pytest.fixture(params=ROUTERS)
def router(request, pair):
    """Each test starts with cold caches, and must end with no block held and no fallback run."""
    assert pair.routers["gateway"].post("/flush_cache?timeout=5").ok
    yield pair.routers[request.param]
    for worker in (pair.prefill, pair.decode):
        worker.assert_clean()
        assert worker.metric("baton:handoff_failures_total") == 0
    assert f"over {pair.transport}" in pair.decode.log


class Change:
    """How the workers' counters have moved since this was made."""

    def __init__(self, pair):
        self._pair = pair
        self._before = self._read()

    def _read(self):
        prefill, decode = self._pair.prefill, self._pair.decode
        return {
            "prefill_computed": prefill.computed_tokens(),
            "decode_computed": decode.computed_tokens(),
            "retractions": decode.metric("sglang:num_retracted_requests_total"),
            "sent_bytes": prefill.metric("baton:handoff_bytes_total"),
            "received_bytes": decode.metric("baton:handoff_bytes_total"),
            "received_tokens": decode.metric("baton:handoff_tokens_total"),
        }

    def __getitem__(self, name):
        return self._read()[name] - self._before[name]


def pages(tokens):
    return -(-tokens // PAGE)


def test_decode_computes_one_token_of_the_prompt(pair, router):
    change, prompt = Change(pair), random_prompt(43)
    result = router.generate(greedy(prompt, 12))
    pair.oracle.check_result(prompt, result, 12)
    assert (change["prefill_computed"], change["decode_computed"]) == (42, 1)
    assert change["sent_bytes"] == change["received_bytes"] == pages(42) * BLOCK_BYTES
    assert result["meta_info"]["handoff"]["tokens"] == 42
    for worker in (pair.prefill, pair.decode):
        for name in ("total_mb", "speed_gb_s", "latency_ms", "bootstrap_ms", "alloc_ms"):
            assert worker.metric(f"sglang:kv_transfer_{name}_count") >= 1


def test_every_length_in_mixed_and_chunked_batches(pair, router):
    prompts = [random_prompt(length) for length in range(1, 71)]
    change = Change(pair)
    results = in_parallel(lambda prompt: router.generate(greedy(prompt, 3)), prompts)
    for prompt, result in zip(prompts, results, strict=True):
        pair.oracle.check_result(prompt, result, 3)
    assert change["received_tokens"] == sum(len(prompt) - 1 for prompt in prompts)
    assert change["received_bytes"] == sum(pages(len(prompt) - 1) for prompt in prompts) * BLOCK_BYTES


def test_only_what_decode_lacks_travels(pair, router):
    first = random_prompt(30)
    reply = router.generate(greedy(first, 7))["output_ids"]
    second = first + reply + random_prompt(10)
    change, read_before = Change(pair), pair.prefill.metric("baton:prefetched_tokens_total")
    result = router.generate(greedy(second, 5))
    pair.oracle.check_result(second, result, 5)
    assert result["meta_info"]["cached_tokens"] == 36  # the pages of the first prompt and of its reply
    assert change["received_tokens"] == 46 - 36
    # Prefill has the first prompt's full pages. Behind the gateway it may read the reply's from decode.
    assert change["prefill_computed"] + pair.prefill.metric("baton:prefetched_tokens_total") - read_before == 46 - 28
    assert change["decode_computed"] == 1


def test_a_prompt_that_decode_has_needs_no_transfer(pair, router):
    prompt = random_prompt(33)
    first = router.generate(greedy(prompt, 4))
    change = Change(pair)
    second = router.generate(greedy(prompt, 4))
    assert second["output_ids"] == first["output_ids"]
    assert (change["received_bytes"], change["decode_computed"]) == (0, 1)


def test_retracted_requests_finish_right(pair, router):
    prompts = [random_prompt(20, seed) for seed in range(4)]
    change = Change(pair)
    results = router.generate(greedy(prompts, 150))  # each fits the pool alone, and no two together
    for prompt, result in zip(prompts, results, strict=True):
        pair.oracle.check_result(prompt, result, 150)
    assert change["retractions"] == sum(result["meta_info"]["num_retractions"] for result in results) > 0
    assert change["received_tokens"] == 4 * 19  # a retracted request does not ask again


def test_samples_share_one_hand_off(pair, router):
    prompts, change = [random_prompt(22), random_prompt(15)], Change(pair)
    results = router.generate(greedy(prompts, 6, n=3))
    for index, result in enumerate(results):
        pair.oracle.check_result(prompts[index // 3], result, 6)
    assert len(results) == change["decode_computed"] == 6
    assert change["prefill_computed"] == change["received_tokens"] == 21 + 14


def test_a_stream_equals_the_whole_reply(pair, router):
    prompt = random_prompt(25)
    with router.stream(greedy(prompt, 10)) as response:
        streamed = list(events(response))
    assert [event["meta_info"]["completion_tokens"] for event in streamed] == list(range(1, 11))
    pair.oracle.check_result(prompt, streamed[-1], 10)
    assert streamed[-1]["text"] == pair.oracle.tokenizer.decode(streamed[-1]["output_ids"], skip_special_tokens=True)


def test_a_request_may_take_the_whole_pool(pair, router):
    prompt = random_prompt(POOL - 2)
    pair.oracle.check_result(prompt, router.generate(greedy(prompt, 2)), 2)

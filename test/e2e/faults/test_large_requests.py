"""Requests that ask for more than most: many alternatives to each token, or all the blocks of a rank."""

import pytest

from support.oracle import oracle_for, random_prompt
from support.servers import ROUTERS, Worker, greedy, in_parallel, running
from support.stages import QUICK_INTEGRATION
from support.topologies import dp_attention, hand_off

pytestmark = QUICK_INTEGRATION

POOL = 256


@pytest.fixture(scope="module")
def oracle(checkpoint):
    return oracle_for(checkpoint("qwen3_moe"))


@pytest.fixture(scope="module")
def workers(checkpoint):
    model, flags = checkpoint("qwen3_moe"), {"max_total_tokens": POOL, "num_reserved_decode_tokens": 0}
    prefill = Worker(model, "prefill", chunked_prefill_size=8)
    with running(prefill, Worker(model, "decode", **flags, **dp_attention(2, 2, ep=2))) as workers:
        yield workers


@pytest.fixture
def pair(workers):
    for worker in workers:
        assert worker.post("/flush_cache?timeout=5").ok
    yield workers
    for worker in workers:
        worker.assert_clean()
    assert workers[1].fallbacks() == 0


@pytest.fixture(params=ROUTERS)
def router(request, pair):
    with running(ROUTERS[request.param](pair[:1], pair[1:])) as router:
        yield router


def test_every_token_has_its_alternatives_the_first_included(router, oracle):
    def check(count):
        prompt = random_prompt(20, count)
        result = router.generate(greedy(prompt, 6) | {"return_logprob": count is not None, "top_logprobs_num": count})
        assert result["output_ids"] == oracle.greedy(prompt, 6) and "handoff" in result["meta_info"]
        if count is not None:
            oracle.check_result(prompt, result, 6)
        if count:
            rows = oracle.logits(prompt, result["output_ids"]).log_softmax(-1)
            for row, entries in zip(rows, result["meta_info"]["output_top_logprobs"], strict=True):
                values, tokens, _ = map(list, zip(*entries, strict=True))
                assert values == pytest.approx(row.topk(count).values.tolist(), abs=2e-4)
                assert values == pytest.approx(row[tokens].tolist(), abs=2e-4)

    in_parallel(check, (None, 0, 5, 20, 129))


def test_an_echo_scores_the_whole_prompt_though_both_sides_have_it_cached(router, oracle):
    text = "All of this is in the cache by the second time."
    prompt, body = oracle.tokenizer.encode(text), {"model": "m", "prompt": text, "temperature": 0, "max_tokens": 2}
    scored = prompt[1:] + oracle.greedy(prompt, 2)
    assert router.post("/v1/completions", body).ok
    for _ in range(2):
        response = router.post("/v1/completions", body | {"echo": True, "logprobs": 1})
        assert response.status_code == 200, response.text
        first, *values = response.json()["choices"][0]["logprobs"]["token_logprobs"]
        assert first is None
        oracle.check_sampled(prompt[:1], scored, values)


def test_a_full_dp_rank_freezes_neither_itself_nor_its_partner(pair, oracle):
    def run(job):
        rank, prompt = job
        result = hand_off(*pair, greedy(prompt, 150) | {"routed_dp_rank": rank})  # fits alone, and no two together
        oracle.check_result(prompt, result, 150)
        return result["meta_info"]["num_retractions"]

    *crowded, alone = in_parallel(run, [(seed // 4, random_prompt(20, seed)) for seed in range(5)])
    assert sum(crowded) > 0 == alone
    never = greedy(random_prompt(20), POOL) | {"routed_dp_rank": 0} | pair[0].address(1)
    assert pair[1].post("/generate", never, timeout=5).status_code == 400

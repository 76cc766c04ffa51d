"""Replies with so many logprobs that they are written in slices, and batches that share what is large."""

import json
import re

import pytest

import baton
from baton.server.api.reply import NUMBERS_AT_ONCE
from support.oracle import oracle_for, random_prompt
from support.servers import Gateway, SglangRouter, Worker, events, greedy, running

pytestmark = pytest.mark.stage("integration")

TOP, TOKENS = 20, 120
TEXT = "All of this is scored, é and € too. " * 4
streamed_and_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
one_and_several = pytest.mark.parametrize("n", [1, 3])
assert TOP * TOKENS > NUMBERS_AT_ONCE


@pytest.fixture(scope="module")
def oracle(checkpoint):
    return oracle_for(checkpoint())


@pytest.fixture(scope="module")
def pair(checkpoint):
    with running(*(Worker(checkpoint(), mode, max_total_tokens=8192) for mode in ("prefill", "decode"))) as workers:
        yield workers


@pytest.fixture(scope="module", params=[None, Gateway, SglangRouter], ids=["worker", "gateway", "sglang-router"])
def server(request, pair):
    if request.param is None:
        yield pair[1]
    else:
        with running(request.param(pair[:1], pair[1:])) as router:
            yield router


def parts_of(server, route, body, stream):
    with server.post(route, {"model": "m", "stream": stream} | body) as response:
        assert response.status_code == 200, response.text
        return list(events(response)) if stream else [json.loads(response.content)]


def rows_of(oracle, prompt, reply):
    return oracle.logits(prompt, reply).log_softmax(-1)


def check_tops(rows, tops):
    assert len(tops) == len(rows)
    for row, values in zip(rows, tops, strict=True):
        assert values == pytest.approx(row.topk(TOP).values.tolist(), abs=1e-3)


def scored(prompt, n):
    return greedy(prompt, TOKENS, n=n) | {"top_logprobs_num": TOP, "logprob_start_len": 0, "token_ids_logprob": [5, 9]}


def last_results(parts):
    results = parts[0] if isinstance(parts[0], list) else {part.get("index"): part for part in parts}.values()
    return list(results)


def check_scored(oracle, prompt, result):
    oracle.check_result(prompt, result, TOKENS, 1e-3)
    info, tokens = result["meta_info"], prompt[1:] + result["output_ids"]
    own, tops, chosen = (
        info[f"input_{name}_logprobs"][1:] + info[f"output_{name}_logprobs"] for name in ("token", "top", "token_ids")
    )
    rows = rows_of(oracle, prompt[:1], tokens)
    oracle.check_sampled(prompt[:1], tokens, [value for value, _, _ in own], 1e-3)
    check_tops(rows, [[value for value, _, _ in entries] for entries in tops])
    values = [value for entries in chosen for value, _, _ in entries]
    assert values == pytest.approx(rows[:, [5, 9]].flatten().tolist(), abs=1e-3)


@streamed_and_not
@one_and_several
def test_generate(server, oracle, n, stream):
    prompt = random_prompt(TOKENS)
    results = last_results(parts_of(server, "/generate", scored(prompt, n), stream))
    assert len(results) == n
    for result in results:
        check_scored(oracle, prompt, result)


def test_the_engine(checkpoint, oracle):
    prompt = random_prompt(TOKENS)
    with baton.Engine(checkpoint(), device="cpu", max_total_tokens=2048) as engine:
        for n in (1, 3):
            body = scored(prompt, n)
            for parts in ([engine.generate(**body)], list(engine.generate(stream=True, **body))):
                results = json.loads(json.dumps(last_results(parts)))
                assert len(results) == n
                for result in results:
                    check_scored(oracle, prompt, result)


@streamed_and_not
@one_and_several
def test_a_chat(server, oracle, n, stream):
    messages = [{"role": "user", "content": "hello"}]
    prompt = oracle.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    reply = server.generate(greedy(prompt, TOKENS))["output_ids"]
    body = {"messages": messages, "temperature": 0, "max_tokens": TOKENS, "ignore_eos": True, "n": n}
    parts = parts_of(server, "/v1/chat/completions", body | {"logprobs": True, "top_logprobs": TOP}, stream)
    for index in range(n):
        choices = [choice for part in parts for choice in part["choices"] if choice["index"] == index]
        entries = [entry for choice in choices if choice.get("logprobs") for entry in choice["logprobs"]["content"]]
        oracle.check_greedy(prompt, reply, [entry["logprob"] for entry in entries], 1e-3)
        check_tops(rows_of(oracle, prompt, reply), [[top["logprob"] for top in e["top_logprobs"]] for e in entries])


@streamed_and_not
@one_and_several
def test_a_completion_with_its_echo(server, oracle, n, stream):
    prompt = oracle.tokenizer.encode(TEXT)
    tokens = prompt[1:] + server.generate(greedy(prompt, TOKENS))["output_ids"]
    body = {"prompt": TEXT, "temperature": 0, "max_tokens": TOKENS, "ignore_eos": True, "n": n}
    parts = parts_of(server, "/v1/completions", body | {"logprobs": TOP, "echo": True}, stream)
    for index in range(n):
        choices = [choice for part in parts for choice in part["choices"] if choice["index"] == index]
        values, tops, offsets, names = (
            [item for choice in choices if choice["logprobs"] for item in choice["logprobs"][key]]
            for key in ("token_logprobs", "top_logprobs", "text_offset", "tokens")
        )
        assert "".join(choice["text"] for choice in choices).startswith(TEXT)
        assert values[0] is tops[0] is None and offsets == sorted(offsets)
        assert len(offsets) == len(names) == len(tokens) + 1
        oracle.check_sampled(prompt[:1], tokens, values[1:], 1e-3)
        likeliest = rows_of(oracle, prompt[:1], tokens).amax(-1).tolist()
        assert [max(top.values()) for top in tops[1:]] == pytest.approx(likeliest, abs=1e-3)


@streamed_and_not
def test_a_batch_shares_a_large_bias_and_a_grammar(server, oracle, stream):
    def texts(**fields):
        body = {"prompt": prompts, "n": 2, "max_tokens": 6, "seed": 1, **fields}
        found = [""] * 2 * len(prompts)
        for choice in (c for part in parts_of(server, "/v1/completions", body, stream) for c in part["choices"]):
            found[choice["index"]] += choice["text"]
        return found

    prompts, (x, y) = [f"prompt {index}" for index in range(60)], oracle.tokenizer.encode("xy")
    bias = {str(token): -100 for token in range(len(oracle.tokenizer))} | {str(x): 50, str(y): 50}
    assert all(re.fullmatch("[xy]{6}", text) for text in texts(logit_bias=bias))
    assert all(re.fullmatch("[0-9]{4}", text) for text in texts(regex="[0-9]{4}"))
    assert set(texts(logit_bias=bias, regex="[a-x]{4}")) == {"xxxx"}

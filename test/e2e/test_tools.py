"""Constrained output and tool calls from a random model, through a hand-off to a decode worker that speculates."""

import json
from contextlib import ExitStack
from typing import Literal

import openai
import pydantic
import pytest

from support.oracle import oracle_for, random_prompt
from support.servers import ROUTERS, Gateway, Worker, events, in_parallel, running
from support.stages import QUICK_INTEGRATION, in_integration

pytestmark = QUICK_INTEGRATION

BLANKS = {str(token): -100 for token in (197, 198, 201, 220)}  # a random model would otherwise pad its JSON for ever


class Weather(pydantic.BaseModel, extra="forbid"):
    city: Literal["Oslo", "Lima"]
    is_cold: bool


TOOLS = [openai.pydantic_function_tool(Weather, name="weather")]


def speculating(model):
    drafting = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": model}
    return Worker(model, "decode", disable_adaptive_speculation=True, tool_call_parser="qwen", **drafting)


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint(max_position_embeddings=2048)


@pytest.fixture(scope="module")
def workers(model):
    with running(Worker(model, "prefill", tool_call_parser="qwen"), speculating(model)) as workers:
        yield workers


@pytest.fixture(scope="module", params=["gateway", *in_integration("sglang-router")])
def client(request, workers):
    prefill, decode = workers
    with ExitStack() as stack:
        router = stack.enter_context(running(ROUTERS[request.param]([prefill], [decode])))
        yield stack.enter_context(openai.OpenAI(base_url=f"{router.url}/v1", api_key="none", max_retries=0))
    assert decode.fallbacks() == 0 and decode.metric("baton:handoff_bytes_total") > 0
    assert decode.metric("sglang:spec_accept_length") > 1
    for worker in workers:
        worker.assert_clean()


def ask(text="How is it?", **fields):
    return {
        "model": "m",
        "messages": [{"role": "user", "content": text}],
        "temperature": 0,
        "logit_bias": BLANKS,
    } | fields


def test_the_client_parses_each_sample(client):
    completion = client.chat.completions.parse(**ask(response_format=Weather, n=2, temperature=1, seed=3))
    assert [(type(c.message.parsed), c.finish_reason) for c in completion.choices] == [(Weather, "stop")] * 2


def test_a_tool_loop_of_two_turns(client):
    request = ask(tools=TOOLS, tool_choice="required", parallel_tool_calls=False, logit_bias=None, max_tokens=400)
    (choice,) = client.chat.completions.create(**request).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert Weather.model_validate_json(call.function.arguments)

    fragments = [chunk.choices[0].delta.tool_calls for chunk in client.chat.completions.create(**request, stream=True)]
    assert "".join(f[0].function.arguments or "" for f in fragments if f) == call.function.arguments

    answer = {"role": "tool", "tool_call_id": call.id, "content": "cold"}
    request["messages"] += [choice.message.model_dump(exclude_none=True), answer]
    second = client.chat.completions.parse(**request | {"tool_choice": "none", "response_format": Weather})
    assert second.choices[0].message.parsed and not second.choices[0].message.tool_calls


def test_drafts_change_neither_constrained_nor_free_replies(client, workers):
    schema = {"type": "json_schema", "json_schema": {"name": "w", "schema": Weather.model_json_schema()}}
    requests = [
        ask("a", response_format=schema, max_tokens=64),
        ask("b", response_format=schema, max_tokens=1),
        ask("c", tools=TOOLS, tool_choice="required", parallel_tool_calls=False, logit_bias=None, max_tokens=400),
        ask("d", max_tokens=30),
    ]

    def gist(choice):
        calls = [call["function"]["arguments"] for call in choice["message"].get("tool_calls") or ()]
        return choice["message"]["content"], calls, choice["finish_reason"]

    drafted = in_parallel(lambda request: client.chat.completions.create(**request).model_dump(), requests)
    plain = [workers[0].post("/v1/chat/completions", request).json() for request in requests]
    assert [gist(reply["choices"][0]) for reply in drafted] == [gist(reply["choices"][0]) for reply in plain]
    assert json.loads(drafted[0]["choices"][0]["message"]["content"]) and drafted[1]["usage"]["completion_tokens"] == 1


def test_an_invalid_schema_is_refused_with_the_reason(client):
    schema = {"type": "json_schema", "json_schema": {"name": "w", "schema": {"type": "nonsense"}}}
    with pytest.raises(openai.BadRequestError, match="nonsense"):
        client.chat.completions.create(**ask(response_format=schema))


def test_a_grammar_that_proves_too_costly_in_mid_reply_is_the_clients_fault_and_is_not_retried(client, workers):
    rules = "".join(f'r{n} ::= "a" r{n} | "{n}"\n' for n in range(2100))
    ebnf = f'root ::= "hello" x\nx ::= {" | ".join(f"r{n}" for n in range(2100))}\n{rules}'
    before = workers[1].metric("sglang:num_requests_total")
    with pytest.raises(openai.BadRequestError, match="cannot be followed any further"):
        client.completions.create(model="m", prompt="x", extra_body={"ebnf": ebnf})
    assert workers[1].metric("sglang:num_requests_total") == before + 1


def test_a_grammar_of_one_token_ends_there(workers):
    prefill, decode = workers
    sampling = {"regex": "a", "ignore_eos": True}
    result = decode.generate({"input_ids": [1, 2, 3], "sampling_params": sampling} | prefill.address(1))
    assert (result["text"], result["meta_info"]["finish_reason"]["type"]) == ("a", "stop")


def test_a_stop_string_among_accepted_drafts_trims_text_logprobs_and_usage(workers, model):
    request = {"prompt": random_prompt(9), "temperature": 0, "max_tokens": 12, "logprobs": 5}
    request["logit_bias"] = {str(token): -100 for token in range(94, 288)}  # one character for each token
    text = workers[0].post("/v1/completions", request).json()["choices"][0]["text"]
    for cut in range(2, 8):
        stopped = request | {"stop": [text[cut + 2 : cut + 4], text[cut : cut + 2]]}
        plain, drafted = (worker.post("/v1/completions", stopped).json() for worker in workers)
        assert drafted["choices"][0]["text"] == plain["choices"][0]["text"] and len(plain["choices"][0]["text"]) <= cut
        assert drafted["usage"]["completion_tokens"] == plain["usage"]["completion_tokens"]
        tops = [[list(top) for top in r["choices"][0]["logprobs"]["top_logprobs"]] for r in (plain, drafted)]
        assert tops[0] == tops[1]


@pytest.mark.stage("integration")
def test_a_constrained_stream_goes_on_in_its_grammar_when_its_worker_dies(workers, model):
    prefill, survivor = workers
    body = {
        "text": "once",
        "sampling_params": {"regex": "([a-m][0-9]){400}", "max_new_tokens": 900, "sampling_seed": 4},
    }
    with running(speculating(model)) as victim, running(Gateway([prefill], [victim])) as gateway:
        with gateway.stream(body) as response:
            for count, event in enumerate(events(response)):  # noqa: B007
                if count == 2:
                    with victim.frozen():
                        assert gateway.post("/workers", {"url": survivor.url, "worker_type": "decode"}).ok
                        gateway.wait_for_workers()
                        victim.kill()
        assert gateway.metric("baton:resumed_streams_total") == 1
    assert (
        event["text"] == prefill.generate(body)["text"]
        and len(oracle_for(model).tokenizer.encode(event["text"])) == 800
    )

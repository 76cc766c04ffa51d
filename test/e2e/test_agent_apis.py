"""Chat, Responses and Messages with their SDKs, against a pair of workers: directly, and behind a gateway."""

import itertools
import json
import random
from contextlib import ExitStack
from typing import Literal

import anthropic
import openai
import pydantic
import pytest

from support import agent_model
from support.agent_model import ANSWER, ARGUMENTS, LOOPS, thought_before, write_agent_model
from support.apis import MESSAGES, RESPONSES, check_message_events, item_text, named_events, response_of
from support.oracle import oracle_for
from support.servers import Gateway, Worker, in_parallel, running, wait_until
from support.stages import QUICK_INTEGRATION

pytestmark = QUICK_INTEGRATION

PAGE = 4
SCHEMA = {"type": "object", "properties": {"by": {"type": "integer"}}}
_rooms = itertools.count(1)


class Fleet:
    """The clients of a gateway, or of a decode worker, to which each request then names the prefill worker."""

    def __init__(self, stack, prefill, decode, server):
        self.prefill, self.decode, self.server = prefill, decode, server
        self.openai = stack.enter_context(openai.OpenAI(base_url=f"{server.url}/v1", api_key="k", max_retries=0))
        self.anthropic = stack.enter_context(anthropic.Anthropic(base_url=server.url, api_key="k", max_retries=0))
        self.forget()

    def forget(self):
        """Later requests share no cache with earlier ones."""
        self._salt = str(next(_rooms))

    def extra(self, **fields):
        handoff = self.prefill.address(next(_rooms)) if self.server is self.decode else {}
        return {"cache_salt": self._salt, **handoff, **fields}

    def fields(self, **extra):
        return {"model": "tiny", "extra_body": self.extra(**extra)}


def servers_of(model, **flags):
    workers = [Worker(model, mode, page_size=PAGE, **flags) for mode in ("prefill", "decode")]
    with running(*workers) as (prefill, decode), running(Gateway([prefill], [decode])) as gateway:
        yield prefill, decode, gateway


def fleet_of(servers, way):
    prefill, decode, gateway = servers
    moved_bytes = decode.metric("baton:handoff_bytes_total")
    with ExitStack() as stack:
        yield Fleet(stack, prefill, decode, gateway if way == "gateway" else decode)
    assert decode.metric("baton:handoff_bytes_total") > moved_bytes and decode.fallbacks() == 0
    prefill.assert_clean()
    decode.assert_clean()


@pytest.fixture(scope="module")
def random_servers(checkpoint):
    yield from servers_of(checkpoint())


@pytest.fixture(scope="module")
def agent_servers(tmp_path_factory):
    yield from servers_of(
        write_agent_model(tmp_path_factory.mktemp("agent")), **agent_model.FLAGS, max_total_tokens=8192
    )


@pytest.fixture(params=["direct", "gateway"])
def fleet(request, random_servers):
    yield from fleet_of(random_servers, request.param)


@pytest.fixture(params=["direct", "gateway"])
def agent(request, agent_servers):
    yield from fleet_of(agent_servers, request.param)


def user(text):
    return {"role": "user", "content": text}


def greedy_text(model, messages, tokens):
    oracle = oracle_for(model)
    prompt = oracle.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    return oracle.tokenizer.decode(oracle.greedy(prompt, tokens), skip_special_tokens=True)


def test_each_api_gives_the_tokens_of_transformers_whole_and_streamed(fleet, checkpoint):
    turns = [user("How is the weather?"), {"role": "assistant", "content": "Cold."}, user("And tomorrow?")]
    chat = [{"role": "system", "content": "Be brief."}, *turns]
    responses, messages = fleet.openai.responses, fleet.anthropic.messages
    asked = {"input": turns, "instructions": "Be brief.", "max_output_tokens": 12}
    told = {"messages": turns, "system": "Be brief.", "max_tokens": 12}

    completion = fleet.openai.chat.completions.create(messages=chat, max_tokens=12, **fleet.fields(temperature=0))
    texts = [
        completion.choices[0].message.content,
        responses.create(**asked, **fleet.fields(temperature=0)).output_text,
        messages.create(**told, **fleet.fields(temperature=0)).content[0].text,
    ]
    with responses.stream(**asked, **fleet.fields(temperature=0)) as stream:
        texts.append("".join(event.delta for event in stream if event.type == "response.output_text.delta"))
    with messages.stream(**told, **fleet.fields(temperature=0)) as stream:
        texts.append(stream.get_final_text())
    assert texts == [greedy_text(checkpoint(), chat, 12)] * 5


def test_the_client_parses_a_response(fleet):
    class Weather(pydantic.BaseModel):
        city: Literal["Oslo", "Lima"]

    blanks = {str(token): -100 for token in (197, 198, 201, 220)}  # a random model would pad its JSON for ever
    response = fleet.openai.responses.parse(
        input="Where is it?", text_format=Weather, **fleet.fields(logit_bias=blanks)
    )
    assert isinstance(response.output_parsed, Weather)


def test_a_stored_response_goes_on_when_a_router_sends_the_body_to_both_workers(random_servers, checkpoint):
    prefill, decode, _ = random_servers
    chat, previous = [], None
    for stream in (False, True, False):
        chat.append(user(f"Question {random.Random(len(chat)).random()}"))
        body = {"input": chat[-1:], "previous_response_id": previous, "max_output_tokens": 6, "temperature": 0}
        body |= prefill.address(next(_rooms)) | {"stream": stream}
        moved_bytes = decode.metric("baton:handoff_bytes_total")
        copy, reply = in_parallel(lambda worker, body=body: worker.post(RESPONSES, body), [prefill, decode])
        response = response_of(named_events(reply)) if stream else reply.json()
        assert copy.ok and item_text(response["output"][0]) == greedy_text(checkpoint(), chat, 6)
        assert decode.metric("baton:handoff_bytes_total") > moved_bytes and decode.fallbacks() == 0
        chat.append({"role": "assistant", "content": item_text(response["output"][0])})
        previous = response["id"]
    prefill.assert_clean()


@pytest.mark.stage("integration")
def test_a_stored_conversation_outlives_the_worker_that_was_writing_it(random_servers, checkpoint):
    prefill, survivor, _ = random_servers
    with running(Worker(checkpoint(), "decode")) as victim, running(Gateway([prefill], [victim])) as gateway:
        sampling = {"temperature": 0, "ignore_eos": True, "logit_bias": dict.fromkeys(map(str, range(94, 288)), -100)}
        first = gateway.post(RESPONSES, {"input": "One", "max_output_tokens": 4, **sampling}).json()
        body = {"input": "Two", "previous_response_id": first["id"], "max_output_tokens": 400, **sampling}
        expected = item_text(gateway.post(RESPONSES, body).json()["output"][0])
        assert gateway.post("/workers", {"url": survivor.url, "worker_type": "decode"}).ok
        gateway.wait_for_workers()
        assert survivor.post("/pause_generation", {"mode": "in_place"}).ok  # so that the stream goes to the other
        wait_until(lambda: "paused" in gateway.get("/workers").text.replace("is_paused", ""))
        with gateway.post(RESPONSES, body | {"stream": True}, stream=True) as reply:
            lines = reply.iter_lines()
            next(line for line in lines if b"output_text.delta" in line)
            with victim.frozen():
                assert survivor.post("/continue_generation").ok
                victim.kill()
            *_, last = filter(None, lines)
        second = json.loads(last.removeprefix(b"data: "))["response"]
        assert item_text(second["output"][0]) == expected and gateway.metric("baton:resumed_streams_total") == 1
        assert gateway.get(f"{RESPONSES}/{second['id']}").json() == second
        third = gateway.post(
            RESPONSES, {"input": "Three", "previous_response_id": second["id"], "max_output_tokens": 1}
        )
        assert third.json()["usage"]["input_tokens"] > second["usage"]["input_tokens"] + len(expected) // 4


def chat_loop(agent):
    messages, tools = [user("Count.")], [{"type": "function", "function": {"name": "count", "parameters": SCHEMA}}]
    while True:
        reply = agent.openai.chat.completions.create(messages=messages, tools=tools, **agent.fields())
        usage, message = reply.usage, reply.choices[0].message
        yield usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens, message.content
        (call,) = message.tool_calls
        messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "one more " * 9}]


def responses_loop(agent, is_stored):
    items, previous = [user("Count.")], None
    tools = [{"type": "function", "name": "count", "parameters": SCHEMA}]
    while True:
        fields = {"input": items, "tools": tools, "store": is_stored, "previous_response_id": previous}
        with agent.openai.responses.stream(**fields, **agent.fields()) as stream:
            reply = stream.get_final_response()
        usage = reply.usage
        yield usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens, reply.output_text
        result = {"type": "function_call_output", "call_id": reply.output[-1].call_id, "output": "one more " * 9}
        items, previous = ([result], reply.id) if is_stored else ([*items, *reply.output, result], None)


def messages_loop(agent):
    messages, tools = [user("Count.")], [{"name": "count", "input_schema": SCHEMA}]
    while True:
        with agent.anthropic.messages.stream(messages=messages, tools=tools, max_tokens=99, **agent.fields()) as stream:
            reply = stream.get_final_message()
        usage, last = reply.usage, reply.content[-1]
        cached = usage.cache_read_input_tokens
        yield usage.input_tokens + cached, cached, usage.output_tokens, getattr(last, "text", None)
        result = {"type": "tool_result", "tool_use_id": last.id, "content": "one more " * 9}
        messages += [{"role": "assistant", "content": reply.content}, user([result])]


def test_a_long_tool_loop_hits_the_cache_for_all_but_each_new_turn_through_each_api(agent):
    loops = chat_loop(agent), responses_loop(agent, False), responses_loop(agent, True), messages_loop(agent)
    lengths = set()
    for loop in loops:
        agent.forget()
        prompts, cached, replies, texts = zip(*itertools.islice(loop, LOOPS + 1), strict=True)
        assert cached[0] == 0 and texts[-1] == ANSWER
        # The last token of a reply has no cache, and only whole pages are shared.
        assert all(cached[turn + 1] >= prompts[turn] + replies[turn] - PAGE for turn in range(LOOPS)), (prompts, cached)
        lengths.add((prompts, replies))
    assert len(lengths) == 1


def test_anthropics_tool_runner_calls_a_function_and_ends_with_the_answer(agent):
    cities = []

    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Tells the weather."""
        cities.append(city)
        return "cold"

    asked = {"messages": [user("How is it?")], "tools": [weather], "max_tokens": 99}
    final = agent.anthropic.beta.messages.tool_runner(**asked, **agent.fields()).until_done()
    assert (cities, final.content[0].text, final.stop_reason) == (["Oslo"], ANSWER, "end_turn")
    assert final.usage.cache_read_input_tokens > 100  # its second request has the whole conversation


def test_every_event_of_a_call_is_valid(agent):
    tool = {"name": "weather", "parameters": {}, "input_schema": {}}
    body = {"input": "How is it?", "tools": [tool | {"type": "function"}], "stream": True}
    thought, call = response_of(named_events(agent.server.post(RESPONSES, body | agent.extra())))["output"]
    assert (item_text(thought), json.loads(call["arguments"])) == (thought_before("weather"), ARGUMENTS["weather"])
    body = {"messages": [user("How is it?")], "tools": [tool], "max_tokens": 99, "stream": True}
    check_message_events(events := named_events(agent.server.post(MESSAGES, body | agent.extra())))
    assert events[-2]["delta"]["stop_reason"] == "tool_use"

"""`/v1/messages`, as the `anthropic` client sees it; and that the three APIs make one prompt of one conversation."""

import json
import random

import anthropic
import pydantic
import pytest
import requests

from baton.core.messages import Finish, FinishReason, Output
from baton.utils.auth import Keys
from support.apis import MESSAGES, RESPONSES, check_message_events, named_events, valid_message
from unit.api import servers
from unit.text.replies import CALLS, SCHEMAS, WRITERS

TOOLS = [{"name": name, "input_schema": schema} for name, schema in SCHEMAS.items()]
PARSERS = {"tool_call_parser": "qwen", "reasoning_parser": "qwen3"}
ASKED = {"model": "claude", "max_tokens": 1000, "messages": [{"role": "user", "content": "hi"}]}
CACHED = {"cache_control": {"type": "ephemeral"}}
hermes = WRITERS["qwen"]


@pytest.fixture
def claude(stage):
    with anthropic.Anthropic(base_url=stage.server.url, api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def rendered(stage, monkeypatch):
    """The arguments of each use of the chat template."""
    calls, render = [], stage.frontend.renderer.render

    def watch(messages, **options):
        calls.append({"messages": messages} | options)
        return render(messages, **options)

    monkeypatch.setattr(stage.frontend.renderer, "render", watch)
    return calls


def post(stage, **fields):
    return requests.post(stage.server.url + MESSAGES, json=ASKED | fields, timeout=10)


def shape(message):
    blocks = [block.model_dump(exclude={"id", "parsed_output"}, exclude_none=True) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence, message.usage.model_dump(exclude_none=True)


def create(stage, claude, **fields):
    """The message, once it is clear that a stream says the same."""
    check_message_events(named_events(post(stage, **fields, stream=True)))
    valid_message(post(stage, **fields).json())
    with claude.messages.stream(**ASKED, extra_body=fields) as stream:
        streamed = stream.get_final_message()
    message = claude.messages.create(**ASKED, extra_body=fields)
    assert shape(message) == shape(streamed)
    return message


def text(words, **more):
    return {"type": "text", "text": words, **more}


def test_a_text_with_system_blocks_and_usage(stage, claude):
    stage.reset("hello")
    billing = text("x-anthropic-billing-header: cc_version=2; cch=1f2e3;")
    message = create(stage, claude, system=[billing, text("Be"), text("brief.", **CACHED)], metadata={"user_id": "u"})
    assert stage.prompt == "system:Be\nbrief.;user:hi;assistant:"
    usage = {"input_tokens": len(stage.prompt), "output_tokens": 6}
    usage |= {"cache_read_input_tokens": 0, "cache_creation_input_tokens": 0}
    assert shape(message) == ([text("hello")], "end_turn", None, usage)


def test_thinking_text_and_calls_are_blocks_in_their_order(stage, claude):
    stage.reset("Hm.</think>I look." + hermes(CALLS), **PARSERS)
    message = create(stage, claude, tools=TOOLS, thinking={"type": "enabled", "budget_tokens": 1024})
    thinking, said, *calls = message.content
    assert (thinking.thinking, said.text, message.stop_reason) == ("Hm.", "I look.", "tool_use") and thinking.signature
    assert [(call.name, call.input) for call in calls] == CALLS


def test_thinking_that_is_omitted_comes_back_in_its_signature(stage, claude, rendered):
    stage.reset("Hm.</think>Yes", **PARSERS)
    message = create(stage, claude, thinking={"type": "adaptive", "display": "omitted"})
    assert message.content[0].thinking == ""
    turns = [*ASKED["messages"], {"role": "assistant", "content": message.content}, *ASKED["messages"]]
    claude.messages.create(**ASKED | {"messages": turns}, thinking={"type": "disabled"})
    assert rendered[-1]["messages"][1] == {"role": "assistant", "content": "Yes", "reasoning_content": "Hm."}
    assert stage.prompt.endswith("<think></think>")


@pytest.mark.parametrize(
    ("fields", "context", "said", "reason", "sequence"),
    [
        ({"max_tokens": 3}, 4096, "one", "max_tokens", None),
        ({"max_tokens": 32_000}, len("user:hi;assistant:one"), "one", "model_context_window_exceeded", None),
        ({"stop_sequences": ["two"]}, 4096, "one ", "stop_sequence", "two"),
    ],
)
def test_stop_reasons(stage, claude, fields, context, said, reason, sequence):
    stage.reset("one two three", context_length=context)
    assert shape(create(stage, claude, **fields))[:3] == ([text(said)], reason, sequence)


def test_a_call_that_is_cut_off_anywhere_has_the_same_input_in_a_stream(stage, claude):
    stage.reset(line := hermes([("get_weather", {"city": "Rome", "at": [1, {"a": 2}]})]), **PARSERS)
    for limit in range(30, len(stage.frontend.tokenizer.encode(line)) - 3, 4):
        assert create(stage, claude, tools=TOOLS, max_tokens=limit).stop_reason == "max_tokens"


def test_a_final_turn_of_the_assistant_is_continued(stage):
    assert post(stage, messages=[*ASKED["messages"], {"role": "assistant", "content": [text("It is")]}]).ok
    assert stage.prompt == "user:hi;assistant:It is"
    assert post(stage, messages=[*ASKED["messages"], {"role": "assistant", "content": []}]).ok
    assert stage.prompt == "user:hi;assistant:"


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ({"type": "any"}, ["get_weather", "get"]),
        ({"type": "auto", "disable_parallel_tool_use": True}, ["get_weather"]),
        ({"type": "tool", "name": "get"}, []),  # the grammar forbids the line
        ({"type": "none"}, []),
    ],
)
def test_tool_choices(stage, claude, choice, names):
    stage.reset(hermes(CALLS), **PARSERS)
    message = create(stage, claude, tools=TOOLS, tool_choice=choice)
    assert [block.name for block in message.content if block.type == "tool_use"] == names


def test_system_messages_may_lapse_or_only_set_the_effort_and_examples_reach_the_model(stage, rendered):
    lapsing = [{"role": "system", "content": word, "clear_at": "next_user_message"} for word in ("Old", "New")]
    effort, (asked,) = {"role": "system", "output_config": {"effort": "low"}}, ASKED["messages"]
    turns = [asked, lapsing[0], {"role": "assistant", "content": "A"}, effort, asked, lapsing[1]]
    tools = [TOOLS[0] | {"input_examples": [{"a": "é"}]}]
    assert post(stage, messages=turns, tools=tools, output_config={"effort": "high"}).ok
    assert [message["content"] for message in rendered[0]["messages"]] == ["hi", "A", "hi", "New"]
    assert rendered[0]["variables"]["reasoning_effort"] == "low"
    assert rendered[0]["tools"][0]["function"]["description"] == 'Example input: {"a": "é"}'


def test_a_call_whose_input_the_client_cannot_read_is_no_tool_use(stage):
    stage.reset('<tool_call>{"name": "get_weather", "arguments": {"city": "\\ud83d"}}', **PARSERS)
    assert post(stage, tools=TOOLS).json()["stop_reason"] == "end_turn"


def test_the_client_parses_a_format(stage, claude):
    class Place(pydantic.BaseModel):
        city: str

    stage.reset('{"city":"Rome"}')
    assert claude.messages.parse(**ASKED, output_format=Place).parsed_output == Place(city="Rome")
    assert stage.submits[-1].params.grammar is not None


def test_counted_tokens_are_those_of_the_request_and_may_exceed_the_context(stage, claude):
    fields = {"model": "m", "messages": ASKED["messages"], "system": "Be brief.", "tools": TOOLS}
    assert claude.messages.count_tokens(**fields).input_tokens == post(stage, **fields).json()["usage"]["input_tokens"]
    assert claude.beta.messages.count_tokens(**fields | {"system": "." * 5000}).input_tokens > 5000


def test_a_failure_in_mid_stream_is_an_error_event(stage, claude, monkeypatch):
    def fail(submit, sample):
        yield Output(submit.id, 0, tuple(stage.frontend.tokenizer.encode("a")))
        yield Output(submit.id, 0, finish=Finish(FinishReason.ERROR, message="Lost."))

    monkeypatch.setattr(stage, "_say", fail)
    assert named_events(post(stage, stream=True))[-1]["error"] == {"type": "overloaded_error", "message": "Lost."}
    with pytest.raises(anthropic.APIStatusError, match="Lost"):
        list(claude.messages.create(**ASKED, stream=True))


def turn(role, *blocks):
    return {"messages": [{"role": role, "content": list(blocks)}]}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "max_tokens: is required"),
        ({"system": "." * 5000}, "prompt is too long: This model's maximum context length is 4096"),
        (turn("user", text("a"), {"type": "image"}), "messages[0].content[1] asks for content of type 'image'"),
        (turn("user", {"type": "text"}), "messages[0].content[0].text: is required"),
        (turn("user", {"type": "tool_use", "id": "a", "name": "b"}), "of the user cannot have a tool_use block"),
        (
            turn("user", {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "document"}]}),
            "messages[0].content[0].content[0] asks for content of type 'document'",
        ),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0] asks for a built-in tool"),
        ({"tools": [TOOLS[0]] * 2}, "tools[1].name is 'get', like an earlier"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers asks for"),
        ({"thread": {"type": "continue", "previous_message_id": "msg_1"}}, "thread asks for"),
        ({"max_completion_tokens": 2}, "max_completion_tokens asks for"),
        ({"top_k": -5}, "top_k must be at least 0"),
    ],
)
def test_a_refusal_has_anthropics_shape_and_names_this_routes_field(stage, fields, words):
    reply = post(stage, **fields)
    error = anthropic.types.ErrorResponse.model_validate(reply.json()).error
    assert (reply.status_code, error.type) == (400, "invalid_request_error") and words in error.message
    assert not stage.submits


def test_the_sdks_tool_runner_learns_that_there_are_no_threads_and_sends_the_whole_conversation(stage, claude):
    @anthropic.beta_tool
    def get() -> str:
        """Gets it."""
        return "it"

    stage.reset(hermes([("get", {})]), **PARSERS)
    claude.beta.messages.tool_runner(**ASKED, tools=[get], max_iterations=2).until_done()
    assert len(stage.submits) == 2 and "user:hi;assistant:[" in stage.prompt and "tool:it;" in stage.prompt


def test_the_clients_key_is_taken_and_a_wrong_one_is_refused_in_its_shape():
    with servers.worker(Keys("right")) as worker:
        with anthropic.Anthropic(base_url=worker.url, api_key="right", max_retries=0) as client:
            assert client.messages.create(**ASKED).content[0].text == "hello"
            with pytest.raises(anthropic.AuthenticationError) as caught:
                client.with_options(api_key="wrong").messages.create(**ASKED)
        assert caught.value.body["error"]["type"] == "authentication_error"
        assert caught.value.body["request_id"] == caught.value.response.headers["x-request-id"]


def random_conversation(rng):
    """One conversation as a chat's messages, as items, and as Anthropic's messages."""
    chat, items, turns = [], [], []
    for number in range(rng.randrange(1, 6)):
        asked = {"role": "user", "content": f"q{number}"}
        chat.append(asked), items.append(asked), turns.append(asked)
        for step in range(rng.randrange(3), -1, -1):
            thought, said = rng.choice(["", "Hm"]), rng.choice(["", "So"]) if step else "Answer"
            calls = [(f"c{number}{step}{i}", *rng.choice(CALLS)) for i in range(rng.randrange(1, 3) if step else 0)]
            functions = [{"name": name, "arguments": json.dumps(arguments)} for _, name, arguments in calls]
            message = {"role": "assistant", "content": said, "reasoning_content": thought or None}
            message["tool_calls"] = [{"id": c[0], "function": f} for c, f in zip(calls, functions, strict=True)]
            chat += [message, *({"role": "tool", "tool_call_id": id, "content": f"r{id}"} for id, _, _ in calls)]
            items += [{"type": "reasoning", "content": [{"type": "reasoning_text", "text": thought}]}] * bool(thought)
            items += [{"role": "assistant", "content": [{"type": "output_text", "text": said}]}] * bool(said)
            items += [{"type": "function_call", "call_id": c[0], **f} for c, f in zip(calls, functions, strict=True)]
            items += [{"type": "function_call_output", "call_id": id, "output": f"r{id}"} for id, _, _ in calls]
            blocks = [{"type": "thinking", "thinking": thought}] * bool(thought) + [text(said)] * bool(said)
            blocks += [{"type": "tool_use", "id": id, "name": name, "input": given} for id, name, given in calls]
            results = [{"type": "tool_result", "tool_use_id": id, "content": [text(f"r{id}")]} for id, _, _ in calls]
            turns += [{"role": "assistant", "content": blocks}] + [{"role": "user", "content": results}] * bool(calls)
    return [[*each, {"role": "user", "content": "And?"}] for each in (chat, items, turns)]


@pytest.mark.parametrize("seed", range(20))
def test_the_three_apis_give_the_template_the_same_conversation(stage, rendered, seed):
    chat, items, turns = random_conversation(random.Random(seed))
    functions = [{"type": "function", "name": name, "parameters": schema} for name, schema in SCHEMAS.items()]
    bodies = {
        "/v1/chat/completions": {"messages": [{"role": "system", "content": "S"}, *chat], "reasoning_effort": "low"},
        RESPONSES: {"input": items, "instructions": "S", "reasoning": {"effort": "low"}},
        MESSAGES: ASKED | {"messages": turns, "system": "S", "tools": TOOLS, "output_config": {"effort": "low"}},
    }
    stage.reset(context_length=100_000)
    for path, body in bodies.items():
        reply = requests.post(stage.server.url + path, json={"tools": functions} | body, timeout=10)
        assert reply.ok, reply.text
    assert rendered[0] == rendered[1] == rendered[2]
    assert stage.submits[0].prompt == stage.submits[1].prompt == stage.submits[2].prompt


def test_the_servers_template_variables_yield_to_a_request_on_every_route(stage):
    stage.reset(template_variables={"enable_thinking": False})
    for fields, ending in (({}, "</think>"), ({"reasoning_effort": "low"}, "<think>")):
        for path in ("/v1/chat/completions", MESSAGES, RESPONSES):
            body = ({"input": "hi"} if path == RESPONSES else ASKED) | fields
            assert requests.post(stage.server.url + path, json=body, timeout=10).ok
            assert stage.prompt.endswith(ending)

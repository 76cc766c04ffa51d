"""`/v1/responses`, as the `openai` client sees it."""

import json
import logging

import openai
import pydantic
import pytest
import requests

from baton.core.messages import Finish, FinishReason, Output
from baton.server.api import stored_responses
from baton.utils.logs import HTTP_LOGGER
from support.apis import RESPONSES, item_text, named_events, response_of, valid_response, valid_response_events
from support.servers import wait_until
from unit.api import servers
from unit.text.replies import CALLS, SCHEMAS, WRITERS

TOOLS = [{"type": "function", "name": name, "parameters": schema} for name, schema in SCHEMAS.items()]
PARSERS = {"tool_call_parser": "qwen", "reasoning_parser": "qwen3"}
hermes = WRITERS["qwen"]


def post(stage, path=RESPONSES, **fields):
    return requests.post(stage.server.url + path, json={"input": "hi"} | fields, timeout=10)


def shape(response):
    return [(item["type"], item.get("name"), item_text(item), item["status"]) for item in response["output"]]


def respond(stage, **fields):
    """The response, once it is clear that a stream says the same."""
    streamed = response_of(named_events(post(stage, **fields, stream=True)))
    whole = valid_response(post(stage, **fields).json())
    assert shape(whole) == shape(streamed)
    assert (whole["status"], whole["usage"]) == (streamed["status"], streamed["usage"])
    return whole


def refusal(stage, **fields):
    reply = post(stage, **fields)
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]


def user(text):
    return {"role": "user", "content": text}


def test_a_text_with_its_instructions_and_usage(stage):
    stage.reset("hello")
    response = stage.client.responses.create(model="m", input="hi", instructions="Be brief.", metadata={"a": "b"})
    assert (response.output_text, response.status, response.metadata) == ("hello", "completed", {"a": "b"})
    assert stage.prompt == "system:Be brief.;user:hi;assistant:"
    assert (response.usage.input_tokens, response.usage.output_tokens) == (len(stage.prompt), 6)
    with stage.client.responses.stream(model="m", input="hi") as stream:
        assert "".join(event.delta for event in stream if event.type == "response.output_text.delta") == "hello"
        assert stream.get_final_response().output_text == "hello"


@pytest.mark.parametrize("variant", ["qwen", "qwen3_coder", "deepseekv4", "kimi_k2", "glm47"])
def test_reasoning_text_and_calls_are_items_in_their_order(stage, variant):
    stage.reset(f"<think>Hm.</think>I look.{WRITERS[variant](CALLS)} Done.", **PARSERS | {"tool_call_parser": variant})
    response = respond(stage, tools=TOOLS)
    calls = [("function_call", name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in CALLS]
    texts = [("reasoning", None, "Hm."), ("message", None, "I look."), *calls, ("message", None, " Done.")]
    assert shape(response) == [(*item, "completed") for item in texts]
    assert response["usage"]["output_tokens_details"] == {"reasoning_tokens": 5} and response["tools"] == TOOLS


def test_text_between_a_calls_parameters_follows_the_call(stage):
    call = "<function=get_weather>\n<parameter=at>\n[]\n</parameter>\nand\n</function>"
    stage.reset(call, tool_call_parser="qwen3_coder")
    texts = [text.strip() for _, _, text, _ in shape(respond(stage, tools=TOOLS))]
    assert texts == ['{"at": []}', "and"]


def test_a_reply_that_is_cut_off_is_incomplete(stage):
    stage.reset("So." + hermes(CALLS), **PARSERS)
    response = respond(stage, tools=TOOLS, max_output_tokens=55)
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert [item["status"] for item in response["output"]] == ["completed", "incomplete"]


@pytest.mark.parametrize("line", ["", "<think>Hm.</think>"])
def test_a_reply_that_says_nothing_has_an_empty_message(stage, line):
    stage.reset(line, **PARSERS)
    assert shape(respond(stage))[-1] == ("message", None, "", "completed")


def test_reasoning_comes_back_from_any_of_its_three_places(stage, monkeypatch):
    stage.reset("<think>Hm, ü.</think>Yes", **PARSERS)
    fields = {"reasoning": {"effort": "high", "summary": "auto"}, "include": ["reasoning.encrypted_content"]}
    summarized, plain = respond(stage, **fields)["output"][0], respond(stage)["output"][0]
    assert summarized["summary"] == [{"type": "summary_text", "text": "Hm, ü."}] and not summarized["content"]
    sealed = summarized | {"summary": []}
    foreign = summarized | {"encrypted_content": "gAAAA"}
    rendered, render = [], stage.frontend.renderer.render

    def watch(messages, **options):
        rendered.append(messages[1])
        return render(messages, **options)

    monkeypatch.setattr(stage.frontend.renderer, "render", watch)
    for item in (plain, sealed, foreign):
        assert post(stage, input=[user("a"), item, {"role": "assistant", "content": "Yes"}, user("b")]).ok
    assert rendered == [{"role": "assistant", "content": "Yes", "reasoning_content": "Hm, ü."}] * 3


def test_the_client_parses_a_format(stage):
    class Place(pydantic.BaseModel):
        city: str

    stage.reset('{"city":"Rome"}')
    assert stage.client.responses.parse(model="m", input="hi", text_format=Place).output_parsed == Place(city="Rome")
    stage.reset("Rome")
    assert respond(stage, text={"format": {"type": "json_object"}})["status"] == "incomplete"  # the grammar forbids it


def test_a_custom_tool_in_a_namespace_gets_free_text(stage):
    stage.reset(hermes([("files.patch", {"input": '*** "a"\nb'})]), **PARSERS)
    tools = [{"type": "namespace", "name": "files", "description": "", "tools": [{"type": "custom", "name": "patch"}]}]
    (call,) = respond(stage, tools=tools)["output"]
    assert call | {"type": "custom_tool_call", "namespace": "files", "name": "patch", "input": '*** "a"\nb'} == call
    result = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "ok"}
    assert post(stage, tools=tools, input=[user("a"), call, result]).ok
    assert '[{"name": "files.patch", "arguments": {"input": "*** \\"a\\"\\nb"}}];tool:ok;' in stage.prompt
    assert item_text(respond(stage, tools=tools, max_output_tokens=51)["output"][0]) == '*** "'


@pytest.mark.parametrize(("text", "status"), [("123", "completed"), ("12x", "incomplete")])
def test_the_pattern_of_a_custom_tool_is_enforced(stage, text, status):
    stage.reset(hermes([("dial", {"input": text})]), **PARSERS)
    tool = {"type": "custom", "name": "dial", "format": {"type": "grammar", "syntax": "regex", "definition": "[0-9]+"}}
    assert respond(stage, tools=[tool], tool_choice={"type": "custom", "name": "dial"})["status"] == status


def test_a_choice_among_allowed_tools_is_enforced(stage):
    stage.reset(hermes(CALLS[:1]), **PARSERS)
    for name, status in (("get_weather", "completed"), ("get", "incomplete")):
        choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": name}]}
        assert respond(stage, tools=TOOLS, tool_choice=choice)["status"] == status


def test_a_stored_conversation_goes_on_as_if_it_were_sent_whole(stage):
    stage.reset("<think>Hm.</think>I look." + hermes(CALLS), **PARSERS)
    first = post(stage, tools=TOOLS, instructions="Old.").json()
    results = [{"type": "function_call_output", "call_id": c["call_id"], "output": "x"} for c in first["output"][2:]]
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    prompts = []
    for fields in (
        {"input": [user("hi"), *first["output"], *results]},
        {"input": [user("hi"), *references, *results]},
        {"input": results, "previous_response_id": first["id"]},
    ):
        assert post(stage, tools=TOOLS, instructions="New.", **fields).ok
        prompts.append(stage.prompt)
    assert len(set(prompts)) == 1 and "New.;user:hi;assistant:I look.[" in prompts[0] and "Old." not in prompts[0]


def test_a_stored_response_is_read_listed_and_deleted(stage):
    stage.reset("yes")
    responses = stage.client.responses
    first = responses.create(model="m", input=[user("a"), user("b")])
    *_, end = responses.create(model="m", input="c", previous_response_id=first.id, stream=True)
    last = end.response
    assert responses.retrieve(last.id) == last
    for order, texts in (("asc", ["a", "b", "yes", "c"]), ("desc", ["c", "yes", "b", "a"])):
        assert [item.content[0].text for item in responses.input_items.list(last.id, limit=3, order=order)] == texts
    page = requests.get(f"{stage.server.url}{RESPONSES}/{last.id}/input_items", timeout=10).json()
    openai.types.responses.ResponseItemList.model_validate(page)

    responses.delete(first.id)
    with pytest.raises(openai.NotFoundError, match="is not stored here"):
        responses.retrieve(first.id)
    assert refusal(stage, previous_response_id=first.id)["code"] == "previous_response_not_found"
    assert refusal(stage, input=[{"id": first.output[0].id}])["param"] == "input[0]"
    assert post(stage, previous_response_id=last.id).ok
    assert stage.prompt == "user:a;user:b;assistant:yes;user:c;assistant:yes;user:hi;assistant:"


def test_what_is_not_stored_cannot_be_read(stage):
    unstored = post(stage, store=False).json()
    assert unstored["store"] is False
    assert refusal(stage, previous_response_id=unstored["id"])["param"] == "previous_response_id"


def test_an_id_follows_from_nothing_that_a_client_gives_or_a_log_shows(caplog):
    with servers.worker() as worker, caplog.at_level(logging.INFO, HTTP_LOGGER.name):
        ids = [worker.call("POST", RESPONSES, json={"input": "hi", "rid": "same"}).json()["id"] for _ in range(2)]
        assert ids[0] != ids[1] and "same" not in ids[0]
        assert worker.call("GET", f"{RESPONSES}/{ids[0]}").ok
        wait_until(lambda: "GET '/v1/responses/{response_id}' 200" in caplog.text)
        assert ids[0].removeprefix("resp_") not in caplog.text + worker.call("GET", "/metrics").text


def test_counted_tokens_are_those_of_the_request(stage):
    earlier = post(stage).json()["id"]
    fields = {"input": "more", "tools": TOOLS, "instructions": "Be brief.", "previous_response_id": earlier}
    counted = stage.client.responses.input_tokens.count(model="m", **fields).input_tokens
    assert counted == post(stage, **fields).json()["usage"]["input_tokens"]


def test_truncation_drops_old_turns_and_keeps_its_cut_in_place(stage):
    stage.reset("ok", context_length=300)
    turns, openings = [], []
    for number in range(40):
        turns.append(user(f"q{number:02}" + "." * 20))
        assert post(stage, input=turns, instructions="Rules", truncation="auto").ok
        assert stage.prompt.startswith("system:Rules;user:q") and f"q{number:02}" in stage.prompt
        openings.append(stage.prompt[:21])
        turns.append({"role": "assistant", "content": "ok"})
    assert 1 < len(set(openings)) < 20
    error = refusal(stage, input=turns)
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    assert refusal(stage, input="." * 400, truncation="auto")["code"] == "context_length_exceeded"


def test_truncation_in_a_tool_loop_keeps_the_question_and_each_results_call(stage):
    stage.reset("ok", context_length=400)
    items = [user("Question")]
    for number in range(20):
        items.append({"type": "function_call", "call_id": str(number), "name": "get", "arguments": "{}"})
        items.append({"type": "function_call_output", "call_id": str(number), "output": f"r{number}"})
    assert post(stage, input=items, truncation="auto").ok
    assert stage.prompt.startswith("user:Question;assistant:[") and stage.prompt.endswith("tool:r19;assistant:")


def test_truncation_keeps_most_of_a_long_answer_and_leaves_room_for_the_reply(stage):
    stage.reset("a" * 900, context_length=2000)
    items = [user("Task")]
    for number in range(40):
        items.append({"type": "function_call", "call_id": str(number), "name": "get", "arguments": "{}"})
        items.append({"type": "function_call_output", "call_id": str(number), "output": f"r{number}"})
    response = post(stage, input=[*items, user("Go on")], truncation="auto").json()
    assert stage.prompt.startswith("user:Task;assistant:[") and "tool:r20;" in stage.prompt
    assert "tool:r0;" not in stage.prompt and response["usage"]["output_tokens"] >= 2000 // 8
    assert post(stage, input=items, truncation="auto", max_output_tokens=5000).json()["status"] == "completed"


def test_a_limit_beyond_the_context_only_cuts_the_reply_off(stage):
    stage.reset("a" * 50, context_length=40)
    assert respond(stage, max_output_tokens=1000)["incomplete_details"] == {"reason": "max_output_tokens"}


def test_every_call_that_cannot_be_run_is_incomplete(stage):
    calls = [("get_weather", {"days": days}) for days in ("many", 3, "few")]
    stage.reset(hermes(calls) + '<tool_call>{"name": "get_weather", "arguments": {"city": "\\ud83d"}}', **PARSERS)
    statuses = [item["status"] for item in respond(stage, tools=TOOLS)["output"]]
    assert statuses == ["incomplete", "completed", "incomplete", "incomplete"]


def test_a_stored_conversation_is_bounded_like_a_body(stage, monkeypatch):
    first = post(stage, input=[user([{"text": "a"}] * 1000)]).json()["id"]
    (item,) = stage.client.responses.input_items.list(first)
    assert len(item.content) == 1  # so that references cannot multiply its parts
    monkeypatch.setattr(stored_responses, "MAX_ITEMS", 4)
    assert refusal(stage, input=[user("b")] * 3, previous_response_id=first)["code"] == "request_too_large"


def test_a_failure_in_mid_stream_ends_it_with_events_and_stores_nothing(stage, monkeypatch):
    def fail(submit, sample):
        yield Output(submit.id, 0, tuple(stage.frontend.tokenizer.encode("a")))
        yield Output(submit.id, 0, finish=Finish(FinishReason.ERROR, message="Lost."))

    monkeypatch.setattr(stage, "_say", fail)
    events = named_events(post(stage, stream=True))
    valid_response_events(events)
    assert [event["type"] for event in events[-2:]] == ["error", "response.failed"]
    assert events[-1]["response"]["error"] == {"code": "server_error", "message": "Lost."}
    assert refusal(stage, previous_response_id=events[0]["response"]["id"])
    with pytest.raises(openai.APIError, match="Lost"):
        list(stage.client.responses.create(model="m", input="hi", stream=True))


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"tools": [TOOLS[0], {"type": "web_search"}]}, "tools[1]", "a hosted tool of type 'web_search'"),
        ({"tools": TOOLS, "tool_choice": {"type": "file_search"}}, "tool_choice", "a hosted tool"),
        ({"tools": [{"type": "function", "name": "a b"}]}, "tools[0].name", "tools[0].name must be"),
        ({"tools": [{"type": "function"}]}, "tools[0].name", "is required"),
        ({"input": [user([{"type": "input_image"}])]}, "input[0].content[0]", "'input_image'"),
        ({"input": [{"type": "computer_call"}]}, "input[0]", "'computer_call'"),
        ({"input": [{"type": "function_call", "name": "get"}]}, "input[0].call_id", "is required"),
        ({"input": [3]}, "input[0]", "should be an object"),
        ({"input": []}, "input", "is required"),
        ({"input": [{"role": "assistant", "tool_calls": [{}]}]}, "input[0].tool_calls", "a chat's form"),
        ({"tools": [{"type": "namespace", "name": "a", "tools": TOOLS * 200}] * 2}, "tools", "more than 512"),
        ({"system": "Be brief."}, "system", "Anthropic's name"),
        ({"background": True}, "background", "does not support"),
        ({"conversation": "conv_1"}, "conversation", "does not support"),
        ({"include": ["message.output_text.logprobs"]}, "include", "logprobs"),
        ({"n": 2}, "n", "several samples"),
        ({"text": {"verbosity": "low"}}, "text.verbosity", "does not support"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": 3}}}}, "text.format", ""),
        ({"max_output_tokens": -1}, "max_output_tokens", "max_output_tokens must be at least 0"),
        ({"temperature": -1}, "temperature", "at least 0"),
        ({"lora_path": "a"}, "lora_path", "LoRA"),
    ],
)
def test_a_refusal_names_this_routes_field(stage, fields, param, words):
    error = refusal(stage, **fields)
    assert error["param"] == param and words in error["message"] and not stage.submits

"""Constrained output, from a request's fields to the grammar that the engine gets."""

import asyncio
import json
import socket
from contextlib import closing
from itertools import chain

import aiohttp
import msgspec
import psutil
import pydantic
import pytest

from baton.core.messages import Abort, Grammar, SamplingParams, Submit
from baton.core.shared_params import SharedParamsSender
from baton.core.tokens import packed
from baton.server import relay
from baton.server.api import chat
from baton.server.gateway.service import GatewayConfig, start_gateway
from baton.server.grammars.checker import GrammarChecker
from baton.server.grammars.compiler import CompilerSetup
from baton.server.info import server_info
from baton.utils.errors import RequestError, StartupError
from baton.utils.grammar import MAX_SOURCE_CHARACTERS
from baton.utils.rpc import encode
from unit.api.actor import FORBIDDEN
from unit.api.scripted import CHAT, COMPLETIONS, GENERATE, MINIMAL
from unit.text.replies import VOCAB_SIZE, WRITERS, text_files

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
FORMAT = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
RIGHT, WRONG = '{"a": 1}', '{"a": "1"}'
CONSTRAINTS = [
    {"json_schema": SCHEMA},
    {"json_schema": json.dumps(SCHEMA)},
    {"regex": r'\{"a": \d/?\}'},
    {"ebnf": 'root ::= "{\\"a\\": " digit+ "}"\ndigit ::= [0-9]'},
]


def reference_chain(length):
    links = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


@pytest.mark.parametrize("constraint", CONSTRAINTS)
def test_a_native_constraint_binds_its_own_prompt(stage, constraint):
    stage.reset(RIGHT, WRONG)
    body = {"text": ["a", "b"], "sampling_params": [constraint | {"n": 2}, {"n": 2}]}
    replies = stage.server.post(GENERATE, body).json()
    assert [reply["meta_info"]["finish_reason"]["type"] for reply in replies] == ["stop", FORBIDDEN, "stop", "stop"]


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@pytest.mark.parametrize("constraint", [*CONSTRAINTS, {"response_format": FORMAT}])
def test_openai_routes_take_every_constraint(stage, path, constraint):
    stage.reset(RIGHT, WRONG)
    choices = stage.server.post(path, constraint | {"n": 2}).json()["choices"]
    assert [choice["finish_reason"] for choice in choices] == ["stop", FORBIDDEN]


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"response_format": {"type": "json_schema", "name": "x", "strict": True, "schema": SCHEMA}},
        {"response_format": {"type": "json_schema", "json_schema": SCHEMA}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "x"} | SCHEMA}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA, "required": ["a"]}}},
        {"response_format": FORMAT | {"type": "json_object"}},
        {"response_format": {"schema": SCHEMA}},
        {"json_schema": FORMAT["json_schema"]},
        {"json_schema": json.dumps(FORMAT)},
    ],
)
def test_a_schema_binds_wherever_a_client_puts_it(stage, fields):
    stage.reset(RIGHT, WRONG)
    assert [choice[3] for choice in stage.chat(**fields, n=2)] == ["stop", FORBIDDEN]


@pytest.mark.parametrize(
    "format",
    [
        {"type": "json_object", "value": SCHEMA},
        {"type": "json_schema", "json_schema": {"name": "x", "shema": SCHEMA}},
        {"type": "json_schema", "json_schema": {"name": "x", "schema": json.dumps(SCHEMA)}},
        FORMAT | {"type": "text"},
        FORMAT | {"schema": {"type": "object"}},
    ],
)
def test_a_schema_that_would_be_lost_is_refused(stage, format):
    response = stage.server.post(CHAT, {"response_format": format})
    assert response.status_code == 400 and response.json()["error"]["param"].startswith("response_format")


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, GENERATE])
def test_no_route_lets_a_reply_end_in_its_reasoning(stage, path):
    stage.reset("Hm.", f"Hm.</think>{RIGHT}", reasoning_parser="deepseek-r1")
    fields = {"json_schema": SCHEMA, "n": 2}
    if path == GENERATE:
        replies = stage.server.post(path, {"text": "<think>", "sampling_params": fields}).json()
        ends = [reply["meta_info"]["finish_reason"]["type"] for reply in replies]
    else:
        choices = stage.server.post(path, fields | ({} if path == CHAT else {"prompt": "<think>"})).json()["choices"]
        ends = [choice["finish_reason"] for choice in choices]
    assert ends == [FORBIDDEN, "stop"]


def test_json_object_is_any_object(stage):
    stage.reset(WRONG, "[]")
    assert [choice[3] for choice in stage.chat(response_format={"type": "json_object"}, n=2)] == ["stop", FORBIDDEN]


def test_the_clients_parse(stage):
    class Inner(pydantic.BaseModel):
        a: int

    class Outer(pydantic.BaseModel):
        items: list[Inner]

    stage.reset(f'{{"items": [{RIGHT}]}}')
    reply = stage.client.chat.completions.parse(model="tiny", **MINIMAL[CHAT], response_format=Outer)
    assert reply.choices[0].message.parsed == Outer(items=[Inner(a=1)])


@pytest.mark.parametrize(
    ("variables", "opening", "reasoning"),
    [
        ({}, "<think>Hm.</think>\n\n", "Hm."),
        ({}, "", ""),
        ({"enable_thinking": True}, "Hm.</think>", "Hm."),
        ({"enable_thinking": False}, "", ""),
    ],
)
def test_the_json_is_the_content_and_comes_after_any_reasoning(stage, variables, opening, reasoning):
    stage.reset(opening + RIGHT, opening + WRONG, reasoning_parser="qwen3")
    right, wrong = stage.chat(response_format=FORMAT, n=2, chat_template_kwargs=variables)
    assert (right, wrong[3]) == ((reasoning, RIGHT, [], "stop"), FORBIDDEN)


def test_a_raw_prompt_may_open_the_reasoning_too(stage):
    stage.reset(f"</think>{RIGHT}", reasoning_parser="deepseek-r1")
    choices = stage.server.post(COMPLETIONS, {"prompt": ["a<think>\n", "a"], "response_format": FORMAT}).json()[
        "choices"
    ]
    assert [choice["finish_reason"] for choice in choices] == ["stop", FORBIDDEN]


def test_a_response_format_leaves_room_for_calls(stage):
    stage.reset(RIGHT, WRITERS["qwen"]([("f", {})]), WRONG, tool_call_parser="qwen")
    choices = stage.chat(response_format=FORMAT, tools=[{"function": {"name": "f"}}], n=3)
    assert [choice[3] for choice in choices] == ["stop", "tool_calls", FORBIDDEN]


def test_a_reply_of_one_token(stage):
    stage.reset(RIGHT)
    assert stage.chat(response_format=FORMAT, max_tokens=1) == [("", '{"', [], "length")]


@pytest.mark.parametrize(
    ("param", "value", "reason"),
    [
        ("json_schema", {"type": "thing"}, "Invalid type"),
        ("json_schema", {"type": "string", "minLength": 2, "maxLength": 1}, "Unsatisfiable"),
        ("json_schema", {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ("json_schema", {"$ref": "#"}, "no text matches"),
        ("json_schema", '{"not":' * 99 + "{}" + "}" * 99, "nested more than"),
        ("json_schema", reference_chain(20_000), "nested too deeply"),
        ("regex", "(a", "unclosed group"),
        ("regex", "a" * MAX_SOURCE_CHARACTERS, "longer than"),
        ("ebnf", "root ::= missing", "missing"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_grammar_is_refused_with_its_reason_before_any_stream(stage, param, value, reason):
    response = stage.server.post(GENERATE, {"sampling_params": {param: value}, "stream": True})
    error = response.json()["error"]
    assert (response.status_code, error["param"], error["code"]) == (400, param, "invalid_grammar")
    assert reason in error["message"]
    assert not stage.submits


def test_a_remote_reference_is_not_fetched(stage):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        schema = {"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"}
        assert stage.server.post(CHAT, {"json_schema": schema}).status_code == 400
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_the_checker_outlives_a_slow_grammar_remembers_it_and_leaves_no_process():
    slow = "".join(f'r{i} ::= "a" r{i + 1}\n' for i in range(30_000)) + 'r30000 ::= "a"\nroot ::= r0'
    others = set(psutil.Process().children())

    async def run(checker):
        for _ in range(2):
            with pytest.raises(RequestError, match=r"more than 0\.3 s"):
                await checker.lark_from_gbnf(slow, "ebnf")
            await checker.check('start: "a"', "ebnf")
            yield set(psutil.Process().children()) - others

    async def processes():
        with closing(GrammarChecker(CompilerSetup(text_files().tokenizer_json, VOCAB_SIZE, (258,), 0.3))) as checker:
            return [children async for children in run(checker)]

    first, second = asyncio.run(processes())
    assert len(first) == 1 and first == second
    assert set(psutil.Process().children()) == others


def test_a_check_goes_on_until_all_who_wait_for_it_have_left():
    slow = "".join(f'r{i} ::= "a" r{i + 1}\n' for i in range(35_000)) + 'r35000 ::= "a"\nroot ::= r0'
    others = set(psutil.Process().children())

    async def run(checker):
        leaves, stays = (asyncio.create_task(checker.lark_from_gbnf('root ::= "a"', "ebnf")) for _ in range(2))
        await asyncio.sleep(0)
        leaves.cancel()
        assert '"a"' in await stays
        (child,) = set(psutil.Process().children()) - others
        idle_s = child.cpu_times().user
        both = [asyncio.create_task(checker.lark_from_gbnf(slow, "ebnf")) for _ in range(2)]
        while child.cpu_times().user < idle_s + 0.02:
            await asyncio.sleep(0.01)
        for request in both:
            request.cancel()
        while child.is_running():
            await asyncio.sleep(0.01)

    with closing(GrammarChecker(CompilerSetup(text_files().tokenizer_json, VOCAB_SIZE, (258,), 600))) as checker:
        asyncio.run(asyncio.wait_for(run(checker), 60))


def test_the_relay_checks_grammars_and_keeps_aborts_that_come_meanwhile(stage):
    sources = ["start: missing", f"start: <[{VOCAB_SIZE}]>", "start: /b*/", "start: /c*/"]
    requests = [Submit(id, packed([1]), SamplingParams(grammar=Grammar(source))) for id, source in enumerate(sources)]
    sharer = SharedParamsSender()

    async def finishes():
        async with aiohttp.ClientSession() as session, session.ws_connect(stage.server.url + relay.ROUTE) as link:
            await link.receive_bytes()
            for message in (*chain.from_iterable(map(sharer.pack, requests)), Abort(2, 0), Abort(3)):
                await link.send_bytes(encode(message))
            found = {}
            while len(found) < len(requests):
                report = msgspec.msgpack.decode(await link.receive_bytes(), type=relay.LoadReport)
                found |= {output.id: output.finish.reason for output in report.outputs}
                found |= {id: refusal.reason for id, refusal in report.refusals.items()}
            return found

    assert asyncio.run(finishes()) == {0: "error", 1: "error", 2: "stop", 3: "abort"}
    (started,) = stage.submits
    assert (started.params.grammar.source, [abort.id for abort in stage.aborts]) == (sources[2], [started.id])


@pytest.mark.parametrize(("own_flag", "variant"), [(None, "qwen"), ("llama3", "llama3")])
def test_the_gateway_has_its_workers_parsers_unless_it_is_given_its_own(stage, own_flag, variant):
    stage.reset("Hm.</think>" + WRITERS[variant]([("f", {})]), tool_call_parser="qwen", reasoning_parser="qwen3")
    body = MINIMAL[CHAT] | {"tools": [{"function": {"name": "f"}}], "tool_choice": "required"}
    body["chat_template_kwargs"] = {"enable_thinking": True}

    async def ask():
        async with start_gateway(GatewayConfig((), (stage.server.url,), tool_call_parser=own_flag)) as service:
            return await (await chat.prepare(service.frontend, body)).whole()

    message = asyncio.run(ask())["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("Hm.", None)
    assert message["tool_calls"][0]["function"] == {"name": "f", "arguments": "{}"}
    stage.server.post(CHAT, body)
    assert stage.submits[0].prompt == stage.submits[1].prompt


def test_the_gateway_chooses_parsers_for_its_workers_model_and_refuses_a_pair_that_cannot_work(stage):
    async def parsers(**flags):
        async with start_gateway(GatewayConfig((), (stage.server.url,), **flags)) as service:
            told = server_info(service.frontend.current(), {})
            return told["tool_call_parser"], told["reasoning_parser"]

    stage.reset(model_type="kimi_k2", tool_call_parser="qwen")
    assert asyncio.run(parsers(reasoning_parser="auto")) == ("qwen", "kimi_k2")
    with pytest.raises(StartupError, match="cannot go with qwen"):
        asyncio.run(parsers(reasoning_parser="gpt-oss"))

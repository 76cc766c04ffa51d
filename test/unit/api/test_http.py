"""Bodies, errors, streams and disconnects, on the wire."""

import asyncio
import codecs
import json
import socket

import openai
import pytest
import requests

from baton.core.messages import Finish, FinishReason
from baton.server.api import http
from baton.server.api.http import MAX_BODY_BYTES
from baton.server.api.parsing import MAX_JSON_DEPTH
from baton.utils.errors import RequestError
from unit.api.scripted import CHAT, COMPLETIONS, GENERATE, HANG, MINIMAL, delta

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word on /v1/completions

FAILURE = delta(finish=Finish(FinishReason.ERROR, message="The engine died."))
every_route = pytest.mark.parametrize("path", MINIMAL)


def post_raw(server, data):
    return requests.post(server.url + GENERATE, data=data, timeout=10)


def nested(depth):
    return b'{"text": "hi", "extra": ' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"


def read_until(connection, marker):
    received = b""
    while marker not in received:
        chunk = connection.recv(4096)
        assert chunk, received
        received += chunk
    return received


@pytest.mark.parametrize("body", [codecs.BOM_UTF8 + b'{\r\n"text": "hi"\r\n}\r\n', nested(MAX_JSON_DEPTH)])
def test_json_needs_no_content_type(server, body):
    assert post_raw(server, body).json()["text"] == "a0"


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b'{"text": "\xff"}',
        rb'{"text": "\ud800"}',
        b'{"text": "hi", "sampling_params": {"top_p": NaN}}',
        b'{"text": "hi", "sampling_params": {"top_p": 1e999}}',
        pytest.param(nested(MAX_JSON_DEPTH + 1), id="deep"),
        pytest.param(nested(100_000), id="deeper than the stack"),
    ],
)
def test_bad_json_is_a_400(server, body):
    response = post_raw(server, body)
    assert response.status_code == 400
    assert set(response.json()["error"]) == {"message", "type", "param", "code"}


def test_a_body_declared_too_large_is_refused_unread(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=5) as connection:
        connection.sendall(b"POST /generate HTTP/1.1\r\nHost: t\r\nContent-Length: %d\r\n\r\n" % (MAX_BODY_BYTES + 1))
        assert read_until(connection, b"request_too_large").startswith(b"HTTP/1.1 400")


def test_a_chunked_body_has_the_same_limit(server):
    response = post_raw(server, iter([b" " * MAX_BODY_BYTES, b'{"text": "hi"}']))
    assert (response.status_code, response.json()["error"]["code"]) == (400, "request_too_large")


@pytest.mark.parametrize(("path", "status"), [("/nowhere", 404), (CHAT, 405)])
def test_routing_errors_have_the_same_shape(server, path, status):
    response = requests.get(server.url + path, timeout=10)
    assert (response.status_code, response.json()["error"]["type"]) == (status, "invalid_request_error")


@every_route
@pytest.mark.parametrize(
    ("step", "status", "message"),
    [
        (FAILURE, 503, "The engine died."),
        (RequestError("Draining.", status=503), 503, "Draining."),
        (ValueError("a secret"), 500, "Internal server error. The server's log has the details."),
    ],
)
def test_a_failure_is_a_status_or_an_error_event(server, frontend, path, step, status, message):
    frontend.script = [delta("a"), step]
    response = server.post(path)
    assert (response.status_code, response.json()["error"]["message"]) == (status, message)
    _, last = server.events(path)
    assert last == response.json()


def test_the_sdk_raises_on_an_error_event(client, frontend):
    frontend.script = [delta("a"), FAILURE]
    stream = client.completions.create(model="any", prompt="hi", stream=True)
    assert next(stream).choices[0].finish_reason is None
    with pytest.raises(openai.APIError, match="The engine died"):
        next(stream)


def test_generated_text_cannot_end_a_stream_or_a_line(server, frontend):
    text = "\\[DONE]\n\ndata: [DONE]\n\n"
    frontend.script = [delta(text, finish=Finish(FinishReason.LENGTH))]
    assert server.post(COMPLETIONS, {"stream": True}).content.count(b"[DONE]") == 1
    assert server.events(COMPLETIONS)[0]["choices"][0]["text"] == text
    assert b"\n" not in server.post(COMPLETIONS).content


@pytest.mark.parametrize(
    ("stream", "is_prefill_worker", "filler"), [(True, False, b"\n"), (True, True, b"\n"), (False, True, b" ")]
)
def test_headers_come_first_and_silence_is_filled(server, frontend, monkeypatch, stream, is_prefill_worker, filler):
    monkeypatch.setattr(http, "IDLE_WRITE_S", 0.02)
    frontend.script, frontend.is_prefill_worker = [HANG], is_prefill_worker
    with server.connect(CHAT, {"stream": stream}) as connection:
        received = read_until(connection, b"\r\n\r\n" + b"1\r\n%b\r\n" % filler * 2)
    assert received.startswith(b"HTTP/1.1 200")


def test_a_prefill_reply_is_a_normal_one_without_tokens(server, frontend):
    frontend.script, frontend.is_prefill_worker = [delta(finish=Finish(FinishReason.LENGTH))], True
    reply = json.loads(server.post(GENERATE, {"return_logprob": True}).content)
    assert (reply["text"], reply["output_ids"], reply["meta_info"]["input_token_logprobs"]) == ("", [], [])
    frontend.script = [FAILURE]
    assert server.post(GENERATE).json()["error"]["message"] == "The engine died."


@every_route
@pytest.mark.parametrize(("stream", "is_prefill_worker"), [(True, False), (False, False), (False, True)])
def test_leaving_ends_the_work(server, frontend, monkeypatch, path, stream, is_prefill_worker):
    monkeypatch.setattr(http, "IDLE_WRITE_S", 60)  # it must not take a failed write to notice
    frontend.script, frontend.is_prefill_worker = [delta("a"), HANG], is_prefill_worker
    with server.connect(path, {"stream": stream}):
        assert frontend.started.wait(5)
        assert not frontend.closed.is_set()
    assert frontend.closed.wait(5)


def test_a_client_that_stopped_reading_can_still_leave(server, frontend):
    frontend.script = [delta("a" * 2**20, tokens=[1])] * 64 + [HANG]
    with server.connect(COMPLETIONS, {"stream": True}) as connection:
        read_until(connection, b"data: ")
    assert frontend.closed.wait(5)


def test_a_stream_is_made_no_faster_than_it_is_read():
    async def chunks():
        while True:
            made.append(None)
            yield b"x"

    async def send(message):
        if len(made) == 3:
            blocked.set()
            await asyncio.Event().wait()

    async def leave_once_blocked():
        await blocked.wait()
        for _ in range(10):
            await asyncio.sleep(0)
        return {"type": "http.disconnect"}

    made, blocked = [], asyncio.Event()
    asyncio.run(http.stream_response(chunks(), "text/plain")({}, leave_once_blocked, send))
    assert len(made) == 3


@every_route
def test_a_traceparent_reaches_its_own_jobs_only(server, frontend, path):
    parent = f"00-{'1' * 32}-{'2' * 16}-01"
    with requests.Session() as session:
        for headers in ({"traceparent": parent}, {}):
            session.post(server.url + path, json=MINIMAL[path], headers=headers, timeout=10)
            assert frontend.jobs[0].traceparent == headers.get("traceparent")

"""What a request may cost before it is parsed, and what is counted and logged of it."""

import asyncio
import json
import logging
import socket
from contextlib import suppress
from random import Random

import pytest
from prometheus_client.parser import text_string_to_metric_families

from baton.server.api import http, parsing
from baton.server.serve import MAX_HEAD_BYTES
from baton.utils.errors import RequestError
from support.servers import wait_until
from unit.api import servers


@pytest.fixture(scope="module")
def worker():
    with servers.worker() as running:
        yield running


def begin(worker, length, first_bytes):
    connection = socket.create_connection(("127.0.0.1", worker.port), timeout=5)
    connection.sendall(b"POST /generate HTTP/1.1\r\nHost: t\r\nContent-Length: %d\r\n\r\n%b" % (length, first_bytes))
    return connection


def random_value(random, depth):
    """With its depth, and its number of arrays, objects and keys."""
    text = "".join(random.choices('\\"[]{},:é\n', k=random.randrange(6)))
    if not depth or random.random() < 0.2:
        return text, 0, 0
    values, depths, parts = zip(*(random_value(random, depth - 1) for _ in range(random.randint(1, 3))), strict=True)
    if random.random() < 0.5:
        return list(values), max(depths) + 1, sum(parts) + 1
    return {f"{text}{i}": value for i, value in enumerate(values)}, max(depths) + 1, sum(parts) + 1 + len(values)


def test_the_gauge_is_exact_wherever_a_document_is_cut(monkeypatch):
    def passes(document, depth, parts):
        monkeypatch.setattr(parsing, "MAX_JSON_DEPTH", depth)
        monkeypatch.setattr(parsing, "MAX_JSON_PARTS", parts)
        with suppress(RequestError):
            parsing.JsonLimits("It").feed(document)
            return True
        return False

    random = Random(0)
    for _ in range(200):
        value, depth, parts = random_value(random, 4)
        document = json.dumps(value, ensure_ascii=random.random() < 0.5).encode()
        monkeypatch.setattr(parsing, "_SLICE_BYTES", random.choice([1, 2, 3, 7, 1000]))
        assert passes(document, depth, parts), document
        assert not passes(document, depth - 1, parts) and not passes(document, depth, parts - 1), document


@pytest.mark.parametrize(
    ("item", "count", "phrase"),
    [
        (b"1,", parsing.MAX_JSON_ITEMS, b"items"),
        (b"[],", parsing.MAX_JSON_PARTS, b"arrays, objects and keys"),
        (b"[", parsing.MAX_JSON_DEPTH, b"levels deep"),
    ],
)
def test_a_body_that_would_be_slow_to_parse_is_refused_before_its_end(worker, item, count, phrase):
    with begin(worker, http.MAX_BODY_BYTES, b'{"input_ids": [' + item * count) as connection:
        reply = connection.makefile("rb")
        assert reply.readline().startswith(b"HTTP/1.1 400")
        connection.shutdown(socket.SHUT_WR)
        assert phrase in reply.read()


def test_loads_come_only_as_json(worker):
    assert worker.call("GET", "/v1/loads?format=json").json()["loads"]
    refusal = worker.call("GET", "/v1/loads?format=prometheus")
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "format")


def test_punctuation_in_a_string_is_not_counted(worker):
    fields = {"text": "hi", "user": '"[{,:' * parsing.MAX_JSON_PARTS}
    assert worker.call("POST", "/generate", json=fields).status_code == 200


def test_a_body_that_stops_arriving_is_given_up(worker, monkeypatch):
    monkeypatch.setattr(http, "BODY_TIMEOUT_S", 0.05)
    with begin(worker, 100, b"{") as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


def test_unfinished_bodies_share_a_budget_that_spares_small_ones(worker, monkeypatch):
    def status(padding):
        return worker.call("POST", "/tokenize", data=b" " * padding + b'{"prompt": "hi"}').status_code

    large = 2 * http.SMALL_BODY_BYTES
    monkeypatch.setattr(http, "MAX_ARRIVING_BYTES", 2 * large)
    with begin(worker, 3 * large, b" " * 2 * large):
        wait_until(lambda: http._arriving_bytes == 2 * large)
        assert (status(large), status(0)) == (503, 200)
    wait_until(lambda: status(large) == 200)


@pytest.mark.parametrize(
    "start",
    [
        b"GET /",
        b"GET /health HTTP/1.1\r\nName: ",
        b"POST /generate HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{\r\n0\r\nTrailer: ",
    ],
)
def test_a_head_without_end_is_cut_off(worker, start):
    with socket.create_connection(("127.0.0.1", worker.port), timeout=5) as connection:
        connection.sendall(start)
        with pytest.raises(ConnectionError):
            for _ in range(500):
                connection.sendall(b"a" * MAX_HEAD_BYTES)


def test_requests_are_counted_under_labels_that_clients_cannot_choose():
    with servers.worker() as worker:
        for method, path in [("GET", "/v1/models/a"), ("GET", "/v1/models/b"), ("GET", "/c"), ("PURGE", "/ping")]:
            worker.call(method, path)
        families = text_string_to_metric_families(worker.call("GET", "/metrics").text)
    ended = [each for family in families for each in family.samples if each.name == "sglang:http_responses_total"]
    assert {(s.labels["endpoint"], s.labels["method"], s.labels["status_code"]): s.value for s in ended} == {
        ("/v1/models/{name}", "GET", "200"): 2,
        ("other", "GET", "404"): 1,
        ("/ping", "other", "405"): 1,
    }


def test_a_request_is_logged_on_demand_in_one_plain_line(worker, caplog):
    caplog.set_level(logging.INFO, "baton")
    worker.call("GET", "/ping")
    worker.call("GET", "/ping")  # by now the first has ended
    assert not caplog.records
    caplog.set_level(logging.INFO, "baton.http")
    worker.call("GET", "/a%0A%1B[2J%25s" + "b" * 1000 + "?key=hidden")
    (line,) = wait_until(lambda: [message for message in caplog.messages if "404" in message and "/a" in message])
    assert line.startswith(r"127.0.0.1 GET '/a\n\x1b[2J%sbbb") and len(line) < 300 and "hidden" not in line


@pytest.mark.parametrize("indent", [None, 1])
def test_a_body_that_is_decoded_in_turns_is_the_same(monkeypatch, indent):
    monkeypatch.setattr(parsing, "_SLICE_BYTES", 8)
    random = Random(0)
    for _ in range(200):
        body = {"ids": [[1, 2], [], [3.5]], **{str(name): random_value(random, 4)[0] for name in range(3)}}
        assert asyncio.run(parsing.decode_body(json.dumps(body, indent=indent).encode())) == body


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (b'{"a": [[1], [1e999]]}', "The field 'a' is not valid JSON: Number out of range"),
        (b'{"a": [["\xff"], [2, 3]]}', "The field 'a' is not valid JSON"),
        (b'{"a": [[1], [2,]]}', r"The request body is not valid JSON: .*\(byte 15\)"),
        (b"[[1]]", "The request body must be a JSON object"),
    ],
)
def test_a_fault_in_any_part_of_such_a_body_is_refused(monkeypatch, body, said):
    monkeypatch.setattr(parsing, "_SLICE_BYTES", 8)
    with pytest.raises(RequestError, match=said):
        asyncio.run(parsing.decode_body(body))


@pytest.mark.parametrize("body", [{"ids": [[0], *[0] * 200_000]}, dict.fromkeys(map(str, range(20_000)), 0)])
def test_a_body_of_very_many_pieces_is_not_decoded_piece_by_piece(monkeypatch, body):
    calls, decode = [], parsing._decode
    monkeypatch.setattr(parsing, "_decode", lambda *arguments: calls.append(1) or decode(*arguments))
    assert asyncio.run(parsing.decode_body(json.dumps(body).encode())) == body and len(calls) <= 3

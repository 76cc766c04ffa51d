"""One request id in the reply, in the access log and on both sides of a gateway."""

import logging
import random
import re

import pytest
import requests

from baton.server.observe.request_id import MAX_CHARACTERS, RequestId
from baton.utils.auth import Keys
from support.servers import bearer, wait_until
from unit.api import servers
from unit.api.scripted import CHAT, COMPLETIONS, GENERATE, MINIMAL

KEY = "a key"


@pytest.fixture(scope="module")
def worker():
    with servers.worker(Keys(KEY)) as worker:
        yield worker


def post(server, path=GENERATE, header=None, key=KEY, **fields):
    headers = bearer(key) | {"X-Request-Id": header}
    return requests.post(server.url + path, json=MINIMAL.get(path, {}) | fields, headers=headers, timeout=10)


def ids(reply):
    body = reply.json()
    return reply.headers["x-request-id"], body.get("meta_info", body)["id"]


@pytest.mark.parametrize(("path", "prefix"), [(GENERATE, ""), (COMPLETIONS, "cmpl-"), (CHAT, "chatcmpl-")])
def test_the_header_is_the_rid_and_a_request_without_one_gets_its_own(worker, path, prefix):
    assert ids(post(worker, path, 'my "id" %s')) == ('my "id" %s',) * 2
    (header, rid), (other, _) = (ids(post(worker, path, empty)) for empty in (None, ""))
    assert header == rid != other and re.fullmatch(prefix + "[0-9a-f]{32}", rid)


def test_the_bodys_rid_goes_first_and_the_access_log_joins_the_two(worker, caplog):
    caplog.set_level(logging.INFO, "baton.http")
    assert ids(post(worker, rid="alone")) == ("alone", "alone")
    assert ids(post(worker, header="outer", rid="inner")) == ("outer", "inner")
    made, rid = ids(post(worker, rid="a\r\nset-cookie: é"))
    assert rid == "a\r\nset-cookie: é" and re.fullmatch("[0-9a-f]{32}", made)
    expected = {
        'rid="alone"',
        'rid="inner" x-request-id="outer"',
        rf'rid="a\r\nset-cookie: \u00e9" x-request-id="{made}"',
    }
    wait_until(lambda: expected <= {line.partition(" ms ")[2] for line in caplog.messages})


def test_streams_and_errors_have_the_header(worker):
    replies = [
        post(worker, header="a", stream=True),
        post(worker, header="a", text=None),
        post(worker, header="a", key=None),
        post(worker, "/v1/models", header="a"),
    ]
    assert [(each.status_code, each.headers["x-request-id"]) for each in replies] == [
        (status, "a") for status in (200, 400, 401, 405)
    ]


def test_a_crash_names_its_request(worker, caplog, monkeypatch):
    monkeypatch.setattr(worker.service.frontend, "check_room", lambda: 1 / 0)
    reply = post(worker, header="unlucky")
    assert (reply.status_code, reply.headers["x-request-id"]) == (500, "unlucky")
    wait_until(lambda: 'It was serving rid="unlucky"' in caplog.text)


@pytest.mark.parametrize("header", ["a" * (MAX_CHARACTERS + 1), "é", "a\tb"])
def test_a_bad_header_is_refused_and_not_repeated(worker, header):
    reply = post(worker, header=header)
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "invalid_request_id")
    assert re.fullmatch("[0-9a-f]{32}", reply.headers["x-request-id"])
    assert post(worker, header="a" * MAX_CHARACTERS).ok


def test_whatever_a_client_sends_the_reply_has_a_fit_header():
    generator = random.Random(0)

    def text():
        return "".join(generator.choices("ab :\r\n\0\x7fé\ud800", k=generator.choice([0, 1, 2, 3]))) * (
            generator.choice([1, 1, 200])
        )

    for _ in range(2000):
        request_id, in_body = RequestId(text()), text()
        rid, header = request_id.choose_rid(in_body, "cmpl-"), request_id.in_reply
        assert rid == (in_body or header)
        assert header.isascii() and header.isprintable() and 0 < len(header.strip()) == len(header) <= MAX_CHARACTERS


def test_the_gateway_passes_the_id_to_its_worker(worker):
    with servers.gateway(worker, Keys(KEY)) as gateway:
        header, rid = ids(post(gateway, CHAT))
    assert header == rid == worker.service.frontend.backend.submits[-1].rid

"""Keys, on every route that a worker or a gateway has."""

import logging
import os

import pytest
import requests

from baton.cli import read_command
from baton.errors import StartupError
from baton.server.access import Clearance, accepted_keys
from baton.trust import Keys, take_keys
from unit.api import servers

USER, ADMIN, SECRET = "user-key-3141", "admin-key-2718", "peer-secret-1618"
BOTH = Keys(USER, ADMIN)
OPEN = {"/health", "/health_generate", "/ready", "/readiness", "/ping", "/metrics"}
FOR_USERS = {
    *("/generate", "/encode", "/tokenize", "/detokenize", "/get_load", "/openapi.json", "/baton/text"),
    *("/model_info", "/get_model_info", "/server_info", "/get_server_info"),
}


@pytest.fixture(scope="module")
def worker():
    with servers.worker(BOTH, SECRET) as running:
        yield running


@pytest.fixture(scope="module")
def gateway(worker):
    with servers.gateway(worker, BOTH, secret=SECRET) as running:
        yield running


@pytest.fixture(params=["worker", "gateway"])
def guarded(request):
    return request.getfixturevalue(request.param)


def admitted_by(method, path):
    if path in OPEN:
        return {None, "guess", SECRET, USER, ADMIN}
    if path in FOR_USERS or path.startswith("/v1/") or (method == "GET" and path.startswith("/workers")):
        return {USER, ADMIN}
    return {ADMIN}


def test_every_route_asks_for_its_key_and_tells_none(guarded, caplog):
    caplog.set_level(logging.DEBUG, "baton")
    caplog.set_level(logging.DEBUG, "baton.http")
    told = []
    for method, path in guarded.routes():
        replies = {key: guarded.call(method, path, key, data="[]") for key in (None, "guess", SECRET, USER, ADMIN)}
        assert {key for key, reply in replies.items() if reply.status_code != 401} == admitted_by(method, path), path
        assert all(reply.status_code < 500 for reply in replies.values()), path
        told += [f"{reply.headers}{reply.content}" for reply in replies.values()]
    told += [guarded.call("GET", f"/metrics?api_key={USER}").text, caplog.text]
    assert "'/flush_cache' 401" in caplog.text
    assert not [secret for secret in (USER, ADMIN, SECRET) if secret in "".join(told)]


@pytest.mark.parametrize("path", ["/nowhere", "/healthy", "/health/..%2Fflush_cache", "/metrics/x", "//flush_cache"])
def test_a_path_that_is_not_listed_is_closed(worker, path):
    assert [worker.call("GET", path, key).status_code for key in (USER, ADMIN)] == [401, 404]


@pytest.mark.parametrize(
    ("header", "status"),
    [
        (f"bearer  {USER}", 200),
        (USER, 401),
        (f"Basic {USER}", 401),
        (f"Bearer {USER[:-1]}", 401),
        (f"Bearer {USER}1", 401),
        ("Bearer", 401),
        ("Bearer caf\xe9", 401),
    ],
)
def test_only_the_whole_key_as_a_bearer_token_will_do(worker, header, status):
    assert requests.get(worker.url + "/v1/models", headers={"authorization": header}, timeout=5).status_code == status


def test_a_refusal_names_the_flag(worker):
    reply = worker.call("POST", "/flush_cache", USER)
    error = reply.json()["error"]
    assert "--admin-api-key" in error["message"] and error["code"] == "invalid_api_key"
    assert reply.headers["www-authenticate"] == "Bearer"


@pytest.mark.parametrize(
    ("keys", "secret", "user", "admin", "fleet"),
    [
        (Keys(), "", [], [], []),
        (Keys(), SECRET, [], [], [SECRET]),
        (Keys(user=USER), "", [USER], [USER], [USER]),
        (Keys(user=USER), SECRET, [USER], [USER], [SECRET]),
        (Keys(admin=ADMIN), "", [], [ADMIN], [ADMIN]),
    ],
)
def test_a_missing_key_is_stood_in_for(keys, secret, user, admin, fleet):
    assert [list(accepted_keys(needed, keys, secret).values()) for needed in Clearance] == [[], user, admin, fleet]


def test_a_gateway_shows_its_keys_to_its_workers(gateway):
    assert gateway.call("POST", "/generate", USER, json={"text": "hi"}).json()["text"] == "hello"
    assert gateway.call("POST", "/flush_cache", ADMIN).status_code == 200


def test_a_user_cannot_have_the_gateway_dial_a_worker(gateway, worker):
    assert gateway.call("POST", "/workers", USER, json={"url": worker.url + "/x"}).status_code == 401
    assert gateway.call("GET", "/workers", USER).json()["total"] == 1


@pytest.mark.parametrize(("keys", "phrase"), [(Keys(), "needs a key"), (Keys("stale"), "refuses the gateway's key")])
def test_a_gateway_says_that_a_worker_refuses_it(worker, caplog, keys, phrase):
    refused = pytest.raises(StartupError, match=f"{phrase}.*--api-key")
    with refused, servers.gateway(worker, keys, startup_timeout_s=0.7):
        pass
    (record,) = caplog.records
    assert worker.url in record.getMessage() and phrase in record.getMessage()


def test_a_gateway_says_that_a_worker_refuses_its_flush(worker):
    with servers.gateway(worker, Keys(USER)) as gateway:
        reply = gateway.call("POST", "/flush_cache", USER)
    assert reply.status_code == 502 and "--admin-api-key" in reply.json()["error"]["message"]


def test_keys_are_taken_out_of_the_environment(monkeypatch):
    monkeypatch.setenv("BATON_API_KEY", "overruled")
    monkeypatch.setenv("BATON_ADMIN_API_KEY", ADMIN + "\n")
    assert take_keys(USER, None) == BOTH
    assert not {"BATON_API_KEY", "BATON_ADMIN_API_KEY"} & os.environ.keys()


def test_a_key_that_cannot_guard_is_reported(caplog):
    assert take_keys("", None) == Keys() and "--api-key is empty" in caplog.text
    with pytest.raises(StartupError, match="--admin-api-key"):
        take_keys(None, "two\nlines")


def test_baton_up_keeps_secrets_off_its_workers_command_lines():
    secrets = [f"--api-key={USER}", "--admin-api", ADMIN, "--disaggregation-secret", SECRET]
    _, args, flags = read_command(["up", "--model", "m", *secrets, "--tp", "2", "--log-requests"])
    assert (args.api_key, args.admin_api_key, args.peer_secret) == (USER, ADMIN, SECRET)
    assert flags == ["--model-path=m", "--tp-size=2", "--log-requests"]

"""Keys, on every route that a worker or a gateway has."""

import logging
import os
from contextlib import ExitStack

import pytest
import requests

from baton import launch_router
from baton.cli import read_command
from baton.config.worker_parser import from_keywords
from baton.core.messages import Output
from baton.server.auth import listed_auth_level
from baton.utils.auth import Keys, peer_secret, take_keys
from baton.utils.errors import StartupError
from support.servers import bearer, wait_until
from unit.api import servers

USER, ADMIN, SECRET = "user-key-3141", "admin-key-2718", "peer-secret-1618"
BOTH = Keys(USER, ADMIN)
OPEN = {"/health", "/health_generate", "/ready", "/readiness", "/ping", "/metrics"}
FOR_USERS = {
    *("/generate", "/encode", "/tokenize", "/detokenize", "/get_load", "/openapi.json", "/baton/text"),
    *("/model_info", "/get_model_info", "/server_info", "/get_server_info", "/get_weight_version"),
    "/abort_request",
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


def verdicts(method, path, keys, is_worker):
    """For no key, a wrong one, the peers' secret, the API key and the admin key: a status, or None if it gets in."""
    is_for_users = path in FOR_USERS or path.startswith("/v1/") or (method == "GET" and path.startswith("/workers"))
    is_for_users |= path == "/flush_cache" and is_worker and not keys.admin
    if path in OPEN or not keys or (is_for_users and not keys.user):
        return [None] * 5
    user = None if is_for_users else 403
    return [401, 401, 401, user if keys.user else 401, None if keys.admin else 401]


@pytest.mark.parametrize("keys", [BOTH, Keys(USER), Keys(admin=ADMIN), Keys()], ids=["both", "user", "admin", "none"])
def test_every_route_asks_for_its_key_and_tells_none(keys, caplog):
    caplog.set_level(logging.DEBUG, "baton")
    caplog.set_level(logging.DEBUG, "baton.http")
    told, secret = [], SECRET if keys else ""
    with servers.worker(keys, secret) as worker, servers.gateway(worker, keys, secret=secret) as gateway:
        for server, (method, path) in [(each, route) for each in (worker, gateway) for route in each.routes()]:
            assert listed_auth_level(method, path) is not None, f"the table of access.py lacks {method} {path}"
            replies = [server.call(method, path, key, data="[]") for key in (None, "guess", SECRET, USER, ADMIN)]
            statuses = [reply.status_code if reply.status_code in (401, 403) else None for reply in replies]
            assert statuses == verdicts(method, path, keys, server is worker), (method, path)
            assert all(reply.status_code < 500 for reply in replies), path
            told += [f"{reply.headers}{reply.content}" for reply in replies]
        told += [server.call("GET", f"/metrics?api_key={USER}").text for server in (worker, gateway)]
    assert ("'/flush_cache' 401" in caplog.text) == bool(keys)
    assert not [secret for secret in (USER, ADMIN, SECRET) if secret in "".join([*told, caplog.text])]


@pytest.mark.parametrize("path", ["/nowhere", "/healthy", "/health/..%2Fflush_cache", "/metrics/x", "//flush_cache"])
def test_a_path_that_is_not_listed_is_closed(worker, path):
    assert [worker.call("GET", path, key).status_code for key in (USER, ADMIN)] == [403, 404]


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


def test_x_api_key_is_as_good_as_a_bearer_token(guarded):
    def status(path, key):
        return requests.get(guarded.url + path, headers={"X-Api-Key": key}, timeout=5).status_code

    assert [status("/v1/models", key) for key in ("", "guess", USER, ADMIN)] == [401, 401, 200, 200]
    assert [status("/flush_cache", key) for key in (USER, ADMIN)] == [403, 200]


@pytest.mark.parametrize(("key", "code"), [(None, "invalid_api_key"), (USER, "admin_key_required")])
def test_a_refusal_names_the_flag(worker, key, code):
    reply = worker.call("POST", "/pause_generation", key)
    error = reply.json()["error"]
    assert "--admin-api-key" in error["message"] and error["code"] == code
    assert reply.headers.get("www-authenticate") == (None if key else "Bearer")


def test_without_keys_a_gateways_secret_guards_its_workers():
    with servers.worker(secret=SECRET) as worker, servers.gateway(worker, secret=SECRET) as gateway:
        assert [gateway.call("DELETE", "/workers/x", key).status_code for key in (None, SECRET)] == [401, 404]


@pytest.mark.parametrize(
    ("key", "body", "status", "aborted"),
    [
        (USER, {"rid": "job"}, 200, ["job_0", "job_1"]),
        (USER, {"rid": "job_1"}, 200, ["job_1"]),
        (USER, {"rid": "job_7"}, 200, ["job_7"]),
        (USER, {"rid": "jo"}, 200, []),
        (USER, {"rid": "own"}, 200, []),
        (USER, {"rid": ""}, 200, []),
        (USER, {"rid": "job", "abort_all": True}, 403, []),
        (ADMIN, {"rid": "jo"}, 200, ["job_0", "job_1", "job_7"]),
        (ADMIN, {"abort_all": True}, 200, ["job_0", "job_1", "job_7", "own_0", "own_1"]),
    ],
)
def test_a_client_aborts_only_by_a_whole_rid(worker, monkeypatch, key, body, status, aborted):
    def begin(submit, sink):
        ids.append(submit.id)
        sink(Output(submit.id, 0, (submit.prompt[0],)))

    backend, ids = worker.service.frontend.backend, []
    monkeypatch.setattr(backend, "open", begin)
    with ExitStack() as stack:
        for rid, text in (("job", ["a", "b"]), ("job_7", "c"), (["own_0", "own_1"], ["d", "e"])):
            fields = {"rid": rid, "text": text, "stream": True}
            reply = requests.post(worker.url + "/generate", json=fields, headers=bearer(USER), stream=True, timeout=10)
            lines = stack.enter_context(reply).iter_lines(chunk_size=None)
            stack.callback(lines.close)
            next(filter(None, lines))
        assert worker.call("POST", "/abort_request", key, json=body).status_code == status
        rids = dict(zip(ids, ["job_0", "job_1", "job_7", "own_0", "own_1"], strict=True))
        assert [rids[abort.id] for abort in reversed(backend.aborts) if abort.id in rids] == aborted
    wait_until(lambda: {abort.id for abort in backend.aborts} >= rids.keys())


def test_a_gateway_shows_its_keys_to_its_workers(gateway):
    assert gateway.call("POST", "/generate", USER, json={"text": "hi"}).json()["text"] == "hello"
    assert gateway.call("POST", "/flush_cache", ADMIN).status_code == 200


def test_a_user_cannot_have_the_gateway_dial_a_worker(gateway, worker):
    assert gateway.call("POST", "/workers", USER, json={"url": worker.url + "/x"}).status_code == 403
    assert gateway.call("GET", "/workers", USER).json()["total"] == 1


@pytest.mark.parametrize(("keys", "phrase"), [(Keys(), "needs a key"), (Keys("stale"), "refuses the gateway's key")])
def test_a_gateway_says_that_a_worker_refuses_it(worker, caplog, keys, phrase):
    refused = pytest.raises(StartupError, match=f"{phrase}.*--api-key")
    with refused, servers.gateway(worker, keys, startup_timeout_s=0.7):
        pass
    (record,) = caplog.records
    assert worker.url in record.getMessage() and phrase in record.getMessage()


def test_a_gateway_says_that_a_worker_refuses_its_flush(worker):
    with servers.gateway(worker, Keys(USER, "another")) as gateway:
        reply = gateway.call("POST", "/flush_cache", "another")
    assert reply.status_code == 502 and "--admin-api-key" in reply.json()["error"]["message"]


def test_keys_are_taken_out_of_the_environment(monkeypatch):
    monkeypatch.setenv("BATON_API_KEY", "overruled")
    monkeypatch.setenv("BATON_ADMIN_API_KEY", ADMIN + "\n")
    assert take_keys(USER, None) == BOTH
    assert not {"BATON_API_KEY", "BATON_ADMIN_API_KEY"} & os.environ.keys()


@pytest.mark.parametrize("empty", ["", " \n"])
@pytest.mark.parametrize("name", ["api_key", "admin_api_key", "disaggregation_secret"])
def test_a_key_or_a_secret_that_is_empty_stops_start_up(name, empty, monkeypatch, tmp_path):
    def start_gateway(*words):
        args, *_ = launch_router.read_command(["--decode=u", *words])
        return take_keys(args.api_key, args.admin_api_key), peer_secret(args.disaggregation_secret)

    def start_up(*words):
        return read_command(["up", "--model=m", *words])

    flag, variable = "--" + name.replace("_", "-"), "BATON_" + name.upper()
    (config := tmp_path / "flags.yaml").write_text(f"{name}: {empty}")
    with pytest.raises(StartupError, match=f"{name} is set but empty"):
        from_keywords({"model": "m", "config": config})
    for start in (start_gateway, start_up):
        with pytest.raises(StartupError, match=f"{flag} is set but empty"):
            start(flag, empty)
        with monkeypatch.context() as patch, pytest.raises(StartupError, match=f"{variable} is set but empty"):
            patch.setenv(variable, empty)
            start()


def test_a_key_must_fit_in_a_header():
    with pytest.raises(StartupError, match="--admin-api-key"):
        take_keys(None, "two\nlines")


def test_baton_up_keeps_secrets_off_its_workers_command_lines():
    secrets = [f"--api-key={USER}", "--admin-api", ADMIN, "--disaggregation-secret", SECRET]
    _, args, flags = read_command(["up", "--model", "m", *secrets, "--tp", "2", "--log-requests"])
    assert (args.api_key, args.admin_api_key, args.peer_secret) == (USER, ADMIN, SECRET)
    assert flags == ["--model-path=m", "--tp-size=2", "--log-requests"]

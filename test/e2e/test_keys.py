"""Keys on real workers, behind the gateway and behind sglang-router."""

import subprocess
import sys

import pytest
import requests

from support.oracle import random_prompt
from support.servers import Server, SglangRouter, Worker, bearer, free_port, greedy, running

USER, ADMIN, SECRET = "user-key-3141", "admin-key-2718", "peer-secret-1618"
PASSWORD = "collector-password-1414"


def status(server, route, key, body=None):
    return requests.post(server.url + route, json=body, headers=bearer(key), timeout=60).status_code


def secrets_in(*texts):
    return [secret for secret in (USER, ADMIN, SECRET, PASSWORD) if secret in str(texts)]


def all_it_tells(server):
    return [server.get(route).text for route in ("/server_info", "/model_info", "/metrics", "/v1/loads")], server.log


@pytest.mark.stage("integration")
def test_up_guards_every_port_and_spreads_no_secret(checkpoint):
    flags = ["--api-key", USER, "--disaggregation-secret", SECRET, "--log-level", "debug", "--log-level-http", "info"]
    flags += ["--otlp-traces-endpoint", f"http://me:{PASSWORD}@127.0.0.1:{free_port()}", "--allowed-origins=*"]
    arguments = ["-m", "baton.cli", "up", "--model", checkpoint(), "--device", "cpu", "--log-requests", *flags]
    with running(Server(arguments, free_port(), {"BATON_ADMIN_API_KEY": ADMIN})) as up:
        body, up.key = greedy(random_prompt(40), 2), USER
        assert up.generate(body)["meta_info"]["handoff"]["tokens"] == 39
        assert [status(up, "/flush_cache?timeout=10", key) for key in (USER, ADMIN)] == [403, 200]
        urls = [worker["url"] for worker in up.get("/workers").json()["workers"]]
        for url in (up.url, *urls):
            reply = requests.post(url + "/generate", json=body, headers={"origin": "http://page"}, timeout=10)
            assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (401, "*")
        told = [requests.get(url + "/server_info", headers=bearer(USER), timeout=10).json() for url in urls]
        children = [process for process in up.family() if process.pid != up.process.pid]
        engines = [process for process in children if "baton.engine" in str(process.cmdline())]
        assert len(engines) == 4 and secrets_in([process.environ() for process in engines]) == [SECRET, PASSWORD]
        assert not secrets_in(all_it_tells(up), told, [process.cmdline() for process in children])
        assert "gateway: 127.0.0.1 POST '/generate' 401" in up.log


@pytest.mark.stage("integration")
def test_sglang_router_works_with_the_workers_key(checkpoint):
    workers = [Worker(checkpoint(), mode, api_key=USER, log_level_http="info") for mode in ("prefill", "decode")]
    with running(*workers) as (prefill, decode):
        router = SglangRouter([prefill], [decode], api_key=USER)
        router.key = prefill.key = decode.key = USER
        with running(router):
            body = greedy(random_prompt(40), 2)
            assert router.generate(body)["meta_info"]["handoff"]["tokens"] == 39
            assert status(router, "/generate", None, body) == 401
            prefill.assert_clean()
            assert status(router, "/flush_cache", USER) == 200
        for worker in workers:
            assert "'/server_info' 200" in worker.log and not secrets_in(all_it_tells(worker))
            assert [line for line in worker.log.splitlines() if "' 401 " in line] == []


@pytest.mark.parametrize("command", [["baton.cli", "up"], ["baton.launch_router"]])
def test_help_does_not_wait_for_the_web_framework(command):
    arguments = [sys.executable, "-X", "importtime", "-m", *command, "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "--port" in result.stdout and "argparse" in imported
    assert not imported & {"fastapi", "pydantic", "aiohttp", "numpy", "torch"}

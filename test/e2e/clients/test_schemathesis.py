"""Whatever schemathesis makes of a server's own OpenAPI document gets a documented reply, and never a 5xx."""

import json
import socket
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.netns import private_network
from support.oracle import oracle_for, random_prompt
from support.servers import Gateway, Worker, greedy, running
from support.tools import OFFLINE

pytestmark = [pytest.mark.stage("integration"), pytest.mark.timeout(900)]

CLIENT = "schemathesis"
GENERATING = ("/generate", "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages")
OPTIONS = """
    --checks not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance
    --phases coverage,fuzzing --seed 1 --max-examples 20 --generation-database none --no-shrink
    --request-timeout 60 --max-redirects 0 --suppress-health-check all --warnings off --no-color
"""
SYNONYMS = ("--exclude-method", "PUT", "--exclude-path-regex", "^/v1/(de)?tokenize")  # of operations that are tested


@pytest.fixture(scope="module")
def fleet(tool, checkpoint, tmp_path_factory):
    """Not the shared pair, since its weights get replaced. The tool is installed before the network goes away."""
    model, traces = checkpoint(), str(tmp_path_factory.mktemp("traces"))
    flags = {"disaggregation_allowed_peers": "127.0.0.1", "context_length": 64, "weight_version": "first"}
    flags |= {"preferred_sampling_params": json.dumps({"max_new_tokens": 2})}
    flags |= {"env": OFFLINE | {"SGLANG_TORCH_PROFILER_DIR": traces}}
    with (
        private_network(),
        socket.socket() as closed,
        running(Worker(model, "prefill", **flags), Worker(model, "decode", **flags)) as (prefill, decode),
        running(Gateway([prefill], [decode])) as gateway,
    ):
        closed.bind(("127.0.0.1", 0))  # ours, and it refuses every connection
        places = {"model": str(model), "traces": traces, "closed_port": closed.getsockname()[1]}
        yield SimpleNamespace(prefill=prefill, decode=decode, gateway=gateway, **places)


def pinned_fields(fleet):
    return {
        **dict.fromkeys(GENERATING, fleet.prefill.address(1)),
        "/workers": {"url": f"http://127.0.0.1:{fleet.closed_port}", "bootstrap_port": fleet.closed_port},
        "/init_weights_update_group": {"master_address": "127.0.0.1", "master_port": fleet.closed_port, "timeout": 0.1},
        "/update_weights_from_disk": {"model_path": fleet.model},
        "/start_profile": {"output_dir": fleet.traces},
    }


def recovery(fleet):
    """The requests after which decode runs again, with the same weights as prefill."""
    routes = "/stop_profile", "/resume_memory_occupation", "/continue_generation"
    weights = {"model_path": fleet.model, "weight_version": "first"}
    reloads = [(f"{worker.url}/update_weights_from_disk", weights) for worker in (fleet.prefill, fleet.decode)]
    return [(fleet.decode.url + route, {}) for route in routes] + reloads


@pytest.mark.parametrize("name", ["decode", "gateway"])
def test_no_request_breaks_a_server(tool, fleet, tmp_path, name):
    server, journal, prefill, decode = getattr(fleet, name), tmp_path / "journal", fleet.prefill, fleet.decode
    setup = {"pinned": pinned_fields(fleet), "recovery": recovery(fleet), "journal": str(journal)}
    setup["kept_workers"] = [worker["id"] for worker in fleet.gateway.get("/workers").json()["workers"]]
    env = {"SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("fuzz_hooks.py")), "FUZZ_SETUP": json.dumps(setup)}
    moved_bytes = decode.metric("baton:handoff_bytes_total")
    tool.run("schemathesis", "run", f"{server.url}/openapi.json", *OPTIONS.split(), *SYNONYMS, home=tmp_path, env=env)

    replies = journal.read_text().splitlines()
    assert all(replies.count(f"{status} {path}") > 50 for status in (200, 400) for path in GENERATING)
    assert decode.metric("baton:handoff_bytes_total") > moved_bytes and decode.fallbacks() == 0
    for each in (prefill, decode, fleet.gateway):  # an error in mid-stream comes under a 200
        assert "Traceback" not in each.log, each.log[-6000:]
    prompt = random_prompt(30, name)
    oracle_for(Path(fleet.model)).check_result(prompt, fleet.gateway.generate(greedy(prompt, 4)), 4)
    for worker in (prefill, decode):
        worker.assert_clean()

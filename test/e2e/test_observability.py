"""A real pair behind both routers, as Prometheus, a trace collector and a reader of its logs see it."""

import math
import re
import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from support.otlp import CALLER, TRACE, TRACEPARENT, Collector
from support.prometheus import QUERIES, scraping
from support.servers import Gateway, SglangRouter, Worker, events, greedy, running, wait_until

pytestmark = pytest.mark.stage("integration")


@pytest.fixture(scope="module")
def pair(checkpoint):
    model, collector = checkpoint("llama"), Collector()
    options = {
        "disaggregation_transfer_backend": "tcp",
        "enable_trace": True,
        "log_requests": True,
        "enable_request_time_stats_logging": True,
        "decode_log_interval": 1,
    }
    with ExitStack() as stack:
        http, grpc = stack.enter_context(collector.over_http()), stack.enter_context(collector.over_grpc())
        prefill, decode = stack.enter_context(
            running(
                Worker(model, "prefill", otlp_traces_endpoint=http, **options),
                Worker(model, "decode", otlp_traces_endpoint=grpc, **options),
            )
        )
        gateway = Gateway([prefill], [decode], enable_trace=True, otlp_traces_endpoint=http)
        gateway, router = stack.enter_context(running(gateway, SglangRouter([prefill], [decode])))
        yield SimpleNamespace(prefill=prefill, decode=decode, gateway=gateway, router=router, collector=collector)


def test_every_query_of_the_dashboard_returns_data(pair, tmp_path):
    def unanswered():
        expanded = (each.replace("$model", ".*").replace("$__rate_interval", "2m") for each in QUERIES)
        return [each for each in expanded if not any(map(math.isfinite, query(each)))]

    balancing = Gateway(
        [pair.prefill], [pair.decode], local_prefill_tokens=0, balance_roles=True, slo_ttft_ms=1e5, slo_tpot_ms=1e4
    )
    with running(balancing), scraping([pair.prefill, pair.decode, pair.gateway, balancing], tmp_path) as query:
        for first in range(4):
            body = greedy([*range(10, 30), *range(first, first + 9)], 8)
            pair.gateway.generate(body)
            list(events(pair.gateway.stream(body)))
        generated = 'sum(sglang:generation_tokens_total{engine_type="gateway"})'
        wait_until(lambda: query(generated) == [64], 30, period_s=0.5)
        chat = [*range(100, 130)]
        for _ in range(2):  # in the second turn, prefill reads the reply from decode
            chat += [*balancing.generate(greedy(chat, 100))["output_ids"], *range(9)]
        wait_until(lambda: not unanswered(), 30, lambda: f"an answer to {unanswered()}", period_s=1)
        assert 0 < query('sglang:cache_hit_rate{engine_type="prefill"}')[0] < 1


def test_one_trace_covers_both_workers_behind_sglang_router(pair):
    def traced(name):
        return [span for span in pair.collector.named(name) if span.trace == TRACE]

    assert pair.router.post("/generate", greedy(list(range(40, 80)), 6), headers={"traceparent": TRACEPARENT}).ok
    (root,), (head_start,) = (wait_until(lambda name=name: traced(name), 30) for name in ("request", "head_start"))
    assert [(span.service, span.parent) for span in (root, head_start)] == [
        ("baton-decode", CALLER),
        ("baton-prefill", CALLER),
    ]
    children = {span.name: span for span in pair.collector.children(root)}
    assert {name: span.attributes["baton.worker"] for name, span in children.items()} == {
        **dict.fromkeys(["queue", "prefill"], "prefill"),
        **dict.fromkeys(["wait_for_blocks", "transfer", "first_token", "decode"], "decode"),
    }
    assert all(span.start_ns <= span.end_ns <= root.end_ns for span in children.values())
    ends = [children[name].end_ns for name in ("queue", "prefill", "transfer", "first_token", "decode")]
    assert ends == sorted(ends) and children["transfer"].attributes["baton.tokens"] == 39


def test_the_gateways_trace_covers_both_workers(pair):
    trace = TRACE[::-1]
    assert pair.gateway.post(
        "/generate", greedy(list(range(120, 150)), 4), headers={"traceparent": f"00-{trace}-{CALLER}-01"}
    ).ok
    (root,) = wait_until(lambda: [span for span in pair.collector.named("request") if span.trace == trace], 30)
    workers = {span.name: span.attributes["baton.worker"] for span in pair.collector.children(root)}
    assert (root.service, workers["prefill"], workers["transfer"]) == ("baton-gateway", "prefill", "decode")


def test_the_logs_follow_a_request_across_both_workers(pair):
    pair.router.generate(greedy(list(range(80, 117)), 5))
    name, room = re.search(r"(Request #\d+ \S+ (room=\d+)) began: prompt_tokens=37 ", pair.decode.log).groups()
    assert f"{name} ended: finish=length prompt_tokens=37 cached_tokens=0 generated_tokens=5 " in pair.decode.log
    assert re.search(f"{re.escape(name)} timeline in ms: .*prefill@prefill .*transfer .*decode ", pair.decode.log)
    assert f"{room} began: prompt_tokens=37" in pair.prefill.log


@pytest.mark.parametrize(("front", "first"), [("gateway", 160), ("router", 200)])
def test_one_id_is_in_the_reply_and_in_every_log_and_span(pair, front, first):
    def services():
        return {span.service for span in pair.collector.spans if span.attributes["gen_ai.request.id"] == front}

    reply = getattr(pair, front).post(
        "/generate", greedy([*range(first, first + 30)], 3), headers={"x-request-id": front}
    )
    info = reply.json()["meta_info"]
    assert reply.headers["x-request-id"] == info["id"] == front
    for worker in (pair.prefill, pair.decode):
        wait_until(lambda worker=worker: re.search(f'rid="{front}" .*ended: ', worker.log))
    workers = {(period["on_peer"], period.get("worker")) for period in info["timeline"]}
    urls = (pair.prefill.url, pair.decode.url) if front == "gateway" else (None, None)
    assert workers == set(zip((True, False), urls, strict=True))
    wait_until(lambda: services() >= {"baton-prefill", "baton-decode"}, 30)


def test_status_shows_a_fleet_or_one_worker(pair):
    def rows(server):
        shown = subprocess.check_output([sys.executable, "-m", "baton.cli", "status", server.url], text=True)
        return [line.split() for line in shown.splitlines() if line.startswith("http")]

    pair.gateway.generate(greedy([*range(60, 90)], 3))
    fleet = rows(pair.gateway)
    assert [row[:2] for row in fleet] == [[pair.prefill.url, "prefill"], [pair.decode.url, "decode"]]
    assert all(re.fullmatch(r"default \w{8} up \d+ \d+ \d+% -", " ".join(row[2:9])) for row in fleet), fleet
    assert float(fleet[0][9]) > 0 and fleet[0][10:] == ["-", "0"] and min(map(float, fleet[1][9:11])) > 0
    ((*texts, _, _, cache, host, ttft_ms, tpot_ms, _),) = rows(pair.decode)
    assert min(float(ttft_ms), float(tpot_ms)) > 0
    assert texts == [pair.decode.url, "decode", "default", "up"] and (cache[-1], host) == ("%", "-")
    refused = subprocess.run([sys.executable, "-m", "baton.cli", "status", pair.router.url], capture_output=True)
    assert refused.returncode == 2 and b"is not a gateway or a worker" in refused.stderr


def test_a_worker_that_has_worked_ends_by_saying_that_it_is_idle(pair):
    def states():
        return re.findall(r": (Busy|Idle): \d+ running", pair.decode.log)

    wait_until(lambda: pair.gateway.generate(greedy([1, 2, 3], 4)) and states(), 30, period_s=0.5)
    wait_until(lambda: states()[-1] == "Idle")

import socket
import sys
import time
from contextlib import closing

import pytest

from baton.core.messages import Finish, FinishReason, Output, Prefill
from baton.server.observe import tracing
from baton.utils.errors import StartupError
from support.otlp import CALLER, TRACE, TRACEPARENT, Collector
from support.servers import wait_until
from support.stages import in_integration
from unit.observer.watched import LENGTH, ROUTED


@pytest.fixture
def collector():
    return Collector()


@pytest.fixture
def endpoint(collector):
    with collector.over_http() as url:
        yield url


def dropped(watched, cause):
    return watched.scrape()("baton:dropped_traces_total", cause=cause)


@pytest.mark.parametrize("protocol", ["http", *in_integration("grpc")])
def test_spans_continue_the_callers_trace(watch, collector, protocol):
    with getattr(collector, f"over_{protocol}")() as endpoint:
        watched, before_ns = watch(otlp_endpoint=endpoint), time.time_ns()
        with closing(watched.observer):
            watched.serve(rid="a", traceparent=TRACEPARENT)
            (root,) = wait_until(lambda: collector.named("request"))
    assert (root.trace, root.parent, root.service, root.error) == (TRACE, CALLER, "baton-decode", "")
    assert before_ns <= root.end_ns <= time.time_ns()
    assert (root.attributes["gen_ai.request.id"], root.attributes["gen_ai.usage.output_tokens"]) == ("a", 4)
    assert [
        (
            span.name,
            span.attributes["baton.worker"],
            *((at - root.start_ns) / 1e9 for at in (span.start_ns, span.end_ns)),
        )
        for span in collector.children(root)
    ] == [
        ("queue", "prefill", -0.25, 0),
        ("wait_for_blocks", "decode", 0, 0.125),
        ("prefill", "prefill", 0, 0.5),
        ("transfer", "decode", 0.25, 0.75),
        ("first_token", "decode", 0.75, 1),
        ("decode", "decode", 1, 2.5),
    ]
    assert [span.name for span in collector.spans if "baton.bytes" in span.attributes] == ["transfer"]


def test_every_span_has_the_rid_and_a_gateways_name_their_workers(watch, collector, endpoint):
    watched = watch("gateway", otlp_endpoint=endpoint)
    with closing(watched.observer):
        watched.serve(report=ROUTED, rid="a")
    assert {span.attributes["gen_ai.request.id"] for span in collector.spans} == {"a"}
    assert {span.name: span.attributes.get("baton.worker_url") for span in collector.spans} == {
        "request": None,
        **dict.fromkeys(["queue", "prefill"], "http://p"),
        **dict.fromkeys(["wait_for_blocks", "transfer", "first_token", "decode"], "http://d"),
    }


def test_an_optimistic_prefill_has_a_span_of_its_own_which_closing_sends(watch, collector, endpoint):
    watched = watch("prefill", otlp_endpoint=f"{endpoint}/v1/traces")
    with closing(watched.observer):
        watched.open(Prefill(0, [1, 2], room=5), traceparent=TRACEPARENT)(Output(0, 0, finish=LENGTH))
    assert [(span.name, span.trace, span.parent) for span in collector.spans] == [("head_start", TRACE, CALLER)]


def test_a_malformed_traceparent_begins_a_new_trace_and_an_unsampled_one_none(watch, collector, endpoint, caplog):
    malformed = [None, "", "00", f"00-{'0' * 32}-{CALLER}-01", f"ff{TRACEPARENT[2:]}", "\ud800\n", TRACEPARENT * 999]
    watched = watch(otlp_endpoint=endpoint)
    with closing(watched.observer):
        watched.serve(traceparent=f"00-{TRACE}-{CALLER}-00")
        for header in malformed:
            watched.serve(rid="\ud800", traceparent=header, finish=Finish(FinishReason.ERROR, message="lost"))
    roots = collector.named("request")
    assert [(root.parent, root.error) for root in roots] == [("", "lost")] * len(malformed)
    assert len({root.trace for root in roots} - {TRACE}) == len(malformed) and not caplog.messages


def test_a_collector_that_hangs_costs_only_spans(watch, collector, endpoint, monkeypatch):
    monkeypatch.setattr(tracing, "MAX_QUEUED", 3)
    collector.may_answer.clear()
    watched = watch(otlp_endpoint=endpoint)
    with closing(watched.observer):
        watched.serve()
        assert collector.called.wait(10)
        for _ in range(10):
            watched.serve()
        assert (len(watched.delivered), dropped(watched, "queue_full")) == (33, 7)
        collector.may_answer.set()
    assert len(collector.named("request")) == 4


def test_an_outage_is_told_once_and_then_left_behind(watch, collector, endpoint, caplog, monkeypatch):
    monkeypatch.setattr(tracing, "_LINGER_S", 0)
    collector.status, watched = 400, watch(otlp_endpoint=endpoint)
    with closing(watched.observer):
        for count in (1, 2):
            watched.serve()
            wait_until(lambda count=count: dropped(watched, "export_failed") == count)
        collector.status = 200
        watched.serve()
    assert len(collector.named("request")) == 1
    assert [record.levelname for record in caplog.records if record.levelname != "INFO"] == ["WARNING"]


@pytest.mark.parametrize("scheme", ["http://", *in_integration("")])
def test_a_dead_collector_costs_only_spans(watch, monkeypatch, scheme):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "0.2")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        watched = watch(otlp_endpoint=f"{scheme}127.0.0.1:{deaf.getsockname()[1]}")
        with closing(watched.observer):
            watched.serve()
            wait_until(lambda: dropped(watched, "export_failed") == 1, period_s=0.2)
    assert len(watched.delivered) == 3


@pytest.mark.parametrize("endpoint", ["", "no port", "http://", "http://[", "file:///spans"])
def test_an_endpoint_of_neither_kind_is_refused(watch, endpoint):
    with pytest.raises(StartupError, match="--otlp-traces-endpoint"):
        watch(otlp_endpoint=endpoint)


def test_without_the_sdk_the_extra_is_named(watch, endpoint, monkeypatch):
    monkeypatch.delitem(sys.modules, "baton.server.observe.tracing")
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    with pytest.raises(StartupError, match=r"baton-llm\[tracing\]"):
        watch(otlp_endpoint=endpoint)

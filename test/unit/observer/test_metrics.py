import asyncio

import pytest
from msgspec.structs import replace

from baton.core.kv_cache.tier_calls import Fault, SourceReport
from baton.core.messages import (
    Activity,
    Counters,
    Finish,
    FinishReason,
    Hit,
    Load,
    Output,
    Period,
    Prefill,
    PromptReport,
    Source,
)
from baton.engine.messages import Observations, Update
from unit.observer.watched import LENGTH, REPORT, SUBMIT, TRANSFER

SGLANG_NAMES = {
    "gauge": """num_running_reqs num_queue_reqs num_used_tokens token_usage gen_throughput cache_hit_rate
        max_total_num_tokens num_retracted_reqs num_paused_reqs utilization kv_available_tokens kv_evictable_tokens
        kv_used_tokens spec_accept_length http_requests_active num_prefill_bootstrap_queue_reqs
        num_prefill_inflight_queue_reqs num_decode_prealloc_queue_reqs num_decode_transfer_queue_reqs
        pending_prealloc_token_usage num_decode_deferred_kv_release_reqs
        hicache_host_used_tokens hicache_host_total_tokens""",
    "counter": """prompt_tokens generation_tokens cached_tokens num_requests num_aborted_requests num_retracted_requests
        realtime_tokens evicted_tokens http_requests http_responses num_bootstrap_failed_reqs num_transfer_failed_reqs
        num_prefill_retries decode_deferred_kv_release""",
    "histogram": """time_to_first_token_seconds inter_token_latency_seconds request_time_per_output_token_seconds
        e2e_request_latency_seconds queue_time_seconds per_stage_req_latency_seconds prompt_tokens_histogram
        generation_tokens_histogram kv_transfer_speed_gb_s kv_transfer_latency_ms kv_transfer_bootstrap_ms
        kv_transfer_alloc_ms kv_transfer_total_mb decode_deferred_kv_release_seconds""",
}


def probed(watched):
    watched.metrics.http_started("/health", "GET")
    watched.metrics.http_ended("/health", "GET", 200)
    return watched


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_sglangs_series_exist_before_their_first_event(watch, role):
    watched = probed(watch(role))
    expected = {(f"sglang:{name}", kind) for kind, names in SGLANG_NAMES.items() for name in names.split()}
    assert {(family.name, family.type) for family in watched.families() if "sglang:" in family.name} == expected
    before = [(sample.name, sample.labels) for sample in watched.samples()]
    assert all(labels["model_name"] == "tiny" and labels["engine_type"] == role for _, labels in before)
    watched.serve(streamed=True)
    watched.serve(streamed=False, finish=Finish(FinishReason.ERROR))
    watched.update(transfers=[TRANSFER], cached_tokens=1)
    assert [(sample.name, sample.labels) for sample in watched.samples()] == before


def test_a_requests_times_and_sizes(watch):
    watched = watch()
    watched.serve(streamed=False)
    value = watched.scrape()
    expected = {
        "time_to_first_token_seconds_sum": 1,
        "e2e_request_latency_seconds_sum": 2.5,
        "request_time_per_output_token_seconds_sum": 0.5,
        "num_requests_total": 1,
        "prompt_tokens_total": 10,
        "generation_tokens_total": 4,
    }
    assert {name: value(name, is_streaming="false") for name in expected} == expected
    assert not any(value(name, is_streaming="true") for name in expected)
    assert [value("inter_token_latency_seconds_bucket", le=le) for le in ("0.3", "0.5", "+Inf")] == [0, 3, 3]
    assert (value("inter_token_latency_seconds_sum"), value("queue_time_seconds_sum")) == (1.5, 0.125)
    assert (value("cached_tokens_total", cache_source="device"), value("cache_hit_rate")) == (4, 0.4)
    stages = {"prefill_waiting": 0.25, "prefill_forward": 0.5, "decode_bootstrap": 0.125, "decode_transferred": 0.5}
    assert {stage: value("per_stage_req_latency_seconds_sum", stage=stage) for stage in stages} == stages
    assert [output.tokens for output in watched.delivered] == [(1,), (2,), (3, 4)]


def test_samples_share_one_prompt_and_end_together(watch, clock):
    watched = watch()
    sink = watched.open(replace(SUBMIT, n=2, replies={3: [], 4: []}))
    report = replace(REPORT, timeline=(Period(Activity.QUEUE, 0, 1), Period(Activity.QUEUE, 2, 4)))
    sink(Output(7, 3, (1,), report=report, finish=LENGTH))
    clock.now_s += 1
    sink(Output(7, 4, (1,), report=report))
    assert watched.scrape()("num_requests_total", is_streaming="true") == 0
    sink(Output(7, 4, finish=Finish(FinishReason.ABORT)))
    value = watched.scrape()
    assert value("num_requests_total", is_streaming="true") == value("num_aborted_requests_total") == 1
    assert value("inter_token_latency_seconds_count") == value("baton:failed_requests_total") == 0
    stage = [value(f"per_stage_req_latency_seconds_{part}", stage="prefill_waiting") for part in ("count", "sum")]
    assert (value("cached_tokens_total", cache_source="device"), stage) == (4, [1, 3])


def test_a_prompt_that_asks_for_no_token_has_no_first_token(watch):
    watched = watch()
    watched.open()(Output(7, 0, finish=LENGTH, report=PromptReport((Hit(Source.DEVICE, 3),))))
    value = watched.scrape()
    assert (
        value("time_to_first_token_seconds_count", is_streaming="true"),
        value("cached_tokens_total", cache_source="device"),
    ) == (0, 3)


def test_a_prefill_worker_counts_the_prompts_that_it_hands_off(watch):
    watched = watch("prefill")
    watched.open(Prefill(0, [1] * 10, room=5))(Output(0, 0, finish=LENGTH))
    watched.update(transfers=[TRANSFER], cached_tokens=2, prefill_tokens=8)
    watched.serve()
    watched.update(cached_tokens=6, prefill_tokens=14)
    value = watched.scrape()
    assert (
        value("cached_tokens_total", cache_source="device"),
        value("cache_hit_rate"),
        value("queue_time_seconds_count"),
    ) == (6, 0.3, 2)
    assert (value("kv_transfer_total_mb_sum"), value("kv_transfer_latency_ms_sum")) == (2, 500)
    stages = {"prefill_bootstrap": 0.25, "prefill_transfer_kv_cache": 0.5}
    assert {stage: value("per_stage_req_latency_seconds_sum", stage=stage) for stage in stages} == stages


def test_gauges_follow_the_load_and_open_requests(watch):
    watched = probed(watch())
    watched.metrics.http_started("/health", "GET")
    watched.update(Load(running=2, max_running=8, total_tokens=100, receiving_tokens=10, retracted=3, paused=4))
    expected = {
        "utilization": 0.25,
        "pending_prealloc_token_usage": 0.1,
        "num_retracted_reqs": 3,
        "num_paused_reqs": 4,
        "http_requests_active": 1,
        "http_requests_total": 2,
    }
    value = watched.scrape()
    assert {name: value(name) for name in expected} == expected
    assert value("http_responses_total", endpoint="/health", method="GET", status_code="200") == 1


def test_the_tokens_of_one_step_share_one_look_at_the_clock(watch, clock):
    async def stream():
        for _ in range(3):
            clock.now_s += 1
            for sink in sinks:
                sink(Output(7, 0, (1,)))
            await asyncio.sleep(0)

    watched = watch()
    sinks = [watched.open() for _ in range(50)]
    clock.readings = 0
    asyncio.run(stream())
    assert clock.readings == 3
    clock.now_s += 1
    value = watched.scrape()
    assert (value("inter_token_latency_seconds_sum"), value("gen_throughput")) == (100, 150 / 5)


def test_hits_reads_and_faults_are_counted_by_source(watch):
    watched = watch()
    hits = Hit(Source.DEVICE, 2), Hit(Source.STORAGE, 6), Hit(Source.PEER, 7)
    watched.open()(Output(7, 0, finish=LENGTH, report=PromptReport(hits)))
    reads = [SourceReport(Source.STORAGE, 4, 0.5), SourceReport(Source.STORAGE, fault=Fault.FULL)]
    watched.metrics.observe_engine(Update([Load()], [Counters()], [Observations(prefetches=reads)]))
    value = watched.scrape()
    assert [value("cached_tokens_total", cache_source=source) for source in Source] == [2, 0, 4, 1]
    assert value("baton:prefetched_tokens_total", source="storage") == 4
    assert value("baton:prefetch_seconds_count", source="storage") == 1
    assert value("baton:prefix_source_faults_total", source="storage", cause="full") == 1

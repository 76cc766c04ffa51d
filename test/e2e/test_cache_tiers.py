"""Hits from the host tier, a store and another worker, with real processes and against transformers."""

import asyncio
import json

import aiohttp
import msgspec
import pytest

from baton.server import relay
from support.covering import CACHE_KINDS, SPARSE_KINDS
from support.mooncake_master import mooncake_master
from support.netns import private_network
from support.oracle import oracle_for, random_prompt
from support.servers import Gateway, Worker, bearer, greedy, in_parallel, running, wait_until
from support.stages import QUICK_INTEGRATION

pytestmark = pytest.mark.stage("integration")

PAGE_SIZE, NEW_TOKENS = 4, 6
PREFIX = random_prompt(64)
# These tiny models compute faster than anything can be read, so the reads are asked for whatever they cost.
HOST = {"enable_hierarchical_cache": True, "hicache_ratio": 16, "hicache_storage_prefetch_policy": "wait_complete"}
SMALL = {"max_total_tokens": 128, "num_reserved_decode_tokens": 0}


def in_folder(folder, **options):
    config = json.dumps({"file_storage_path": str(folder), **options})
    return HOST | {"hicache_storage_backend": "file", "hicache_storage_backend_extra_config": config}


def ask(server, model, prompt, new_tokens=NEW_TOKENS, **fields):
    """Checks the reply, and returns its cached tokens by source."""
    result = server.generate(greedy(prompt, new_tokens) | fields)
    oracle_for(model).check_result(prompt, result, new_tokens)
    details = result["meta_info"]["cached_tokens_details"] or {}
    assert sum(details.values()) == result["meta_info"]["cached_tokens"]
    return {source: tokens for source, tokens in details.items() if tokens}


def crowd_out(worker, seed=0):
    for number in range(8):
        worker.generate(greedy(random_prompt(100, f"{seed}/{number}"), 1))


def hit_from(source, worker, model, prompt, **fields):
    """Asks until the prefix has come from there, since writes to a store go on beside the replies."""

    def hits():
        assert worker.post("/flush_cache").ok
        return ask(worker, model, prompt, **fields) == {source: len(PREFIX)}

    wait_until(hits, 20, f"a hit from {source}", period_s=0.2)


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=QUICK_INTEGRATION if name == "qwen3_5" else ())
        for name in ("llama", *CACHE_KINDS, *SPARSE_KINDS)
    ],
)
@pytest.mark.timeout(300)
def test_every_source_gives_the_right_reply_whatever_the_topologies(checkpoint, tmp_path, family):
    model = checkpoint(family)
    # It may load the prefix twice at once, for its own request and for the prefill worker, and has room for that.
    writer = Worker(model, "decode", tp=2, **SMALL | {"max_total_tokens": 256}, **in_folder(tmp_path))
    reader = Worker(model, pp=2, **in_folder(tmp_path))
    prefill = Worker(model, "prefill", page_size=8, hicache_storage_prefetch_policy="wait_complete")
    with running(writer, reader, prefill), running(Gateway([prefill], [writer], local_prefill_tokens=0)) as gateway:
        assert ask(writer, model, [*PREFIX, 7]) == {}
        crowd_out(writer)
        assert ask(writer, model, PREFIX + random_prompt(9, 1)) == {"host": len(PREFIX)}

        wait_until(
            lambda: (
                reader.post("/flush_cache").ok
                and reader.generate(greedy([*PREFIX, 8], 1))["meta_info"]["cached_tokens"] == len(PREFIX)
            ),
            period_s=0.2,
        )
        assert reader.post("/flush_cache").ok
        assert ask(reader, model, PREFIX + random_prompt(9, 2)) == {"storage": len(PREFIX)}
        assert reader.metric("sglang:cached_tokens_total", cache_source="storage") >= len(PREFIX)

        crowd_out(writer, seed=1)  # so that it lends from its host tier
        ask(gateway, model, PREFIX + random_prompt(9, 3))
        assert prefill.metric("sglang:cached_tokens_total", cache_source="peer") == len(PREFIX)
        assert prefill.computed_tokens() == 8 and writer.fallbacks() == 0
        for worker in (writer, reader, prefill):
            assert worker.metric("baton:prefix_source_faults_total") == 0, worker.log
            worker.assert_clean()


@pytest.mark.parametrize(
    ("family", "policy"),
    [
        *(("llama", policy) for policy in ("write_through", "write_through_selective", "write_back")),
        *((family, "write_through") for family in ("gemma3", "qwen3_5")),
    ],
)
def test_each_write_policy_keeps_what_it_says_and_every_preempted_request(checkpoint, family, policy):
    model = checkpoint(family)
    with running(Worker(model, **SMALL, **HOST, hicache_write_policy=policy)) as worker:
        once, twice = [*PREFIX, 7], [*random_prompt(64, 1), 7]
        for prompt in (once, twice, twice):
            ask(worker, model, prompt, new_tokens=3)  # so short that it takes no block ahead of a slow write-back
        crowd_out(worker)
        assert ask(worker, model, twice) == {"host": 64}
        crowd_out(worker, seed=1)
        assert ask(worker, model, once) == ({} if policy == "write_through_selective" else {"host": 64})

        computed, prompts = worker.computed_tokens(), [random_prompt(20, seed) for seed in range(5)]
        in_parallel(lambda prompt: ask(worker, model, prompt, new_tokens=80), prompts)
        preempted = worker.metric("sglang:num_retracted_requests_total")
        assert preempted and worker.computed_tokens() - computed <= 5 * 20 + preempted * PAGE_SIZE
        worker.assert_clean()


def test_a_store_outlasts_its_workers_and_keeps_salts_and_weights_apart(checkpoint, tmp_path):
    model, other_weights, prompt = checkpoint(), checkpoint(seed=1), [*PREFIX, 7]
    with running(Worker(model, **in_folder(tmp_path))) as worker:
        assert ask(worker, model, prompt, cache_salt="a") == {}
        hit_from("storage", worker, model, prompt, cache_salt="a")
        worker.kill()
        worker.start().ready()
        assert ask(worker, model, prompt, cache_salt="a") == {"storage": len(PREFIX)}
        assert ask(worker, model, prompt, cache_salt="b") == {}

        assert worker.post("/update_weights_from_disk", {"model_path": str(other_weights)}).ok
        assert ask(worker, other_weights, prompt, cache_salt="a") == {}
        assert worker.post("/update_weights_from_disk", {"model_path": str(model), "weight_version": "2"}).ok
        assert ask(worker, model, prompt, cache_salt="a") == {}
        assert worker.post("/update_weight_version", {"new_version": "default"}).ok
        assert ask(worker, model, prompt, cache_salt="a") == {"storage": len(PREFIX)}

        assert worker.post("/hicache/storage-backend/clear").ok and worker.post("/flush_cache").ok
        assert worker.metric("sglang:hicache_host_used_tokens") == 0
        assert ask(worker, model, prompt, cache_salt="a") == {}


def test_a_damaged_store_costs_a_miss_and_a_metric_and_heals(checkpoint, tmp_path):
    model, prompt = checkpoint(), [*PREFIX, 7]
    with running(Worker(model, **in_folder(tmp_path))) as worker:
        ask(worker, model, prompt, new_tokens=1)
        hit_from("storage", worker, model, prompt, new_tokens=1)
        for path in tmp_path.rglob("*.kv"):
            path.write_bytes(path.read_bytes()[:-8] + b"damaged!")
        assert worker.post("/flush_cache").ok
        assert ask(worker, model, prompt) == {}
        assert worker.metric("baton:prefix_source_faults_total", source="storage", cause="damaged") == 1
        hit_from("storage", worker, model, prompt)
        assert worker.metric("baton:prefix_source_faults_total") == 1


def test_memory_is_released_and_taken_back_with_a_host_tier(checkpoint):
    model = checkpoint()
    with running(Worker(model, **SMALL, **HOST)) as worker:
        ask(worker, model, [*PREFIX, 7])
        assert worker.post("/release_memory_occupation", {}).ok and worker.post("/resume_memory_occupation", {}).ok
        assert ask(worker, model, [*PREFIX, 7]) == {}
        crowd_out(worker)
        assert ask(worker, model, [*PREFIX, 7]) == {"host": len(PREFIX)}


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5"])
def test_eight_requests_at_once_compute_and_move_their_prefix_once(checkpoint, family):
    model, shared = checkpoint(family), random_prompt(256)
    prompts = [shared + random_prompt(5, seed) for seed in range(8)]
    with running(Worker(model, "prefill", max_total_tokens=8192), Worker(model, "decode", max_total_tokens=8192)) as (
        prefill,
        decode,
    ):
        body = greedy(prompts, NEW_TOKENS) | prefill.address(list(range(8)))
        decode.generate(greedy([1, 2], 1) | prefill.address(8))  # over this link, decode will hear of the pause
        assert prefill.post("/pause_generation", {"mode": "in_place"}).ok  # so that all eight meet in one step

        def send(worker):
            if worker is None:
                wait_until(lambda: prefill.load()["num_waiting_reqs"] == 8)
                return prefill.post("/continue_generation", {})
            return worker.generate(body)

        results, *_ = in_parallel(send, [decode, prefill, None])
        for prompt, result in zip(prompts, results, strict=True):
            oracle_for(model).check_result(prompt, result, NEW_TOKENS)
        assert prefill.computed_tokens() == 1 + len(shared) + 8 * 4
        # Each request needs its own window, which reaches back into what they share.
        assert decode.metric("baton:handoff_tokens_total") == 1 + len(shared) + 8 * 4 + (
            7 * 8 if family == "gemma3" else 0
        )
        assert decode.fallbacks() == 0


@pytest.mark.parametrize("backend", ["auto", "mooncake"])
def test_a_chat_reads_its_last_reply_from_decode_and_a_new_worker_warms_from_its_peers(checkpoint, backend):
    model, flags = (
        checkpoint(),
        {"hicache_storage_prefetch_policy": "wait_complete", "disaggregation_transfer_backend": backend},
    )
    workers = Worker(model, "prefill", **flags), Worker(model, "decode", **flags)
    with (
        running(*workers) as (prefill, decode),
        running(Gateway([prefill], [decode], local_prefill_tokens=0)) as gateway,
    ):
        chat = PREFIX + gateway.generate(greedy(PREFIX, 41))["output_ids"] + random_prompt(8)
        assert ask(gateway, model, chat) == {"device": 104}
        assert prefill.metric("sglang:cached_tokens_total", cache_source="peer") == 104 - 60
        assert prefill.computed_tokens() == 63 + 8

        prefill.kill()
        prefill.start().ready()
        gateway.wait_for_workers()
        ask(gateway, model, chat + random_prompt(8, 1))
        assert prefill.metric("sglang:cached_tokens_total", cache_source="peer") == 112
        assert prefill.computed_tokens() == 8

        # A salt is as much a border between workers as within one.
        ask(gateway, model, chat, cache_salt="another tenant")
        assert prefill.metric("sglang:cached_tokens_total", cache_source="peer") == 112
        assert decode.fallbacks() == 0 and prefill.metric("baton:prefix_source_faults_total") == 0


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_the_gateway_sends_a_short_turn_straight_to_decode_which_checks_what_it_has(checkpoint, family):
    model, first = checkpoint(family), random_prompt(200)
    with (
        running(Worker(model, "prefill"), Worker(model, "decode")) as (prefill, decode),
        running(Gateway([prefill], [decode])) as gateway,
    ):
        chat = first + gateway.generate(greedy(first, 5))["output_ids"] + [7]
        ask(gateway, model, chat)
        assert gateway.metric("baton:local_prefills_total") == 1
        # The events tell of pages, but a hand-off has brought no state from which a recurrent model could go on.
        assert (decode.metric("baton:handoff_tokens_total") == 199) == (family == "llama")
        assert decode.computed_tokens() == (3 if family == "llama" else 2) and decode.fallbacks() == 0

        ask(gateway, model, first[:100] + random_prompt(150, 1))  # mostly new
        assert gateway.metric("baton:local_prefills_total") == 1


def test_mooncake_store_serves_another_topology_and_its_loss_costs_only_hits(checkpoint):
    model, prompt = checkpoint("qwen3_5"), [*PREFIX, 7]
    with private_network(), mooncake_master() as master:
        config = {"hicache_storage_backend": "mooncake", "hicache_storage_backend_extra_config": master.extra_config()}
        patient, usual = HOST | config, {"enable_hierarchical_cache": True} | config
        with running(Worker(model, tp=2, **usual), Worker(model, **patient)) as (writer, reader):
            ask(writer, model, prompt)
            hit_from("storage", reader, model, prompt)

            master.freeze()
            for seed in range(20):
                assert ask(writer, model, random_prompt(40, seed)) == {}
            wait_until(lambda: writer.metric("baton:prefix_source_faults_total", source="storage"))
            assert writer.metric("baton:prefetch_seconds_count", source="storage") < 10  # the others did not ask

            master.kill()
            assert reader.post("/flush_cache").ok
            assert ask(reader, model, prompt) == {}
            assert reader.metric("baton:prefix_source_faults_total", source="storage", cause="unreachable")
            writer.assert_clean()


@pytest.mark.parametrize("private", [{"admin_api_key": "admin"}, {"disaggregation_secret": "secret"}])
def test_the_hashes_of_prompts_go_to_a_gateway_and_to_no_client(checkpoint, private):
    async def first_events(url, headers):
        async with aiohttp.ClientSession(headers=headers) as session, session.ws_connect(url + relay.ROUTE) as link:
            await link.receive_bytes()
            return msgspec.msgpack.decode(await link.receive_bytes(), type=relay.LoadReport).cache_events

    keys, body = {"api_key": "user", **private}, greedy(random_prompt(200), 5)
    with (
        running(Worker(checkpoint(), "prefill", **keys), Worker(checkpoint(), "decode", **keys)) as (prefill, decode),
        running(Gateway([prefill], [decode], **keys)) as gateway,
    ):
        reply = gateway.post("/generate", body, headers=bearer("user")).json()
        body["input_ids"] = [*body["input_ids"], *reply["output_ids"], 7]
        assert gateway.post("/generate", body, headers=bearer("user")).ok
        assert gateway.metric("baton:local_prefills_total") == 1
        assert not asyncio.run(first_events(prefill.url, bearer("user") | {relay.PROOF_HEADER: "guess"}))

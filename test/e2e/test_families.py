"""Every kind of cache through a hand-off between processes: the right answer, for the fewest bytes."""

import itertools
import signal
from contextlib import contextmanager

import pytest

from support.cache_bytes import needed_bytes
from support.checkpoints import FAMILIES, WRAPPERS, build_checkpoint
from support.covering import CACHE_KINDS, INTEGRATION, SPARSE_KINDS, covering
from support.oracle import as_reply, oracle_for, random_prompt
from support.rounding import Bf16StateOracle, Fp8CacheOracle
from support.servers import Gateway, Worker, events, greedy, in_parallel, running
from support.stages import QUICK_INTEGRATION
from support.variants import as_fp8

pytestmark = QUICK_INTEGRATION

ROOMS = itertools.count(1)


class Pair:
    """Requests go straight to decode, which asks prefill for what it lacks."""

    def __init__(self, prefill, decode, oracle):
        self.prefill, self.decode, self.oracle = prefill, decode, oracle

    def generate(self, prompt, new_tokens, **sampling):
        return self.decode.generate(greedy(prompt, new_tokens, **sampling) | self.prefill.address(next(ROOMS)))

    def same(self, prompt, new_tokens=3):
        result = self.generate(prompt, new_tokens)
        self.oracle.check_result(prompt, result, new_tokens)
        return result

    def moved_bytes(self):
        return self.decode.metric("baton:handoff_bytes_total")

    def assert_sound(self):
        for worker in (self.prefill, self.decode):
            worker.assert_clean()
            assert worker.metric("baton:handoff_failures_total") == 0
        assert self.decode.fallbacks() == 0
        assert self.prefill.metric("baton:handoff_bytes_total") == self.moved_bytes()


@contextmanager
def paired(model, oracle, decode_flags=None, **flags):
    """Prefill has pages of 4 tokens, and decode of 6."""
    decode_flags = flags | {"page_size": 6} | (decode_flags or {})
    with running(Worker(model, "prefill", **flags), Worker(model, "decode", **decode_flags)) as workers:
        yield Pair(*workers, oracle)


def size_of(result):
    return result["meta_info"]["handoff"]["size_bytes"]


@pytest.fixture(scope="module", params=covering(FAMILIES + WRAPPERS, quick=["qwen3_5"]))
def shared_pair(request, checkpoint):
    """Decode has room for 60 tokens and two recurrent states; or for less than two of Mistral's full windows."""
    model = checkpoint(request.param)
    small = {"max_total_tokens": 30 if request.param == "mistral" else 60, "num_reserved_decode_tokens": 0}
    with paired(model, oracle_for(model), small, chunked_prefill_size=8) as pair:
        yield pair


@pytest.fixture
def pair(shared_pair):
    for worker in (shared_pair.prefill, shared_pair.decode):
        assert worker.post("/flush_cache?timeout=5").ok
    yield shared_pair
    shared_pair.assert_sound()


def test_just_what_is_needed_travels(pair):
    for length in (2, 7, 10, 11, 13, 17, 43):
        computed = pair.decode.computed_tokens()
        assert size_of(pair.same(random_prompt(length))) == needed_bytes(pair.oracle.model.config, length - 1)
        assert pair.decode.computed_tokens() - computed == 1


def test_a_second_turn_moves_only_what_decode_lacks(pair):
    prompt = random_prompt(23)
    first, computed = pair.same(prompt, 8), pair.prefill.computed_tokens()
    second = pair.same(prompt + first["output_ids"] + random_prompt(5))
    assert size_of(second) == needed_bytes(pair.oracle.model.config, 35, start=30) < size_of(first)
    assert pair.prefill.computed_tokens() - computed == 35 - 20  # it has the first prompt's whole pages


def test_samples_share_one_hand_off(pair):
    prompt, before = random_prompt(16), pair.moved_bytes()
    results = pair.generate(prompt, 6, n=3, temperature=1, sampling_seed=1)
    for result in results:
        pair.oracle.check_sampled(*as_reply(prompt, result))
    assert len({tuple(result["output_ids"]) for result in results}) == 3
    assert pair.moved_bytes() - before == needed_bytes(pair.oracle.model.config, 15)


def test_six_requests_take_turns_in_room_for_two(pair):
    before = pair.moved_bytes()
    results = in_parallel(lambda seed: pair.same(random_prompt(5, seed), 55), range(6))
    assert sum(result["meta_info"]["num_retractions"] for result in results) > 0
    assert pair.moved_bytes() - before == 6 * needed_bytes(pair.oracle.model.config, 4)


@INTEGRATION
def test_a_retracted_request_needs_no_prefill_worker(pair):
    prompts = [random_prompt(5, seed) for seed in range(2)]
    new_tokens = min(400, pair.decode.get("/server_info").json()["context_length"] - 5)
    body = greedy(prompts, new_tokens) | pair.prefill.address([next(ROOMS), next(ROOMS)])
    with pair.decode.stream(body) as response:
        stream, latest = events(response), {}
        while len(latest) < 2:
            event = next(stream)
            latest[event["index"]] = event
        with pair.prefill.frozen():
            latest |= {event["index"]: event for event in stream}
    for index, prompt in enumerate(prompts):
        pair.oracle.check_result(prompt, latest[index], new_tokens)
    assert sum(event["meta_info"]["num_retractions"] for event in latest.values()) > 0


@pytest.mark.parametrize("family", covering(CACHE_KINDS + SPARSE_KINDS))
def test_any_two_page_sizes(checkpoint, family):
    model, flags = checkpoint(family), {"chunked_prefill_size": 10, "disaggregation_enable_kv_checksum": True}
    sizes = list(itertools.product(("prefill", "decode"), (4, 16)))
    with running(*(Worker(model, mode, page_size=size, **flags) for mode, size in sizes)) as workers:
        for seed, (prefill, decode) in enumerate(itertools.product(workers[:2], workers[2:])):
            pair, prompt = Pair(prefill, decode, oracle_for(model)), random_prompt(90, seed)
            assert all(size_of(pair.same(prompt[:length])) for length in (3, 18, 23, 50, 90))
        for worker in workers:
            worker.assert_clean()
            assert worker.metric("baton:handoff_failures_total") == 0


@INTEGRATION
def test_unfinished_groups_travel_at_every_position(tmp_path):
    """DeepSeek-V4 at its published ratios and window, and on the default pages."""
    sizes = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
    model = build_checkpoint(tmp_path, "deepseek_v4", compress_rates=sizes, sliding_window=128)
    with paired(model, oracle_for(model), {"page_size": 32}, page_size=32, chunked_prefill_size=64) as pair:
        for length in (*range(2, 12), *range(124, 135), *range(254, 260), 400):
            assert size_of(pair.same(random_prompt(length), 6))
        pair.assert_sound()


@pytest.mark.parametrize("family", covering(CACHE_KINDS))
def test_an_fp8_cache_travels_as_fp8(checkpoint, family):
    oracle = oracle_for(checkpoint(family), Fp8CacheOracle)
    with paired(checkpoint(family), oracle, kv_cache_dtype="fp8_e4m3", chunked_prefill_size=8) as pair:
        prompts = [random_prompt(length) for length in range(3, 24, 3)]
        oracle.check_replies([as_reply(prompt, pair.generate(prompt, 5)) for prompt in prompts])
        assert pair.moved_bytes() == sum(
            needed_bytes(oracle.model.config, len(p) - 1, page_item_bytes=1) for p in prompts
        )
        pair.assert_sound()


@INTEGRATION
def test_bf16_state_travels_as_bf16(checkpoint):
    oracle = oracle_for(checkpoint("qwen3_5"), Bf16StateOracle)
    with paired(checkpoint("qwen3_5"), oracle, mamba_ssm_dtype="bfloat16", disable_radix_cache=True) as pair:
        prompts = [random_prompt(11, seed) for seed in range(5)]
        oracle.check_replies([as_reply(prompt, pair.generate(prompt, 6)) for prompt in prompts])
        assert pair.moved_bytes() == 5 * needed_bytes(oracle.model.config, 10, state_item_bytes=2)
        pair.assert_sound()


@pytest.mark.parametrize("family", covering(["deepseek_v3", "qwen3_next"]))
def test_an_fp8_checkpoint(checkpoint, tmp_path, family):
    model, twin = as_fp8(checkpoint(family), tmp_path)
    with paired(model, oracle_for(twin)) as pair:
        assert size_of(pair.same(random_prompt(30), 8)) == needed_bytes(pair.oracle.model.config, 29)
        pair.assert_sound()


@INTEGRATION
def test_a_peer_with_other_types_is_refused_by_the_flags_name(checkpoint):
    model = checkpoint("qwen3_5")
    flags = [("kv_cache_dtype", "fp8_e4m3", "float32"), ("mamba_ssm_dtype", "bfloat16", "float32")]
    flags.append(("quantization", "fp8", "none"))
    prefills = [Worker(model, "prefill", **{name: theirs}) for name, theirs, _ in flags]
    with running(Worker(model, "decode"), *prefills) as (decode, *_):
        for seed, (prefill, (name, theirs, ours)) in enumerate(zip(prefills, flags, strict=True)):
            assert "handoff" not in Pair(prefill, decode, oracle_for(model)).same(random_prompt(20, seed))["meta_info"]
            assert f"another model: {name} is {ours} here and {theirs} there" in decode.log
            assert prefill.health() == 200
        assert (decode.fallbacks(cause="mismatch"), decode.metric("baton:handoff_bytes_total")) == (3, 0)
        decode.assert_clean()


@pytest.mark.parametrize("family", covering((*CACHE_KINDS, *SPARSE_KINDS, "mistral")))
def test_a_stream_outlives_its_decode_worker_and_then_the_prefill_worker(checkpoint, family):
    model = checkpoint(family, max_position_embeddings=1024)
    oracle, prompt = oracle_for(model), random_prompt(30)
    workers = Worker(model, "prefill"), *(Worker(model, "decode", page_size=6) for _ in "ab")
    with running(*workers, Gateway(workers[:1], workers[1:], worker_timeout=1)) as (prefill, *decodes, gateway):
        gateway.wait_for_workers()
        with gateway.stream(greedy(prompt, 600)) as response:
            for count, result in enumerate(events(response)):  # noqa: B007
                if count == 2:
                    with decodes[0].frozen(), decodes[1].frozen():  # or the reply might end before the kill
                        busy = {each["url"] for each in gateway.get("/workers").json()["workers"] if each["load"]}
                        (victim,) = [decode for decode in decodes if decode.url in busy]
                        victim.signal_all(signal.SIGKILL)
                    victim.kill()
        oracle.check_result(prompt, result, 600, tolerance=1e-3)
        (survivor,) = set(decodes) - {victim}
        assert gateway.metric("baton:resumed_streams_total") == survivor.computed_tokens() == 1
        assert survivor.fallbacks() == 0
        prefill.assert_clean()

        prefill.kill()
        oracle.check_result(prompt[::-1], gateway.generate(greedy(prompt[::-1], 8)), 8)
        assert survivor.fallbacks() == 1
        survivor.assert_clean()

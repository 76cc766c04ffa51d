"""A real front end over a back end that a test drives by hand."""

import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing

import pytest
from msgspec.structs import replace

from baton.core.logprobs import pack
from baton.core.messages import (
    Counters,
    Finish,
    FinishReason,
    Load,
    Output,
    PromptReport,
    SamplingParams,
    Submit,
)
from baton.core.shared_params import bulk_key
from baton.core.tokens import packed
from baton.server import checks, info
from baton.server.api import chat, completions, embeddings, native, offline, tokens
from baton.server.api.headers import TRACEPARENT
from baton.server.api.sampling import read_preferred
from baton.server.frontend import Frontend, FrontendOptions
from baton.server.observe.metrics import Metrics
from baton.server.observe.observer import Observer, ObserverOptions
from baton.server.output_processor import MAX_UNREAD, OutputProcessor
from baton.server.text.files import NO_TEXT_FILES
from baton.utils import tasks
from baton.utils.errors import RequestError, StartupError
from baton.utils.modes import Mode
from unit.api.actor import CARD, TEMPLATE
from unit.text.replies import text_files

FILES = text_files(template=TEMPLATE)
HAND_OFF = {"bootstrap_host": "127.0.0.1", "bootstrap_port": 1, "bootstrap_room": 7}
HELLO = {"messages": [{"role": "user", "content": "hi"}]}
LENGTH = Finish(FinishReason.LENGTH)


class Puppet:
    refusal = None
    is_healthy = True
    weight_version = "now"
    loads = (Load(),)

    def __init__(self, card=None, files=FILES, **options):
        self.requests, self.sinks = [], []
        observer = Observer(Metrics("tiny", Mode.UNIFIED, self), ObserverOptions())
        self.frontend = Frontend(self, replace(CARD, **card or {}), files, observer, FrontendOptions(**options))

    def open(self, request, sink):
        self.requests.append(request)
        self.sinks.append(sink)

    def abort(self, abort):
        pass

    def say(self, *tokens, **fields):
        self.sinks[-1](Output(self.requests[-1].id, 0, tokens, **fields))

    def prepare(self, body, route=native.prepare):
        async def prepared():
            return await route(self.frontend, body)

        with closing(self.frontend):
            return asyncio.run(prepared())

    def events(self, body, *turns):
        """Each turn is what it says, as (tokens, fields), while the reader is away."""

        async def play():
            for turn in turns:
                await settle()
                for said, fields in turn:
                    self.say(*said, **fields)

        async def read():
            playing = asyncio.create_task(play())
            events = [event async for event in offline.stream(native.prepare, self.frontend, body)]
            await playing
            return events

        return asyncio.run(read())


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


def one_by_one(tokens):
    """Token t has the logprob -t."""
    outputs = [((token,), {"logprobs": pack(-token)}) for token in tokens]
    outputs[-1][1]["finish"] = LENGTH
    return outputs


def test_what_a_reader_falls_far_behind_by_comes_as_one_event():
    events = Puppet().events({"text": "hi", "return_logprob": True}, one_by_one([64] * 1000))
    assert [event["text"] for event in events] == ["a" * length for length in (*range(1, MAX_UNREAD + 1), 1000)]
    assert len(events[-1]["meta_info"]["output_token_logprobs"]) == 1000


@pytest.mark.parametrize(
    ("flag", "own", "lengths"), [(1, None, range(1, 7)), (2, None, [1, 3, 5, 6]), (2, 4, [1, 5, 6])]
)
def test_the_interval_holds_back_all_but_the_first_token_and_the_last(flag, own, lengths):
    body = {"text": "hi", "sampling_params": {"stream_interval": own}}
    events = Puppet({"stream_interval": flag}).events(body, *([output] for output in one_by_one(range(6))))
    assert [len(event["output_ids"]) for event in events] == list(lengths)


@pytest.mark.parametrize("is_incremental", [False, True])
def test_events_that_repeat_their_logprobs_grow_rarer(is_incremental):
    body = {"text": "hi", "return_logprob": True, "top_logprobs_num": 255, "sampling_params": {"max_new_tokens": 300}}
    turns = ([output] for output in one_by_one([64] * 300))
    events = Puppet({"streams_increments": is_incremental}).events(body, *turns)
    lengths = [len(event["meta_info"]["output_token_logprobs"]) for event in events]
    if is_incremental:
        assert lengths == [1] * 300
    else:
        assert (lengths[:4], lengths[-1]) == ([1, 2, 3, 4], 300) and sum(lengths) < 7 * 300


def test_incremental_events_tell_of_the_prompt_once():
    body = {"input_ids": [5, 6], "return_logprob": True, "logprob_start_len": 0, "return_prompt_token_ids": True}
    outputs = one_by_one([64, 65, 66])
    outputs[0][1]["report"] = PromptReport(logprobs=pack(-0.5), weight_version="then")
    first, last = Puppet({"streams_increments": True, "stream_interval": 2}).events(body, outputs[:1], outputs[1:])
    assert (first["text"], first["prompt_token_ids"]) == ("a", [5, 6])
    assert first["meta_info"]["input_token_logprobs"] == [[None, 5, None], [-0.5, 6, None]]
    assert (last["text"], last["output_ids"], "prompt_token_ids" in last) == ("bc", [65, 66], False)
    meta = last["meta_info"]
    assert (meta["input_token_logprobs"], meta["output_token_logprobs"]) == ([], [[-65, 65, None], [-66, 66, None]])
    assert (meta["completion_tokens"], meta["output_token_logprobs_length"], meta["weight_version"]) == (3, 3, "then")


def test_a_stop_string_keeps_what_the_engine_said_of_the_end():
    finish = Finish(FinishReason.LENGTH, retractions=2, weight_version="last")
    (event,) = Puppet().events({"text": "hi", "sampling_params": {"stop": "b"}}, [((64, 65, 66), {"finish": finish})])
    meta = event["meta_info"]
    assert (event["text"], meta["finish_reason"]) == ("a", {"type": "stop", "matched": "b"})
    assert (meta["num_retractions"], meta["weight_version"], meta["completion_tokens"]) == (2, "last", 2)


@pytest.mark.parametrize("markers", [(), ("<think>", "</think>")], ids=["spelt out", "single tokens"])
@pytest.mark.parametrize(
    ("prompt", "reasoning", "answer"),
    [
        ("q", "\n<think>hm</think>", "yes"),
        ("q<think>", "hm</think>", "</think>"),
        ("q<think>", "hm", ""),
        ("q", "", "<th <think>"),
    ],
)
def test_reasoning_tokens_are_those_of_the_block(markers, prompt, reasoning, answer):
    puppet = Puppet({"reasoning_parser": "qwen3"}, text_files(markers))
    encode = puppet.frontend.tokenizer.encode
    *_, event = puppet.events({"text": prompt}, one_by_one(encode(reasoning + answer)))
    assert event["meta_info"]["reasoning_tokens"] == len(encode(reasoning))


def test_a_prefill_worker_leaves_the_scoring_of_a_prompt_to_decode():
    puppet = Puppet(mode=Mode.PREFILL)
    (event,) = puppet.events({"text": "hi", "return_logprob": True, "logprob_start_len": 0} | HAND_OFF)
    assert (event["meta_info"]["input_token_logprobs"], puppet.requests) == ([], [])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 0),
        ({"priority_sign": 1}, 5),
        ({"priority_sign": -1, "mode": Mode.PREFILL}, -5),
        ({"mode": Mode.GATEWAY}, 5),
    ],
)
def test_a_priority_counts_as_the_flags_say_also_when_it_is_relayed(options, expected):
    puppet = Puppet(**options)
    puppet.events({"text": "hi", "priority": 5} | HAND_OFF, [((), {"finish": LENGTH})])
    puppet.frontend.open(Submit(0, packed([1]), SamplingParams(), priority=5), print)
    assert [request.priority for request in puppet.requests] == [expected] * 2


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (chat.prepare, HELLO),
        (completions.prepare, {"prompt": "hi"}),
        (embeddings.prepare_openai, {"input": "hi"}),
        (embeddings.prepare_native, {"text": "hi"}),
    ],
)
def test_every_route_takes_a_priority_and_a_trace(route, body):
    async def traced(frontend, body):
        TRACEPARENT.set("parent")
        return await route(frontend, body)

    card = {"embedding_size": 4 if route.__module__ == embeddings.__name__ else None}
    (job,) = Puppet(card).prepare(body | {"priority": -3}, traced).jobs
    assert (job.priority, job.traceparent) == (-3, "parent")


@pytest.mark.parametrize(
    ("fields", "param", "said"),
    [
        ({"text": None, "input_ids": [1, -1]}, "input_ids", "token id -1,"),
        ({"text": None, "input_ids": [1, 2**32 + 1]}, "input_ids", f"token id {2**32 + 1},"),
        ({"sampling_params": {"logit_bias": {"1": 1, str(2**32 + 1): 1}}}, "logit_bias", f"token id {2**32 + 1},"),
        ({"priority": 2**62 + 1}, "priority", "priority must be at most"),
        ({"top_logprobs_num": 257}, "top_logprobs_num", "top_logprobs_num must be at most 256"),
        ({"token_ids_logprob": [-1]}, "token_ids_logprob", "token_ids_logprob has the token id -1"),
        ({"token_ids_logprob": [1] * 1025}, "token_ids_logprob", "at most 1024"),
        ({"input_ids": [-1]}, "input_ids", "input_ids has the token id -1"),
        ({"sampling_params": {"sampling_seed": 2**64}}, "sampling_seed", "sampling_seed must be"),
        (
            {"input_ids": [[1] * 3000] * 11, "logprob_start_len": 0, "top_logprobs_num": 256},
            "top_logprobs_num",
            "8388608",
        ),
    ],
)
def test_limits_are_stated_in_the_clients_words(fields, param, said):
    with pytest.raises(RequestError, match=said) as caught:
        Puppet().prepare({"input_ids": [1], "return_logprob": True} | fields)
    assert (caught.value.status, caught.value.param) == (400, param)


def test_a_chats_default_length_stays_within_the_limit_on_logprobs():
    body, card = HELLO | {"logprobs": True, "top_logprobs": 20, "n": 4}, {"context_length": 1 << 20}
    (job,) = Puppet(card).prepare(body, chat.prepare).jobs
    assert job.params.max_new_tokens == checks.MAX_LOGPROBS // (4 * 21)
    with pytest.raises(RequestError, match="logprobs"):
        Puppet(card).prepare(body | {"max_tokens": job.params.max_new_tokens + 1}, chat.prepare)


def test_the_models_end_tokens_do_not_count_as_a_clients_stop_tokens():
    puppet, most = Puppet(), [1] * checks.MAX_STOP_TOKENS
    puppet.events({"text": "hi", "sampling_params": {"stop_token_ids": most}}, one_by_one([64]))
    (submit,) = puppet.requests
    assert len(submit.params.stop_token_ids) > len(most)
    puppet.frontend.check_tokens(submit)  # as a worker does with the gateway's
    with pytest.raises(RequestError, match="at most 1024, not 1025"):
        puppet.prepare({"text": "hi", "sampling_params": {"stop_token_ids": [*most, 1]}})


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (native.prepare, {"text": ["a", "b"], "sampling_params": {"logit_bias": {"7": 1}, "stop_token_ids": [9]}}),
        (completions.prepare, {"prompt": ["a", "b"], "logit_bias": {"7": 1}, "stop_token_ids": [9]}),
    ],
)
def test_the_prompts_of_a_batch_share_their_lists_as_objects(route, body):
    first, second = (job.submit for job in Puppet().prepare(body, route).jobs)
    assert first.prompt != second.prompt and bulk_key(first.params) == bulk_key(second.params)


def test_long_texts_leave_threads_for_ordinary_prompts(monkeypatch):
    frontend, prompt_is_done = Puppet().frontend, threading.Event()

    def slow_if_long(text, **_):
        assert len(text) < 5000 or prompt_is_done.wait(5)
        return [1]

    monkeypatch.setattr(frontend.tokenizer, "encode", slow_if_long)
    monkeypatch.setattr(frontend.tokenizer, "decode", slow_if_long)

    async def run():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        long = asyncio.gather(
            frontend.encode("a" * 70_000),
            tokens.tokenize(frontend, tokens.TokenizeRequest(prompt="a" * 70_000)),
            tokens.detokenize(frontend, tokens.DetokenizeRequest(tokens=[1] * 70_000)),
        )
        await settle()
        await frontend.encode("a" * 2000)
        prompt_is_done.set()
        await long

    asyncio.run(run())


def test_the_queue_counts_samples_from_their_check_to_their_first_output():
    puppet = Puppet(max_queued=3)
    frontend, relayed = puppet.frontend, Submit(0, packed([1, 2]), SamplingParams())

    async def is_admitted(n=1):
        try:
            return await native.prepare(frontend, {"text": "hi", "sampling_params": {"n": n}})
        except RequestError as error:
            assert error.status == 503 and "--max-queued-requests" in error.message

    async def run():
        first, second, third = await asyncio.gather(is_admitted(2), is_admitted(), is_admitted())
        assert first and second and not third
        async with aclosing(first.events()) as events:
            reading = asyncio.ensure_future(anext(events))
            await settle()
            with pytest.raises(RequestError, match="3 samples wait"):
                frontend.check_tokens(relayed)
            frontend.check_tokens(replace(relayed, replies={0: [64]}))
            puppet.say(64)
            puppet.say(64)
            await reading
            assert await is_admitted() and not await is_admitted()

    asyncio.run(run())


def test_a_request_that_never_starts_gives_up_its_place(monkeypatch):
    monkeypatch.setattr("baton.server.backlog._RESERVED_S", 0)
    frontend = Puppet(max_queued=1).frontend

    async def run():
        await native.prepare(frontend, {"text": "hi"})
        with pytest.raises(RequestError):
            frontend.check_room()
        await settle()
        frontend.check_room()

    asyncio.run(run())


def test_a_large_batch_lets_others_run_while_it_is_prepared_and_started(monkeypatch):
    monkeypatch.setattr(tasks, "_TURN_S", -1)
    puppet, encoded, seen = Puppet(), [], set()
    monkeypatch.setattr(puppet.frontend.tokenizer, "encode", lambda text, **_: encoded.append(text) or [1])

    async def run():
        batch = asyncio.create_task(offline.whole(native.prepare, puppet.frontend, {"text": ["hi"] * 20}))
        while len(puppet.requests) < 20 and not batch.done():
            seen.add(len(encoded) + len(puppet.requests))
            await asyncio.sleep(0)

    asyncio.run(run())
    assert seen == set(range(40))


def test_preferred_parameters_go_between_the_requests_and_the_models():
    text = '{"temperature": 0.5, "top_k": 3, "max_new_tokens": 7, "stop": "x", "sampling_seed": 9, "ignore_eos": true}'
    card = {"preferred_sampling": read_preferred(text, CARD), "sampling_defaults": {"temperature": 0.9, "top_p": 0.8}}
    (job,) = Puppet(card).prepare(HELLO | {"top_k": 5, "ignore_eos": False}, chat.prepare).jobs
    assert job.params == SamplingParams(7, temperature=0.5, top_k=5, top_p=0.8, seed=9)
    assert (job.stop, job.ignore_eos) == (("x",), False)
    assert info.model_info(Puppet(card).frontend)["preferred_sampling_params"]["sampling_seed"] == 9


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("{", "JSON"),
        ("[]", "object"),
        ('{"max_tokens": 1}', "max_tokens"),
        ('{"top_p": 2}', "top_p"),
        ('{"n": 2}', "n can only"),
    ],
)
def test_bad_preferred_parameters_stop_the_start(text, said):
    with pytest.raises(StartupError, match=f"--preferred-sampling-params.*{said}"):
        read_preferred(text, CARD)


@pytest.mark.parametrize(
    ("length", "asked", "kept", "new"), [(5, 3, 5, 3), (5, 9, 5, 5), (10, 9, 9, 1), (11, 0, 10, 0), (500_000, 9, 9, 1)]
)
def test_truncation_keeps_the_beginning_and_shortens_the_reply(length, asked, kept, new):
    body = {"prompt": "b" + "a" * (length - 1), "max_tokens": asked, "min_tokens": asked, "echo": True}
    reply = Puppet({"truncates": True, "context_length": 10}).prepare(body, completions.prepare)
    (job,) = reply.jobs
    assert list(job.prompt) == [65] + [64] * (kept - 1)
    assert (job.params.max_new_tokens, job.params.min_new_tokens) == (new, new)
    assert reply.body()["choices"][0]["text"] == body["prompt"][:kept]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (native.prepare, {"text": "hi"}),
        (native.prepare, {"input_ids": [1], "sampling_params": {"stop": "x"}}),
        (native.prepare, {"input_ids": [1], "sampling_params": {"ebnf": 'root ::= "a"'}}),
        (native.prepare, {"input_ids": [1], "return_text_in_logprobs": True}),
        (completions.prepare, {"prompt": [1]}),
        (chat.prepare, HELLO),
        (tokens.tokenize, tokens.TokenizeRequest(prompt="hi")),
        (tokens.detokenize, tokens.DetokenizeRequest(tokens=[1])),
    ],
)
def test_without_a_tokenizer_all_that_needs_text_is_refused(route, body):
    with pytest.raises(RequestError, match="--skip-tokenizer-init") as caught:
        Puppet({"has_tokenizer": False}, NO_TEXT_FILES).prepare(body, route)
    assert caught.value.status == 400


def test_server_info_has_the_accept_length_once_drafts_were_verified():
    frontend = Puppet().frontend
    assert "avg_spec_accept_length" not in info.server_info(frontend, {})["internal_states"][0]
    frontend.counters = [Counters(verifications=4, accepted_drafts=6)]
    assert info.server_info(frontend, {})["internal_states"][0]["avg_spec_accept_length"] == 2.5


@pytest.mark.parametrize(("paused_polls", "drains"), [(0, True), (2, True), (99, False)])
def test_a_drain_outlasts_short_pauses_but_not_a_long_one(monkeypatch, paused_polls, drains):
    class Pausing(Puppet):
        """It is busy for twelve polls, and pauses again and again."""

        polls = 0

        @property
        def is_busy(self):
            self.polls += 1
            return self.polls <= 12

        @property
        def is_paused(self):
            return bool(self.polls % (paused_polls + 1))

        def drain(self):
            pass

    monkeypatch.setattr("baton.server.frontend._DRAIN_POLL_S", 0.001)
    monkeypatch.setattr("baton.server.frontend.DRAIN_PAUSE_LIMIT_S", 0.0035)
    with closing(Pausing().frontend) as frontend:
        assert asyncio.run(frontend.drain()) == drains


def test_a_client_that_leaves_frees_its_request_without_the_garbage_collector():
    def alive():
        return sum(type(each) is OutputProcessor for each in gc.get_objects())

    async def leave(puppet):
        reading = asyncio.ensure_future(
            anext(events := offline.stream(native.prepare, puppet.frontend, {"input_ids": [1]}))
        )
        await settle()
        for _ in range(3):
            puppet.say(64)
        await reading
        await events.aclose()
        puppet.say(finish=Finish(FinishReason.ABORT))
        puppet.sinks.clear()

    gc.collect()
    gc.disable()
    try:
        before = alive()
        asyncio.run(leave(Puppet()))
        assert alive() == before
    finally:
        gc.enable()

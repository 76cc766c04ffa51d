import asyncio
import subprocess
import sys

import pytest
import requests

from baton.core.messages import Finish, FinishReason, PromptReport, Transfer
from baton.core.tokens import packed_bias
from baton.server.api import native, offline
from baton.utils.errors import RequestError
from unit.api.scripted import BOS, EOS, GENERATE, HANG, delta


def test_one_prompt_gets_one_object(server):
    reply = requests.put(server.url + GENERATE, json={"text": "hi", "rid": "r"}, timeout=10).json()
    assert list(server.frontend.jobs[0].prompt) == [BOS, *b"hi"]
    assert reply["meta_info"].pop("e2e_latency") > 0
    assert reply == {
        "text": "a0",
        "output_ids": list(b"a0"),
        "meta_info": {
            "id": "r",
            "finish_reason": {"type": "length", "length": 2},
            "prompt_tokens": 3,
            "completion_tokens": 2,
            "cached_tokens": 1,
            "cached_tokens_details": {"device": 1, "host": 0, "storage": 0, "peer": 0},
            "reasoning_tokens": 0,
            "weight_version": "default",
            "num_retractions": 0,
            "queue_time": 0.25,
            "timeline": [],
        },
    }


@pytest.mark.parametrize(
    ("fields", "ids"),
    [
        ({"text": ["a"]}, ["r"]),
        ({"sampling_params": {"n": 2}}, ["r", "r"]),
        ({"text": ["a", "b"], "sampling_params": [{"n": 2}, {}]}, ["r_0", "r_0", "r_1"]),
        ({"text": None, "input_ids": [[1], [2, 3]], "rid": ["x", "y"]}, ["x", "y"]),
    ],
)
def test_batches_and_samples_get_an_array(server, fields, ids):
    reply = server.post(GENERATE, {"rid": "r"} | fields).json()
    assert [(item["text"], item["meta_info"]["id"]) for item in reply] == [(f"a{i}", rid) for i, rid in enumerate(ids)]


def test_streams_are_cumulative_and_indexed(server):
    events = server.events(GENERATE, {"text": ["a", "b"]})
    assert [(e["index"], e["text"], e["meta_info"]["completion_tokens"]) for e in events] == [
        (0, "a", 1),
        (1, "a", 1),
        (1, "a1", 2),
        (0, "a0", 2),
    ]
    assert [e["meta_info"]["finish_reason"] is None for e in events] == [True, True, False, False]


def test_logprobs_are_per_prompt(server):
    fields = {"text": ["a", "b", "c"], "return_logprob": [True, True, False], "top_logprobs_num": [1, 0, 1]}
    with_top, without_top, plain = (item["meta_info"] for item in server.post(GENERATE, fields).json())
    assert with_top["input_token_logprobs"] == []
    assert with_top["output_token_logprobs"] == [[-0.5, ord("a"), None], [-0.5, ord("0"), None]]
    assert with_top["output_top_logprobs"] == [[[-1.0, ord("x"), None]]] * 2
    assert without_top["output_token_logprobs_length"] == 2
    assert "output_top_logprobs" not in without_top
    assert "output_token_logprobs" not in plain


def test_stop_and_hand_off_are_reported(server, frontend):
    report = PromptReport(transfer=Transfer(tokens=2, size_bytes=64, alloc_s=0.1, bootstrap_s=0.2, latency_s=0.3))
    stop = Finish(FinishReason.STOP, EOS, retractions=3)
    frontend.script = [delta("a", report=report), delta(tokens=[EOS], finish=stop)]
    info = server.post(GENERATE).json()["meta_info"]
    assert info["finish_reason"] == {"type": "stop", "matched": EOS}
    assert info["num_retractions"] == 3
    assert info["handoff"] == {"tokens": 2, "size_bytes": 64, "alloc_s": 0.1, "bootstrap_s": 0.2, "latency_s": 0.3}


def test_an_abort_keeps_the_text_so_far(server, frontend):
    frontend.script = [delta("a"), delta(finish=Finish(FinishReason.ABORT, message="Asked to"))]
    reply = server.post(GENERATE).json()
    reason = reply["meta_info"]["finish_reason"]
    assert (reply["text"], reason["type"], reason["message"]) == ("a", "abort", "Asked to")


def test_events_in_python_are_not_changed_by_later_ones(frontend):
    async def collect():
        body = {"text": "hi", "return_logprob": True, "return_text_in_logprobs": True}
        return [event async for event in offline.stream(native.prepare, frontend, body)]

    first, last = asyncio.run(collect())
    assert (first["output_ids"], first["meta_info"]["output_token_logprobs"]) == ([97], [[-0.5, 97, "a"]])
    assert last["meta_info"]["output_token_logprobs"] == [[-0.5, 97, "a"], [-0.5, 48, "0"]]


def test_closing_a_python_stream_ends_the_work(frontend):
    async def read_one_event():
        stream = offline.stream(native.prepare, frontend, {"text": "hi"})
        await anext(stream)
        await stream.aclose()
        return frontend.closed.is_set()

    frontend.script = [delta("a"), HANG]
    assert asyncio.run(read_one_event())


def test_python_callers_may_key_the_bias_by_integers(frontend):
    reply = asyncio.run(
        offline.whole(native.prepare, frontend, {"input_ids": [5], "sampling_params": {"logit_bias": {7: 2}}})
    )
    assert reply["text"] == "a0"
    assert frontend.jobs[0].params.logit_bias == packed_bias({7: 2.0})


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_numbers_must_be_finite(frontend, value):
    with pytest.raises(RequestError, match=r"sampling_params\.temperature.*finite"):
        asyncio.run(offline.whole(native.prepare, frontend, {"text": "hi", "sampling_params": {"temperature": value}}))


def test_imports_without_the_web_framework():
    code = "import sys, baton.server.api.native; sys.exit(bool({'fastapi', 'starlette'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)

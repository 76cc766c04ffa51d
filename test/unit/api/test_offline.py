"""Batches as `baton.Engine` runs them, over a scripted back end."""

import asyncio
from contextlib import closing

import pytest

from baton.server import checks
from baton.server.api import offline
from baton.server.api.parsing import MAX_OBJECTS
from baton.utils.errors import RequestError
from unit.api.actor import Stage


@pytest.fixture(scope="module")
def shared():
    with closing((stage := Stage()).frontend):
        yield stage, (loop := asyncio.new_event_loop())
    loop.close()


@pytest.fixture
def stage(shared):
    shared[0].reset("a")
    return shared[0]


@pytest.fixture
def run(shared):
    stage, loop = shared
    return lambda prepare, body, **options: loop.run_until_complete(
        offline.whole(prepare, stage.frontend, body, **options)
    )


def chat(text):
    return [{"role": "user", "content": text}]


def test_a_batch_may_exceed_a_requests_limits_and_only_so_many_samples_run_at_once(stage, run, monkeypatch):
    running, peaks, begin = [0], [], stage.open

    def watched(submit, sink):
        def counted(output):
            running[0] -= output.finish is not None
            sink(output)

        running[0] += submit.n
        peaks.append(running[0])
        begin(submit, counted)

    monkeypatch.setattr(stage, "open", watched)
    monkeypatch.setattr(checks, "MAX_SAMPLES", 10)
    prompts = [[1] * (1 + i % 7) for i in range(MAX_OBJECTS + 1)]
    results = run(offline.prepare_generate, {"input_ids": prompts, "sampling_params": [{}] * len(prompts)})
    assert [result["meta_info"]["prompt_tokens"] for result in results] == list(map(len, prompts))
    assert max(peaks) == 10 and not stage.frontend._backlog.samples


def test_each_chat_of_a_batch_has_its_own_completion(stage, run):
    stage.reset("<think>Hm</think>a", "b", reasoning_parser="qwen3")
    replies = run(offline.prepare_chat, {"messages": [chat("x"), chat("yy")], "n": 2, "rid": ["one", "two"]})
    assert [(reply["id"], reply["usage"]["prompt_tokens"]) for reply in replies] == [("one", 17), ("two", 18)]
    for reply in replies:
        assert [(choice["index"], choice["message"]["content"]) for choice in reply["choices"]] == [(0, "a"), (1, "b")]


@pytest.mark.parametrize(
    ("prepare", "body"),
    [
        (offline.prepare_generate, {"text": ["a", "b", "c" * 5000]}),
        (offline.prepare_generate, {"text": ["a", "b", 3]}),
        (offline.prepare_generate, {"input_ids": [[1], [2], [3, "x"]]}),
        (offline.prepare_generate, {"input_ids": [[1], [2], [999]]}),
        (offline.prepare_generate, {"input_ids": [[1], [2], None]}),
        (offline.prepare_chat, {"messages": [chat("a"), chat("b"), chat("\ud83d")]}),
        (offline.prepare_generate, {"text": ["a"] * 3, "sampling_params": [{}, {}, {"top_p": "x"}]}),
        (offline.prepare_generate, {"text": ["a"] * 3, "sampling_params": [{}, {}, {"top_p": 2}]}),
        (offline.prepare_chat, {"messages": [chat("a"), chat("b"), chat("c" * 5000)]}),
        (offline.prepare_chat, {"messages": [chat("a"), chat("b"), [{"role": "nobody"}]]}),
    ],
)
def test_a_bad_prompt_is_reported_by_its_index_before_any_work(stage, run, prepare, body):
    with pytest.raises(RequestError, match=r"index 2 |\[2\]") as caught:
        run(prepare, body)
    assert caught.value.index == 2 and not stage.submits


def test_an_empty_batch_has_no_replies(run):
    assert run(offline.prepare_generate, {"text": []}) == run(offline.prepare_chat, {"messages": []}) == []


@pytest.mark.parametrize(("prompts", "threads"), [(1, 0), (500, 1)])
def test_only_a_large_reply_is_formatted_in_a_thread(run, monkeypatch, prompts, threads):
    works, to_thread = [], asyncio.to_thread
    monkeypatch.setattr(asyncio, "to_thread", lambda work, *rest: works.append(work) or to_thread(work, *rest))
    assert len(run(offline.prepare_generate, {"input_ids": [[1]] * prompts})) == prompts
    assert works.count(offline.expanded) == threads


def test_the_bar_counts_replies_and_by_default_needs_a_terminal(stage, run, capsys):
    run(offline.prepare_generate, {"text": ["a"] * 3}, progress=None)
    assert not capsys.readouterr().err
    run(offline.prepare_generate, {"text": ["a"] * 3}, progress=True)
    assert "3/3" in capsys.readouterr().err

import logging

import pytest
from msgspec.structs import replace

from baton.core.messages import Bootstrap, Finish, FinishReason, Grammar, Load, Output, Prefill, SamplingParams
from baton.core.tokens import packed_bias
from unit.observer.watched import LENGTH, ROUTED, SUBMIT

BUSY = Load(running=3, waiting=1, used_tokens=25, total_tokens=100, receiving=1)


@pytest.fixture(autouse=True)
def _hear_everything(caplog):
    caplog.set_level(logging.INFO, "baton")


def test_nothing_is_logged_of_a_request_unless_asked(watch, caplog):
    watch().serve()
    assert not caplog.messages


def test_a_request_is_logged_without_its_contents(watch, caplog):
    params = SamplingParams(4, top_k=5, logit_bias=packed_bias({31337: 1.0}), grammar=Grammar("private"))
    submit = replace(SUBMIT, params=params, cache_salt="private", source=Bootstrap("host", 1, 99), priority=2)
    watch(log_requests=True).serve(submit, rid="a", streamed=False)
    assert caplog.messages == [
        'Request #7 rid="a" room=99 began: prompt_tokens=10 n=1 stream=False max_new_tokens=4 temperature=1.0 top_k=5 '
        "logit_biases=1 grammar=True priority=2",
        'Request #7 rid="a" room=99 ended: finish=length prompt_tokens=10 cached_tokens=4 generated_tokens=4 '
        "first_token_ms=1000.0 total_ms=2500.0",
    ]


def test_a_rid_or_an_error_cannot_forge_a_line(watch, caplog):
    text = 'a"\r\nERROR \x1b[2J\x7f\u2028\ud800' + "%s" * 10_000
    watch(log_requests=True, log_timelines=True).serve(rid=text, finish=Finish(FinishReason.ERROR, message=text))
    assert len(caplog.messages) == 3 and "error=" in caplog.messages[1]
    assert all(line.isascii() and line.isprintable() and len(line) < 1000 for line in caplog.messages)


def test_a_timeline_covers_both_workers(watch, caplog):
    watched = watch(log_timelines=True)
    watched.serve()
    watched.open(Prefill(8, [1, 2], room=99))(Output(8, 0, finish=LENGTH))
    assert caplog.messages == [
        "Request #7 timeline in ms: queue@prefill -250.0..0.0, wait_for_blocks 0.0..125.0, prefill@prefill 0.0..500.0, "
        "transfer 250.0..750.0, first_token 750.0..1000.0, decode 1000.0..2500.0, end 2500.0; hits: device 4",
        "Request #8 room=99 timeline in ms: end 0.0",
    ]


def test_a_gateways_timeline_names_its_workers(watch, caplog):
    watch("gateway", log_timelines=True).serve(report=ROUTED)
    workers = '"http://p" (queue prefill), "http://d" (wait_for_blocks transfer first_token)'
    assert caplog.messages[0].endswith(f"end 2500.0; hits: device 4; workers: {workers}")


@pytest.mark.parametrize(("min_steps", "told_at"), [(2, [5, 10]), (7, [7])])
def test_status_lines_are_both_steps_and_seconds_apart(watch, clock, caplog, min_steps, told_at):
    watched, told = watch(status_steps=min_steps), []
    for step in range(12):
        watched.update(BUSY, steps=step)
        told += [step] * len(caplog.messages)
        caplog.clear()
        clock.now_s += 1
    assert told == told_at


def test_status_says_once_that_it_is_idle_and_leaves_idle_time_out_of_rates(watch, clock, caplog):
    watched = watch(status_steps=10)
    clock.now_s += 1000
    watched.update(BUSY, steps=10, prefill_tokens=200)
    clock.now_s += 5
    watched.update(BUSY, steps=10, prefill_tokens=200, decode_tokens=75)
    for _ in range(3):
        clock.now_s += 10
        watched.update(steps=11, prefill_tokens=200, decode_tokens=85, retractions=2)
    assert caplog.messages == [
        "Busy: 3 running, 1 waiting, cache 25% used, 10 steps, prefill 40 tokens/s, decode 15 tokens/s, 1 receiving",
        "Idle: 0 running, 0 waiting, cache 0% used, 1 steps, prefill 0 tokens/s, decode 1 tokens/s, 2 retractions",
    ]


def test_lone_requests_do_not_get_a_status_line_each(watch, clock, caplog):
    watched = watch(status_steps=1)
    for request in range(1, 25):
        watched.update(BUSY, steps=request - 1)
        clock.now_s += 0.5
        watched.update(steps=request)
    assert len(caplog.messages) == 2

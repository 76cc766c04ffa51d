import json
import math
import statistics
from collections import Counter
from itertools import pairwise

import pytest
from aiohttp import web
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from baton.bench_serving import plot
from baton.bench_serving.__main__ import main
from baton.bench_serving.load import run_load
from baton.bench_serving.options import BenchOptions
from baton.bench_serving.summary import summarize
from baton.bench_serving.words import load_words
from baton.bench_serving.workloads import Turn, conversations, poisson_arrivals_s, warm_ups
from unit.benchmarks.scripted import BREAK, Scripted, event, token, usage, whole

WORDS = load_words(None)
SMALL = ["--num-prompts", "3", "--random-input-len", "8", "--random-output-len", "2", "--random-range-ratio", "1"]


def run_scripts(scripts, arrivals_s=None, max_concurrency=None, tokens=3, **client_options):
    """One request for each script."""
    server, asked = Scripted(lambda body: scripts[int(body["prompt"])]), range(len(scripts))
    load = [[Turn(str(number), tokens)] for number in asked], arrivals_s or [0] * len(scripts), max_concurrency
    return server.in_virtual_time(lambda client: run_load(client, *load), **client_options)


def test_the_figures_are_exact_and_a_failure_adds_to_none():
    cut = [0.001, token(), 0.001, token()]
    run = run_scripts([whole(0.1, 0.01, 0.03), whole(0.3, 0.02, 0.1), cut], arrivals_s=[0, 0.08, 0.2])
    expected = {
        "duration": 0.5,
        "completed": 2,
        "failed": 1,
        "total_input_tokens": 20,
        "total_output_tokens": 6,
        "request_throughput": 4,
        "input_throughput": 40,
        "output_throughput": 12,
        "mean_ttft_ms": 200,
        "p90_ttft_ms": 280,
        "p99_ttft_ms": 298,
        "median_tpot_ms": 40,
        "max_tpot_ms": 60,
        "mean_itl_ms": 40,
        "median_itl_ms": 25,
        "p99_itl_ms": 97.9,
        "max_e2e_latency_ms": 420,
    }
    figures = summarize(run, {})
    assert {name: figures[name] for name in expected} == pytest.approx(expected)

    slos = [{}, {"ttft": 301}, {"ttft": 299}, {"tpot": 59}, {"itl": 99}, {"e2e_latency": 141}, {"ttft": 301, "itl": 29}]
    for slo_ms, good in zip(slos, [2, 2, 1, 1, 1, 1, 0], strict=True):
        figures = summarize(run, slo_ms)
        assert (figures["goodput"], figures["slo_attainment"]) == pytest.approx((good / 0.5, good / 3))


def test_only_events_with_output_are_timed_and_the_server_counts_the_tokens():
    def delta(finish_reason=None, **fields):
        return event({"choices": [{"delta": fields, "finish_reason": finish_reason}], "usage": None})

    opening = [0.01, b"\n", b": ping\n\n", delta(role="assistant", content=""), 0.04]
    rest = delta(content="four tokens at once")
    script = [*opening, delta(reasoning_content="hm"), 0.02, rest[:9], 0.06, rest[9:], 1, delta("length"), usage(5)]
    figures = summarize(run_scripts([script], tokens=5), {})
    names = "ttft", "itl", "tpot", "e2e_latency"
    assert [figures[f"mean_{name}_ms"] for name in names] == pytest.approx([50, 80, 20, 130])


def test_a_reply_with_no_text_and_no_usage_is_timed_at_its_end():
    figures = summarize(run_scripts([[0.25, token("", "length")]]), {"tpot": 1})
    assert (figures["mean_ttft_ms"], figures["mean_tpot_ms"], figures["slo_attainment"]) == (250, None, 1)
    assert (figures["total_input_tokens"], figures["total_output_tokens"]) == (None, 3)


FAILURES = [
    ("status", web.Response(status=503, text="full")),
    ("status", web.Response(status=307, headers={"location": "/elsewhere"})),
    ("error_event", [token(), event({"error": {"message": "lost"}}), b"data: [DONE]\n\n"]),
    ("error_event", [event({"object": "error", "message": "lost"})]),
    ("error_event", [token(), token("", "abort"), usage(3)]),
    ("bad_event", [b"data: {'error': 'lost'}\n\n", *whole(0, 0, 0)]),
    ("bad_event", [event({"choices": "none"})]),
    ("cut_stream", [token(), 0.1, BREAK]),
    ("cut_stream", [token(), b"data: [DONE]\n\n"]),
    ("cut_stream", [token(), token()[:20]]),
    ("cut_stream", []),
    ("short_reply", whole(0, 0)),
    ("short_reply", [token(), token("", "stop")]),
    ("timeout", [token(), 11, *whole(0, 0)]),
]


def test_each_way_to_fail_is_a_failure():
    run = run_scripts([script for _, script in FAILURES], timeout_s=10)
    assert [outcome.failure for outcome in run.outcomes] == [kind for kind, _ in FAILURES]
    figures = summarize(run, {})
    assert (figures["completed"], figures["output_throughput"], figures["p99_ttft_ms"]) == (0, 0, None)
    assert figures["failures"]["status"] == {"count": 2, "first": "status 503: full"}


def test_a_reply_may_end_early_without_ignore_eos():
    (outcome,) = run_scripts([[token(), token("b", "stop")]], ignore_eos=False).outcomes
    assert (outcome.failure, outcome.output_tokens) == (None, 2)


@pytest.mark.parametrize(("most", "sent_s"), [(None, [0, 0.1, 0.2, 5]), (2, [0, 0.1, 1, 5]), (1, [0, 1, 2, 5])])
def test_arrivals_wait_for_nothing_but_the_cap(most, sent_s):
    run = run_scripts([whole(1, 0, 0)] * 4, [0, 0.1, 0.2, 5], most)
    assert [outcome.sent_s - run.began_s for outcome in run.outcomes] == pytest.approx(sent_s)


def test_arrivals_are_poisson():
    gaps_s = [later - earlier for earlier, later in pairwise(poisson_arrivals_s(5000, 20, seed=1))]
    assert (statistics.mean(gaps_s), statistics.stdev(gaps_s)) == pytest.approx((0.05, 0.05), rel=0.06)
    assert poisson_arrivals_s(3, math.inf, seed=1) == [0, 0, 0]


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_turn_carries_the_replies_so_far_and_none_follows_a_failure(is_chat):
    scripts = iter([whole(0, 0), [token()]])
    server, turns = Scripted(lambda body: next(scripts)), [Turn(text, 2) for text in ("one", "two", "three")]
    run = server.in_virtual_time(lambda client: run_load(client, [turns], [0]), is_chat=is_chat)
    assert [outcome.failure for outcome in run.outcomes] == [None, "cut_stream", "not_sent"]
    path, _, body = server.requests[-1]
    if is_chat:
        said = [(message["role"], message["content"]) for message in body["messages"]]
        assert (path, said) == ("/v1/chat/completions", [("user", "one"), ("assistant", "aa"), ("user", "two")])
    else:
        assert (path, body["prompt"]) == ("/v1/completions", "oneaa\n\ntwo")


def test_random_lengths_fill_their_range_and_follow_the_seed():
    options = BenchOptions(port=1, num_prompts=200, random_input_len=8, random_output_len=4, random_range_ratio=0.5)
    made = conversations(options, WORDS)
    assert {len(turn.text.split()) for (turn,) in made} == {4, 5, 6, 7, 8}
    assert {turn.output_tokens for (turn,) in made} == {2, 3, 4}
    assert made == conversations(options, WORDS)
    assert warm_ups(options, WORDS, like=made[0][0])[0][0].text.split()[:2] != made[0][0].text.split()[:2]
    assert len(conversations(BenchOptions(port=1, num_prompts=1, dataset_name="multi-turn"), WORDS)[0]) == 4


def test_each_group_shares_its_prefix_and_no_more():
    sizes = {"gsp_num_groups": 3, "gsp_prompts_per_group": 4, "gsp_system_prompt_len": 20, "gsp_question_len": 5}
    made = conversations(BenchOptions(port=1, dataset_name="generated-shared-prefix", num_turns=2, **sizes), WORDS)
    firsts = [tuple(first.text.split()) for first, _ in made]
    assert list(Counter(words[:20] for words in firsts).values()) == [4, 4, 4]
    assert len(set(firsts)) == 12
    assert {tuple(len(turn.text.split()) for turn in conversation) for conversation in made} == {(25, 5)}


def test_with_a_tokenizer_a_word_is_a_token(tmp_path):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=500, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    tokenizer.train_from_iterator([" ".join(WORDS)], trainer)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    options = BenchOptions(port=1, num_prompts=20, random_input_len=50, random_range_ratio=1)
    made = conversations(options, load_words(str(tmp_path)))
    assert {len(tokenizer.encode(turn.text).ids) for (turn,) in made} == {50}


def test_the_command_warms_up_flushes_and_writes_its_files(tmp_path, capsys):
    scripts = iter([whole(0, 0)] * 3 + [[event({"error": "lost"})]])
    server, output, picture = Scripted(lambda body: next(scripts)), tmp_path / "runs.jsonl", tmp_path / "run.svg"
    flags = ["--api-key", "sesame", "--flush-cache", "--extra-request-body", '{"top_k": 3}', "--slo-ttft-ms", "1e6"]
    files = ["--output-file", str(output), "--output-details", "--plot", str(picture)]
    with server.listening() as url:
        assert main(["--base-url", f"{url}/v1/", *SMALL, *flags, *files]) == 1

    paths = ["/v1/models", "/v1/completions", "/flush_cache", *["/v1/completions"] * 3]
    assert [(path, key) for path, key, _ in server.requests] == [(path, "Bearer sesame") for path in paths]
    assert {(body["model"], body["top_k"], body["ignore_eos"]) for body in server.bodies} == {("scripted", 3, True)}
    results = json.loads(output.read_text(), parse_constant=pytest.fail)
    assert (results["completed"], results["slo_attainment"], len(results["requests"])) == (2, 2 / 3, 3)
    assert "sesame" not in output.read_text()
    assert "<svg" in picture.read_text()
    printed = capsys.readouterr()
    assert "1 failed as error_event" in printed.out
    assert "3/3" in printed.err


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ([], "warm-up request failed as status: status 401 (check --api-key)"),
        (["--extra-request-body", "[]"], "JSON object"),
        (["--max-concurrency", "0"], "at least 1"),
        (["--request-rate", "nan"], "at least"),
        (["--tokenizer", "."], "check --tokenizer"),
        (["--output-file", "no/such/folder.json"], "folder that exists"),
        (["--plot", "run.png"], "`bench` extra"),
    ],
)
def test_what_cannot_run_says_why(flags, said, capsys, monkeypatch):
    monkeypatch.setattr(plot, "find_spec", lambda name: None)
    with Scripted(lambda body: web.Response(status=401)).listening() as url:
        assert main(["--base-url", url, *SMALL, *flags]) == 2
    assert said in capsys.readouterr().err


def test_a_server_that_has_gone_is_named(capsys):
    with Scripted(None).listening() as url:
        pass
    assert main(["--base-url", url, *SMALL, "--ready-check-timeout-sec", "0"]) == 2
    assert f"{url} is not ready" in capsys.readouterr().err

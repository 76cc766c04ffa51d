import asyncio
import json
import operator
import random
import tracemalloc
from itertools import combinations, takewhile

import pytest
from aiohttp import web

from baton.bench_serving.__main__ import main
from baton.bench_serving.client import RequestOutcome
from baton.bench_serving.load import run_load
from baton.bench_serving.options import BenchOptions
from baton.bench_serving.traces import read_trace, unbounded_hits
from baton.bench_serving.words import load_words
from baton.bench_serving.workloads import make_workload
from baton.utils.errors import StartupError
from unit.benchmarks.scripted import Scripted, event, token, usage, whole

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens"
AZURE = [HEADER, "2023-11-16 23:59:59.5000000,1200,44", "2023-11-17 00:00:01.2500000,7,0"]


def line(timestamp, input_length, output_length, hash_ids):
    return json.dumps(locals())


MOONCAKE = [line(500, 1100, 4, [7, 8, 9]), line(500, 512, 2, [7]), line(2000, 1300, 6, [7, 8, -(2**63)])]


@pytest.fixture
def write(tmp_path):
    def write(lines, end="\n", encoding="utf-8"):
        (path := tmp_path / "trace").write_bytes("".join(line + end for line in lines).encode(encoding))
        return path

    return write


def shared(one, other):
    """The length of their common prefix."""
    return sum(takewhile(bool, map(operator.eq, one, other)))


def sizes(trace):
    return [(request.arrival_s, request.input_tokens, request.output_tokens) for request in trace]


def test_times_and_lengths_are_scaled_and_the_earliest_are_taken(write):
    scales = {"slowdown": 2, "input_scale": 0.25, "output_scale": 0.5}
    assert sizes(read_trace(write(MOONCAKE))) == [(0, 512, 2), (0, 1100, 4), (1.5, 1300, 6)]
    assert sizes(read_trace(write(MOONCAKE), **scales)) == [(0, 128, 1), (0, 275, 2), (3, 325, 3)]
    assert sizes(read_trace(write(MOONCAKE[::-1]), limit=2)) == [(0, 512, 2), (0, 1100, 4)]
    assert sizes(read_trace(write(AZURE), "azure")) == [(0, 1200, 44), (1.75, 7, 1)]
    assert sizes(read_trace(write(AZURE), "azure", **scales)) == [(0, 300, 22), (3.5, 2, 1)]


@pytest.mark.parametrize("scale", [1 / 512, 0.013, 0.25, 1, 1.7])
def test_prompts_share_exactly_their_common_blocks(scale, write):
    generator, rows = random.Random(scale), []
    for time in range(30):
        ids = generator.choice([[], *(ids for _, ids in rows)])[: generator.randrange(1, 6)]
        ids += [time * 10 + n for n in range(generator.randrange(not ids, 3))]
        rows.append((len(ids) * 512 - generator.choice([0, 511, generator.randrange(512)]), ids))
    trace = read_trace(write(line(time, n, 1, ids) for time, (n, ids) in enumerate(rows)), input_scale=scale)
    prompts, block = [request.prompt(2**31).tolist() for request in trace], round(512 * scale)

    assert all(0 <= len(prompt) - n * block / 512 < 1 for prompt, (n, _) in zip(prompts, rows, strict=True))
    for (one, (_, its)), (other, (_, others)) in combinations(zip(prompts, rows, strict=True), 2):
        assert shared(one, other) == min(shared(its, others) * block, len(one), len(other))
    longest = [max(shared(p[:-1], q) for q in [[], *prompts[:i]]) for i, p in enumerate(prompts)]
    assert unbounded_hits(trace) == longest
    assert unbounded_hits(trace, page_size=16) == [hit - hit % 16 for hit in longest]


def test_what_has_no_id_is_not_shared_and_the_seed_changes_every_prompt(write):
    first, second = read_trace(write([line(0, 600, 1, [3])] * 2))
    assert shared(first.prompt(2**31), second.prompt(2**31)) == 512
    assert not shared(first.prompt(2**31), first.prompt(2**31, seed=-1))
    assert set(first.prompt(5)) == set(range(5))
    first, second = read_trace(write([HEADER, AZURE[1], AZURE[1]]), "azure")
    assert not shared(first.prompt(2**31), second.prompt(2**31))


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", " \n\n\t\n"])
@pytest.mark.parametrize(("format", "head", "rows"), [("mooncake", [], MOONCAKE), ("azure", AZURE[:1], AZURE[1:])])
def test_marks_line_ends_and_order_change_nothing(format, head, rows, end, write):
    clean = read_trace(write(head + rows), format)
    assert read_trace(write(head + rows[::-1], end, "utf-8-sig"), format) == clean


@pytest.mark.parametrize(
    "lines",
    [
        [HEADER, "2023-11-16T23:59:59.5Z,1.2E+03,44", "2023-11-17 01:00:01.250+01:00,7,0"],
        [HEADER, '2023/11/16 23:59:59.5,"1,200",44.0', ",,", "2023-11-17 00:00:01.25 UTC , 7 , 0,"],
        ["Trace, of 2023", HEADER.replace(",", ";"), "2023-11-16 23:59:59,5;1 200;44", AZURE[2].replace(",", ";")],
        [
            "n\tgenerated_tokens\tContext Tokens\tTimestamp",
            "0\t44\t1200\t20231116T000000",
            "1\t0\t7\t20231116T000001.75",
        ],
        [*AZURE[:2], "\ufeff" + HEADER, AZURE[2]],
    ],
)
def test_other_spellings_of_a_table(lines, write):
    assert sizes(read_trace(write(lines), "azure")) == [(0, 1200, 44), (1.75, 7, 1)]


@pytest.mark.parametrize(
    "times", [(0.25, 1500.25), ("20", "1520.0"), ("2024-01-01T00:00:00Z", "2024-01-01 00:00:01.5")]
)
def test_other_spellings_of_mooncakes_times(times, write):
    assert sizes(read_trace(write(line(time, 9.0, "2", [0]) for time in times))) == [(0, 9, 2), (1.5, 9, 2)]


@pytest.mark.parametrize(
    ("format", "bad", "said"),
    [
        ("mooncake", MOONCAKE[0][:-9], "truncated"),
        ("mooncake", '{"timestamp": 1}', "input_length"),
        ("mooncake", line(0, -1, 1, []), ">= 0"),
        ("mooncake", line(0, 1, 10**12, [1]), "output_length"),
        ("mooncake", line(0, 64, 1, [1, 2, 3, 4]), "4 hash_ids for 64 tokens"),
        ("mooncake", line("noon", 1, 1, [1]), "'noon'"),
        ("mooncake", line(1e300, 1, 1, [1]), "timestamp"),
        ("mooncake", '{"x": ' + "[" * 5000, "recursion"),
        ("mooncake", HEADER, "a JSON object on each line"),
        ("azure", "01/02/2024 10:00:00,5,5", "'01/02/2024 10:00:00' is not written like"),
        ("azure", "15:46.7,5,5", "not written like"),
        ("azure", "2024-01-02,1.000,5", "'1.000' is not a number of tokens"),
        ("azure", "2024-01-02,1,200,5", "4 cells"),
        ("azure", "2024-01-02,5", "2 cells"),
        ("azure", "2024-01-02,5,99999999999", "from 0 to 16777216"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_is_named_even_beyond_the_limit(format, bad, said, write):
    with pytest.raises(StartupError, match="line 5 of") as raised:
        read_trace(write([*(AZURE if format == "azure" else MOONCAKE), "", bad]), format, limit=1)
    assert said in str(raised.value)


def test_a_file_of_another_kind_is_named(write, tmp_path):
    with pytest.raises(StartupError, match="no request in Azure's format: CSV with the columns"):
        read_trace(write(MOONCAKE), "azure")
    with pytest.raises(StartupError, match=r"line 1 .* UTF-8"):
        read_trace(write(AZURE, encoding="utf-16"), "azure")
    with pytest.raises(StartupError, match="No such file"):
        read_trace(tmp_path / "missing")


def workload(path, **flags):
    options = BenchOptions(port=1, dataset_name="mooncake", dataset_path=str(path), **flags)
    return make_workload(options, load_words(None))


def test_requests_arrive_at_the_traces_times_however_slow_the_server_is(write):
    made, server = workload(write(MOONCAKE), mooncake_slowdown_factor=2), Scripted(lambda body: whole(*[9] * 6))
    run = server.in_virtual_time(lambda client: run_load(client, made.conversations, made.arrivals_s))
    assert [outcome.sent_s - run.began_s for outcome in run.outcomes] == pytest.approx([0, 0, 3])
    bodies = sorted(server.bodies, key=lambda body: body["max_tokens"])
    prompts = [body["prompt"].split() for body in bodies]
    assert ([*map(len, prompts)], [body["max_tokens"] for body in bodies]) == ([512, 1100, 1300], [2, 4, 6])
    assert (shared(*prompts[:2]), shared(*prompts[1:])) == (512, 1024)


def test_prompts_are_not_kept(write):
    path = write(line(time * 1000, 20_480, 1, list(range(time, time + 40))) for time in range(40))

    class Client:
        async def ask(self, history, output_tokens):
            return RequestOutcome(0.0, input_tokens=len(history[0]))

    tracemalloc.start()
    try:
        made = workload(path, mooncake_slowdown_factor=0)
        run = asyncio.run(run_load(Client(), made.conversations, made.arrivals_s))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < sum(outcome.input_tokens for outcome in run.outcomes) / 2


def test_the_summary_sets_the_hit_rate_beside_an_unbounded_caches(write, tmp_path, capsys):
    def script(body):
        length, asked = len(body["prompt"].split()), body["max_tokens"]
        if asked == 2 and server.bodies[1:]:
            return web.Response(status=400)
        cached = {"device": 100, "host": 200 * (asked == 6), "storage_backend": "file", "peer": None}
        sources = [event({"sglext": {"cached_tokens_details": cached}})] * body["return_cached_tokens_details"]
        return [token("a", "length"), *sources, usage(asked, length)]

    flags = ["--dataset-name=mooncake", f"--dataset-path={write(MOONCAKE)}", "--mooncake-slowdown-factor=0"]
    with (server := Scripted(script)).listening() as url:
        assert main([f"--base-url={url}", *flags, "--use-trace-timestamps", f"--output-file={tmp_path}/out"]) == 1
    results, printed = json.loads((tmp_path / "out").read_text()), capsys.readouterr().out
    assert (results["cache_hit_rate"], results["unbounded_cache_hit_rate"]) == (400 / 2400, 1024 / 2400)
    assert results["cached_tokens_by_source"] == {"device": 200, "host": 200}
    assert "16.7% of input tokens; an unbounded cache would get 42.7%" in printed
    assert "device 200, host 200" in printed


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--dataset-name=azure"], "needs --dataset-path"),
        (["--dataset-path=x"], "need --dataset-name mooncake or azure"),
        (["--trace-input-scale=0.5"], "need --dataset-name"),
        (["--dataset-name=azure", "--dataset-path=x", "--request-rate=2"], "give --trace-slowdown-factor"),
        (["--dataset-name=azure", "--dataset-path=x", "--num-turns=2"], "leave out --num-turns"),
        (["--dataset-name=azure", "--dataset-path=x", "--trace-slowdown-factor=inf"], "at most"),
        (["--dataset-name=azure", "--dataset-path=."], "Is a directory"),
    ],
)
def test_flags_that_cannot_work_are_refused_before_anything_is_sent(flags, said, capsys):
    with (server := Scripted(None)).listening() as url:
        assert main([f"--base-url={url}", *flags]) == 2
    assert said in capsys.readouterr().err
    assert not server.requests

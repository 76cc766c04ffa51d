"""The benchmarks run, and what they count is right. How long anything takes is not tested."""

import asyncio
import json
import signal
import subprocess
import sys

import psutil
import pytest

from baton.server.serve import READY_PREFIX
from benchmark import ROOT
from benchmark.chaos.record import Stream
from benchmark.chaos.reference import check
from benchmark.cpu.timing import from_arrivals
from benchmark.offline.standard import mixed_requests
from support.servers import is_alive, wait_until


def command(name, *flags):
    return [sys.executable, "-m", f"benchmark.{name}", *map(str, flags)]


@pytest.mark.stage("integration")
def test_the_tiny_load_is_timed_with_and_without_hashing(tmp_path):
    subprocess.run(
        command("loading", "--tiny", "--repeats", 1, "--json", tmp_path / "results.json"), cwd=ROOT, check=True
    )
    steps = json.loads((tmp_path / "results.json").read_text())["steps"]
    assert [step["step"] for step in steps if step["wall_s"] > 0] == ["read", "load", "load and hash"]


@pytest.mark.stage("integration")
def test_workers_of_one_node_and_of_many_are_kept_full_through_hand_offs(tmp_path):
    flags = "--ranks", 8, 40, "--steps", 60, "--step-ms", 30, "--json", tmp_path / "results.json"
    subprocess.run(command("scale", *flags), cwd=ROOT, check=True)
    results = json.loads((tmp_path / "results.json").read_text())
    assert [row["ranks"] for row in results["steps"]] == [row["ranks"] for row in results["placement"]] == [8, 40]
    for row in results["steps"]:
        assert 100 < row["streams_per_rank"] <= 132 and row["handoffs_per_step"] > 0.05 * row["ranks"]


@pytest.mark.stage("integration")
def test_balanced_experts_meet_the_target_wherever_a_placement_can(tmp_path):
    subprocess.run(command("experts", "--tiny", "--json", tmp_path / "results.json"), cwd=ROOT, check=True)
    rows = json.loads((tmp_path / "results.json").read_text())["synthetic"]
    assert {row["ranks"] for row in rows} == {32, 64, 72, 144}
    for row in rows:
        assert row["bound"] <= row["after"] <= max(1.15, 1.05 * row["bound"]) < row["before"]


@pytest.mark.stage("integration")
def test_the_tiny_offline_run_reports_every_part(tmp_path):
    peer, output = tmp_path / "peer.json", tmp_path / "results.json"
    peer.write_text('A line of its log\n{"prefill_128_ms": 10.0, "offline_tok_s": 100.0}\n')
    flags = "--shape", "tiny", "--rounds", 2, "--peer", peer, "--json", output
    subprocess.run(command("offline", *flags, "--device", "cpu", "--page-size", 8), cwd=ROOT, check=True)
    results = json.loads(output.read_text())

    rows = {row["workload"]: row for row in results["standard"]["rows"]}
    decodes = [f"decode_bs{batch}_ms" for batch in (1, 32, 128)]
    prefills = [f"prefill_{tokens}_ms" for tokens in (128, 512, 1024, 8192)]
    assert list(rows) == ["start_s", *prefills, *decodes, "offline_tok_s"]
    assert rows["prefill_128_ms"]["speed_over_peer"] == pytest.approx(10 / rows["prefill_128_ms"]["baton"])
    assert rows["offline_tok_s"]["speed_over_peer"] == pytest.approx(rows["offline_tok_s"]["baton"] / 100)
    assert results["standard"]["settings"]["page_size"] == 8
    assert [row["requests"] for row in results["memory"]["rows"]] == [0, 16, 32]


@pytest.mark.stage("integration")
def test_the_tiny_cpu_run_compares_with_the_fastest_peer(tmp_path):
    flags = "--tiny", "--repeats", 1, "--llama-cpp", stand_in_for_llama_cpp(tmp_path), "--json", tmp_path / "out.json"
    subprocess.run(command("cpu", *flags), cwd=ROOT, check=True)
    rows = {row["workload"]: row for row in json.loads((tmp_path / "out.json").read_text())["rows"]}
    one, many, long, streams = (rows[f"{name}, s"] for name in ("one", "sixteen", "long", "streams"))
    assert [row["equal_replies"] for row in (one, many, long, streams)] == ["1 of 1", "16 of 16", "1 of 1", "8 of 8"]
    assert many["over_fastest_peer"] == pytest.approx(1e-9 / many["baton"], abs=0)
    assert one["over_fastest_peer"] == pytest.approx(one["transformers"] / one["baton"])
    assert "long, step in ms" not in rows and all(row["share_of_floor"] > 0 for row in rows.values())


@pytest.mark.stage("integration")
def test_the_tiny_int4_run_compares_with_plain_weights(tmp_path):
    flags = "--tiny", "--repeats", 1, "--requests", 1, "--json", tmp_path / "out.json"
    subprocess.run(command("cpu.int4", *flags), cwd=ROOT, check=True)
    (plain, int4), (row,) = json.loads((tmp_path / "out.json").read_text()).values()
    assert int4["linear_mib"] < plain["linear_mib"] / 3
    assert row["step_speedup"] == pytest.approx(row["plain_step_ms"] / row["int4_step_ms"])


def test_a_decode_step_is_timed_only_while_every_request_decodes():
    timing = from_arrivals([[1, 5, 9, 10, 11], [9, 10, 11, 11.5, 12]], [[0] * 5] * 2, 5)
    assert (timing.total_s, timing.step_s) == (12, 1)


def stand_in_for_llama_cpp(folder):
    """It is the fastest peer for 16 requests, and the slowest for any other number."""
    program = folder / "llama-batched-bench"
    choice = 'case "$*" in *"-npl 16 "*) t=1e-9;; *) t=1e9;; esac'
    program.write_text(f"""#!/bin/sh\n{choice}\necho '{{"t": '$t', "t_tg": '$t', "speed_tg": -nan}}'\n""")
    program.chmod(0o755)
    return folder


@pytest.mark.stage("integration")
@pytest.mark.timeout(600)
def test_only_a_pair_moves_bytes_and_the_cache_of_decode_saves_some(tmp_path):
    output = tmp_path / "results.json"
    subprocess.run(
        command("disaggregation", "--tiny", "--parts", "streams", "cache", "migration", "--json", output),
        cwd=ROOT,
        check=True,
    )
    results = json.loads(output.read_text())

    # A prompt's last token is computed by decode.
    token_mib = 2 * 3 * 2 * 32 * 4 / 2**20
    pair, *ordinary = results["streams"]["rows"]
    assert pair["moved_mib"] >= 8 * 63 * token_mib
    assert [row["moved_mib"] for row in ordinary] == [0, 0]
    off, on, only_openings = (row["moved_mib"] / token_mib for row in results["cache"]["rows"])
    assert off > 5 * 2 * 47 > on > only_openings >= 2 * 47
    migrated, failed_over = (row["computed_for_a_stream"] for row in results["migration"]["rows"])
    assert migrated == 1 and failed_over > 64


def test_the_mixed_workload_has_the_standard_lengths():
    prompts, new_tokens = mixed_requests(vocab_size=1024)
    assert (len(prompts), sum(map(len, prompts)), sum(new_tokens)) == (256, 142_827, 133_966)


@pytest.mark.parametrize(
    ("tokens", "logprobs", "wrong_tokens", "near_ties"),
    [
        ([0, 2], [-1.0, -1.0], 0, 0),
        ([1, 2], [-1.0001, -1.0], 0, 1),
        ([0, 3], [-1.0, -1.1], 1, 0),
        ([1, 3], [-1.0001, -1.1], 1, 1),
        ([0, 2], [-1.0, -1.01], 1, 0),
    ],
)
def test_chaos_tells_a_near_tie_from_a_wrong_token(tokens, logprobs, wrong_tokens, near_ties):
    steps = [{0: -1.0, 1: -1.0001}, {2: -1.0, 3: -1.1}]

    async def replay(body):
        bias = body["sampling_params"]["logit_bias"]
        chosen = [max(step, key=lambda token: step[token] + bias.get(token, 0)) for step in steps]
        return chosen, [step[token] for step, token in zip(steps, chosen, strict=True)]

    stream = Stream({"sampling_params": {}}, 0, [], tokens, logprobs)
    diff = asyncio.run(check(stream, replay))
    assert (diff.wrong_tokens, diff.near_ties) == (wrong_tokens, near_ties)


@pytest.mark.stage("integration")
@pytest.mark.timeout(600)
def test_a_short_chaos_run_loses_nothing(tmp_path):
    output, picture = tmp_path / "results.json", tmp_path / "run.png"
    flags = "--seconds", 1, "--interval", 2, "--min-faults", 10, "--json", output, "--plot", picture
    status = subprocess.run(command("chaos", *flags), cwd=ROOT).returncode
    results = json.loads(output.read_text())
    figures = results["figures"]

    assert results["errors"] == []
    assert [figures[name] for name in ("failed_requests", "wrong_tokens", "blocks_held", "requests_held")] == [0] * 4
    assert (figures["faults"], figures["role_changes"], figures["versions"]) == (10 + 4, 4, 2) and figures["migrations"]
    assert min(figures[name] for name in ("handed_off_requests", "streams_hit", "resumes", "fallbacks")) > 0
    assert status == bool(results["misses"])  # a busy host may miss the limit on stalls
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.stage("integration")
def test_chaos_leaves_nothing_behind_if_interrupted_while_a_worker_is_frozen():
    run = psutil.Popen(command("chaos", "--interval", 2), cwd=ROOT)
    try:
        wait_until(lambda: any(is_frozen(child) for child in run.children()), 240, "a frozen worker")
        family = run.children(recursive=True)
    finally:
        run.send_signal(signal.SIGINT)
    assert run.wait(60) == 130
    wait_until(lambda: not any(map(is_alive, family)))


def is_frozen(process):
    try:
        return process.status() == psutil.STATUS_STOPPED
    except psutil.NoSuchProcess:
        return False


@pytest.mark.stage("integration")
def test_the_largest_requests_are_served_under_the_cap(tmp_path):
    flags = "--parts", "pairs", "--only", "context + n", "--json", tmp_path / "results.json"
    subprocess.run(command("limits", *flags), cwd=ROOT, check=True)
    rows = json.loads((tmp_path / "results.json").read_text())["requests"]["rows"]
    assert [(row["limits"], row["refusal"]) for row in rows] == [("context + n", ""), ("context + names", "")]
    assert all(0 < row["peak MiB"] < 1024 for row in rows)


@pytest.mark.stage("integration")
def test_start_up_is_timed_for_both_checkouts_and_the_floor(tmp_path):
    other, output = tmp_path / "other" / "python", tmp_path / "results.json"
    other.mkdir(parents=True)
    (other / "launch_server.py").write_text(f"import time; print({READY_PREFIX!r}, flush=True); time.sleep(60)")
    flags = "--tp", 1, "--repeats", 1, "--other", other.parent, "--json", output
    subprocess.run(command("startup", *flags), cwd=ROOT, check=True)
    floor, this, stand_in = json.loads(output.read_text())["rows"]
    assert (floor["processes"], stand_in["processes"]) == (1, 1) and this["processes"] >= 3
    assert this["pss_mib"] > floor["pss_mib"] > stand_in["pss_mib"] > 0


def results_of(name, folder, *flags):
    subprocess.run(command(name, *flags, "--json", folder / "results.json"), cwd=ROOT, check=True)
    return json.loads((folder / "results.json").read_text())


@pytest.mark.stage("integration")
def test_chats_over_small_pools_compute_nothing_again_with_tiers(tmp_path):
    results = results_of("fleet_cache", tmp_path, "--tiny")
    none, *tiered = results["chats"]["rows"]
    assert none["computed_again_a_turn"] > 10 and none["from_host"] == 0
    assert all(row["from_host"] for row in tiered)
    assert [bool(row["tokens_on_host"]) for row in results["overhead"]["rows"]] == [False, True, True]


@pytest.mark.stage("integration")
def test_a_simulated_fleet_gets_nearly_every_hit_only_with_tiers_and_peers(tmp_path):
    chats = [
        (turn * 10_000 + chat * 100, [chat * 10 + block for block in range(turn + 4)])
        for turn in range(3)
        for chat in range(64)
    ]
    lines = [
        {"timestamp": ms, "input_length": 512 * len(ids), "output_length": 4, "hash_ids": ids} for ms, ids in chats
    ]
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    results = results_of(
        "fleet_cache", tmp_path, "--trace", trace, "--pool-tokens", 8192, "--plot", tmp_path / "plot.png"
    )
    device, _, tiered, apart = (row["of_unbounded"] for row in results["trace"]["rows"])
    assert device < 0.5 and min(tiered, apart) > 0.95 and (tmp_path / "plot.png").exists()


@pytest.mark.stage("integration")
def test_balanced_roles_serve_a_swinging_day_at_a_higher_rate_than_any_fixed_split(tmp_path):
    flags = "--workers", 4, "--requests", 600, "--scale", 32, "--plot", tmp_path / "plot.png"
    fixed, _, _, balanced = results_of("balance", tmp_path, *flags)["swinging day"]["rows"]
    assert balanced["requests_per_s"] > fixed["requests_per_s"] and min(balanced["met"], fixed["met"]) >= 0.95
    assert balanced["role_changes"] and balanced["spilled"] and (tmp_path / "plot.png").exists()


@pytest.mark.stage("integration")
def test_real_workers_are_compared_fixed_ordinary_and_balanced(tmp_path):
    rows = results_of("balance", tmp_path, "--served", "--tiny")["rows"]
    assert [sum(row[kind] for kind in ("met", "late", "slow", "refused")) for row in rows] == pytest.approx([1] * 3)
    assert [bool(row["spilled_prompts"]) for row in rows] == [False, False, True]

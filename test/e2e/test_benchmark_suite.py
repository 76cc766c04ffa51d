"""`python -m benchmark.suite --tiny` runs, and what its parts count is right. How long anything takes is not tested."""

import json
import subprocess
import sys

import pytest

from benchmark import ROOT
from benchmark.suite.parts import all_parts

pytestmark = pytest.mark.stage("integration")

QUICK_PARTS = ["llama-3.1-8b", "gaps", "start", "deepseek-step", "deepseek-attention", "handoff", "delta-net"]
OTHER_PARTS = ["qwen3-0.6b", "fp8", "moe", "transfer", "speculation", "tests-others"]


@pytest.fixture
def suite(tmp_path):
    def run(*flags):
        output = tmp_path / "results.json"
        command = [sys.executable, "-m", "benchmark.suite", "--tiny", "--json", output, *flags]
        status = subprocess.run(command, cwd=ROOT).returncode
        return status, json.loads(output.read_text())

    return run


def measured(results, words):
    (target,) = [target for target in results["targets"] if words in target["work"]]
    return target["measured"]


def test_the_suite_gathers_parts_and_a_peer_over_several_runs(suite, tmp_path):
    status, results = suite("--timeout=0", "--parts", "fp8", "start")
    assert (status, [part["status"] for part in results["parts"].values()]) == (1, ["failed", "failed"])
    assert suite("--parts", *QUICK_PARTS)[0] == 0
    (tmp_path / "peer.json").write_text('A line of its log\n{"start_s": 20, "prefill_128_ms": 10.0}\n')
    status, results = suite("--parts", "--peer", f"llama-3.1-8b={tmp_path / 'peer.json'}")
    assert (status, results["parts"].pop("fp8")["status"]) == (0, "failed")
    parts = {name: part["results"] for name, part in results["parts"].items()}

    assert {target["verdict"] for target in results["targets"]} == {"unmeasured"}
    ours = {row["workload"]: row["baton"] for row in parts["llama-3.1-8b"]["standard"]["rows"]}
    assert measured(results, "Prefill of 128") == pytest.approx(10 / ours["prefill_128_ms"])
    assert measured(results, "warm caches") == pytest.approx(parts["start"]["start"]["warm"]["seconds"] / 20)
    assert 0 < measured(results, "GPU idle") < 1

    token_bytes = 2 * 3 * 2 * 32 * 4
    assert [row["moved_mib"] * 2**20 for row in parts["handoff"]["handoff"]["rows"]] == [0, 1024 * token_bytes]

    one, four = parts["deepseek-step"]["step"]
    expert_bytes, context_bytes = 3 * (128 * 128 + 4), 32 * (64 + 64) * 2
    chosen = 2 + 1  # the shared expert is one of them
    more_bytes = (four["experts_touched"] - chosen) * expert_bytes + 3 * context_bytes
    assert (one["experts_touched"], four["read_bytes"] - one["read_bytes"]) == (chosen, 2 * more_bytes)

    for row in (delta_net := parts["delta-net"])["decode"]:  # the state, once read and once written
        moved_bytes = row["share_of_copy"] * delta_net["copy_gb_per_s"] * row["baton_us"] * 1e3
        assert moved_bytes == pytest.approx(2 * row["batch"] * 2 * 16 * 16 * 4)


def test_the_parts_hold_the_whole_stage_but_for_the_sanitizer():
    def collected(*arguments):
        command = [sys.executable, "-m", "pytest", *arguments, "--collect-only", "--verbosity=-1"]
        lines = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
        return [line for line in lines.splitlines() if line.startswith("test/") and "::" in line]

    parts = all_parts(is_tiny=False)
    commands = [part.arguments[1:] for name, part in parts.items() if name.startswith("tests-")]
    held = [test for words in commands for test in collected(*(w for w in words if not w.startswith("--jobs")))]
    assert sorted(held) == sorted(test for test in collected("--stage=1-gpu") if "sanitizer" not in test) != []


@pytest.mark.timeout(900)
def test_the_other_parts(suite):
    status, results = suite("--parts", *OTHER_PARTS)
    assert status == 0
    plain, fp8 = results["parts"]["fp8"]["results"]["fp8"]["rows"]
    assert (plain["quantization"], fp8["quantization"], fp8["kv_cache_dtype"]) == (None, "fp8", "fp8_e4m3")
    assert measured(results, "FP8 weights") == pytest.approx(fp8["offline_tok_s"] / plain["offline_tok_s"])
    assert measured(results, "Block-scaled") == results["parts"]["moe"]["results"]["linear"][-1]["speedup"]
    assert results["parts"]["tests-others"]["results"]["passed"]

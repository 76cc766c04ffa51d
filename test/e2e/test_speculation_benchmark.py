"""The benchmark of speculation runs, and what it counts is right. How long anything takes is not tested."""

import json
import subprocess
import sys

import pytest

from benchmark import ROOT

COMMAND = sys.executable, "-m", "benchmark.speculation"


@pytest.mark.stage("integration")
@pytest.mark.timeout(1200)
def test_the_tiny_run_reports_every_part(tmp_path):
    subprocess.run([*COMMAND, "--tiny", "--device", "cpu", "--json", tmp_path / "out.json"], cwd=ROOT, check=True)
    results = json.loads((tmp_path / "out.json").read_text())

    speeds = {(row["drafting"], row["batch"]): row for row in results["speed"]["rows"]}
    assert len(speeds) == 12
    assert all(row["equal_replies"] == row["replies"] >= 2 for row in speeds.values())
    for batch in (1, 16):
        assert speeds["none", batch]["accept_length"] is None
        assert speeds["standalone, fixed", batch]["accept_length"] >= 3.5  # it drafts for itself, up to the last token
        assert (speeds["useless draft, adaptive", batch]["accept_length"] or 1) < 1.5

    kept = {(row["head_on"], row["prompt_tokens"]): row["of_both_sides"] for row in results["handoff"]["rows"]}
    assert all(kept["decode only", tokens] > 0.2 + kept["decode only, no tail", tokens] for tokens in (64, 160))
    steps = ["plain", "verify, ngram", "verify and draft, eagle3", "verify and draft, dflash"]
    assert [row["step"] for row in results["costs"]["steps"]] == steps
    assert [row["output"] for row in results["costs"]["grammar"]] == ["free", "json schema"]


@pytest.mark.stage("integration")
def test_the_diffusion_benchmark_counts_the_passes(tmp_path):
    options = "--shape", "tiny", "--blocks", "4", "--batches", "1", "--device", "cpu", "--json", tmp_path / "out.json"
    subprocess.run([sys.executable, "-m", "benchmark.diffusion", *options], cwd=ROOT, check=True)
    (run,) = json.loads((tmp_path / "out.json").read_text())["runs"]
    passes = {row["decoding"]: row["passes_per_token"] for row in run["tokens"]}
    assert passes == pytest.approx({"plain": 1, "most passes": 5 / 4, "fewest passes": 2 / 4}, abs=0.07)
    assert len(run["steps"]) == 3

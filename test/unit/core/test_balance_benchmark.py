"""The clock of this benchmark is simulated, so its figures are the same on any machine."""

import json
import subprocess
import sys

import pytest

from benchmark import ROOT

COMMAND = sys.executable, "-m", "benchmark.dp_balance"


@pytest.mark.stage("integration")
def test_a_busy_worker_loses_at_most_a_third_of_what_round_robin_does(tmp_path):
    flags = "--runs", "1", "--loads", "1", "--json", tmp_path / "results.json"
    subprocess.run([*COMMAND, *flags], cwd=ROOT, check=True)
    results = json.loads((tmp_path / "results.json").read_text())

    baseline, ours, *reference = results["rows"]
    assert baseline["prompts"] == ours["prompts"] == 2000 and baseline["tokens"] == ours["tokens"]
    assert [(row["prompts"], row["tokens"]) for row in reference] == [(100, 100 * 399)] * 2
    assert results["ratios"][0]["lost_s"] == pytest.approx(ours["lost_s"] / baseline["lost_s"])
    assert ours["lost_s"] <= baseline["lost_s"] / 3
    for ratios in results["ratios"]:
        assert ratios["tokens_per_s"] > 0.99 and max(ratios["ttft_mean_ms"], ratios["ttft_p99_ms"]) < 1.01

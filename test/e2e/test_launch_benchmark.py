"""The benchmark runs, and sees the layers of real steps. How long they take is not tested."""

import json
import subprocess
import sys

import pytest

from benchmark import ROOT

COMMAND = sys.executable, "-m", "benchmark.launch_thread"


@pytest.mark.stage("integration")
def test_every_layer_of_every_prompt_is_timed_with_hand_offs_and_without(tmp_path):
    flags = "--rounds", "2", "--seconds", "0.2", "--device", "cpu", "--json", tmp_path / "results.json"
    subprocess.run([*COMMAND, *flags], cwd=ROOT, check=True)
    results = json.loads((tmp_path / "results.json").read_text())

    without, streaming, *halves = results["rows"]
    for row in (without, streaming):
        prompts, rest = divmod(row["layers"], 4 * 61)
        assert prompts >= 2 * 3 and not rest
    assert sum(half["layers"] for half in halves) == without["layers"]
    assert results["p99_ratio"] == pytest.approx(streaming["p99_us"] / without["p99_us"])

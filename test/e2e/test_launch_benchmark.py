"""The benchmark runs, and sees the layers of real steps. How long they take is not tested."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmark" / "launch_thread.py"


@pytest.mark.stage("integration")
def test_every_layer_of_every_prompt_is_timed_with_hand_offs_and_without(tmp_path):
    flags = "--rounds", "2", "--seconds", "0.2", "--device", "cpu", "--json", tmp_path / "results.json"
    subprocess.run([sys.executable, SCRIPT, *flags], check=True)
    results = json.loads((tmp_path / "results.json").read_text())

    without, streaming, *halves = results["rows"]
    for row in (without, streaming):
        prompts, rest = divmod(row["layers"], 4 * 61)
        assert prompts >= 2 * 3 and not rest
    assert sum(half["layers"] for half in halves) == without["layers"]
    assert results["p99_ratio"] == pytest.approx(streaming["p99_us"] / without["p99_us"])

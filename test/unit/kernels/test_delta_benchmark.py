import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[3] / "benchmark" / "delta_net.py"


def test_the_benchmark_counts_the_state_once_read_and_once_written(tmp_path):
    path = tmp_path / "results.json"
    printed = subprocess.check_output([sys.executable, SCRIPT, "--tiny", "--json", path], text=True)
    results = json.loads(path.read_text())

    assert [row["batch"] for row in results["decode"]] == [1, 2, 4]
    for row in results["decode"]:
        moved_bytes = row["share_of_copy"] * results["copy_gb_per_s"] * row["baton_us"] * 1e3
        assert moved_bytes == pytest.approx(2 * row["batch"] * 2 * 16 * 16 * 4)
    assert results["prefill"][0]["sequences"] in printed

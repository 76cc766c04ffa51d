import json
import subprocess
import sys

import pytest

from benchmark import ROOT

COMMAND = sys.executable, "-m", "benchmark.transfer"


@pytest.mark.stage("integration")
def test_the_benchmark_measures_what_is_available_and_names_the_rest(tmp_path):
    output = tmp_path / "results.json"
    flags = ["--backends", "cuda_ipc", "tcp", "--pages", "4", "--repeats", "2", "--json", output]
    subprocess.run([*COMMAND, *flags], cwd=ROOT, check=True)
    report = json.loads(output.read_text())
    assert [result["backend"] for result in report["results"]] == ["tcp"]
    assert "CUDA" in report["unavailable"]["cuda_ipc"]


@pytest.mark.stage("integration")
def test_the_links_benchmark_counts_what_a_rank_holds(tmp_path):
    output = tmp_path / "results.json"
    subprocess.run([sys.executable, "-m", "benchmark.links", "--dp-ranks", "3", "--json", output], cwd=ROOT, check=True)
    report = json.loads(output.read_text())
    assert [report[moment]["connections"] for moment in ("linked", "reading from all at once")] == [1, 3]

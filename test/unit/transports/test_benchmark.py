import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[3] / "benchmark" / "transfer.py"


@pytest.mark.stage("integration")
def test_the_benchmark_measures_what_is_available_and_names_the_rest(tmp_path):
    output = tmp_path / "results.json"
    flags = ["--backends", "cuda_ipc", "tcp", "--pages", "4", "--repeats", "2", "--json", output]
    subprocess.run([sys.executable, SCRIPT, *flags], check=True)
    report = json.loads(output.read_text())
    assert [result["backend"] for result in report["results"]] == ["tcp"]
    assert "CUDA" in report["unavailable"]["cuda_ipc"]

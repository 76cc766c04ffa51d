"""The arithmetic in the MoE benchmark's report."""

import json
import subprocess
import sys

import pytest

from benchmark import ROOT

COMMAND = sys.executable, "-m", "benchmark.kernels.moe"


@pytest.mark.stage("integration")
def test_the_floor_counts_only_the_experts_touched(tmp_path):
    output = tmp_path / "results.json"
    subprocess.run([*COMMAND, "--tiny", "--json", output], cwd=ROOT, check=True)
    report = json.loads(output.read_text())

    assert [row["experts_touched"] for row in report["experts"]] == [2, 4, 2, 4]
    for row in report["experts"]:
        floor_bytes = row["share_of_floor"] * row["experts_us"] * report["copy_gb_per_s"] * 1e3
        matrix_bytes = {"bf16": 2 * 128 * 128, "fp8": 128 * 128 + 4}[row["weights"]]
        assert floor_bytes == pytest.approx(row["experts_touched"] * 3 * matrix_bytes)
    assert [row["tokens"] for row in report["linear"]] == [1, 64]
    for row in report["linear"]:
        assert row["cublas_fp8_us"] is None and row["speedup"] == pytest.approx(row["bf16_us"] / row["own_fp8_us"])

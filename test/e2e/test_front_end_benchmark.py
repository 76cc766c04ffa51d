"""The front end's benchmark runs, and what it counts is right. How long anything takes is not tested."""

import json
import subprocess
import sys

import pytest

from benchmark import ROOT
from benchmark.front_end.__main__ import growth
from benchmark.front_end.runs import Cost


@pytest.mark.stage("integration")
def test_a_tiny_run_reports_every_server_and_every_growth(tmp_path):
    command = [sys.executable, "-m", "benchmark.front_end", "--tiny", "--json", tmp_path / "out"]
    subprocess.run(command, cwd=ROOT, check=True)
    results = json.loads((tmp_path / "out").read_text())
    assert {row["server"]: row["tokens"] for row in results["rate"]} == {"bare ASGI": 6, "front end": 6, "gateway": 6}
    assert all(0 < row["events_per_s"] <= row["tokens_per_s"] for row in results["rate"])
    assert [row["tokens"] for row in results["apis"]] == [6, 6, 6]
    assert [(row["front_ends"], row["tokens"]) for row in results["scaling"]] == [(1, 6), (2, 6), (4, 6)] * 2
    sizes = [(row["streams"], row["prompt_tokens"], row["reply_tokens"]) for row in results["growth"]]
    assert sizes == [(2, 40, 3), (20, 40, 3), (2, 400, 3), (2, 40, 30)] * 2


@pytest.mark.parametrize(("cpu_s", "mib", "is_linear"), [(5, 50, True), (50, 50, False), (5, 500, False)])
def test_it_tells_linear_growth_from_worse(cpu_s, mib, is_linear):
    usual, grown = Cost(1, 1, 0.25, 0.25, 1, 5), Cost(1, 1, 0, cpu_s, 1, mib)
    assert growth(usual, grown)["is_linear"] == is_linear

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

    lengths = {(row["head_on"], row["reply_tokens"]): row["accept_length"] for row in results["handoff"]["rows"]}
    assert all(lengths["both sides", tokens] > 0.5 + lengths["decode only", tokens] for tokens in (8, 64))
    assert [row["step"] for row in results["costs"]["steps"]] == ["plain", "verify, ngram", "verify and draft, eagle3"]
    assert [row["output"] for row in results["costs"]["grammar"]] == ["free", "json schema"]

import json
import os
import subprocess
import sys

import pytest

from unit.parallel.rank_pool import DOUBLES, TESTS


@pytest.mark.stage("integration")
def test_both_dispatchers_are_credited_with_the_same_bytes(tmp_path):
    output = tmp_path / "results.json"
    command = [sys.executable, "-m", "benchmark.kernels.dispatch", "--tiny", "--backends", "none", "deepep"]
    environment = {**os.environ, "PYTHONPATH": str(DOUBLES), "DEEP_EP_DOUBLE_HIDDEN_SIZES": "128"}
    subprocess.run([*command, "--json", output], cwd=TESTS.parent, env=environment, check=True)
    rows = json.loads(output.read_text())["dispatch"]

    assert [row["dispatcher"] for row in rows] == ["all-to-all", "deepep normal", "all-to-all", "deepep low_latency"]
    assert 1 < rows[0]["ranks_per_token"] == rows[1]["ranks_per_token"] < 2
    for row in rows:
        copies = row["tokens"] * row["ranks_per_token"]
        assert row["dispatch_us"] * row["dispatch_gb_per_s"] * 1e3 == pytest.approx(copies * (128 + 4))
        assert row["combine_us"] * row["combine_gb_per_s"] * 1e3 == pytest.approx(copies * 256)

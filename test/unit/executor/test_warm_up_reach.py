"""The warm-up and the start-up check reach what serving does, at published sizes."""

import json
import subprocess
import sys

import pytest

from support.stages import require
from unit.kernels.compiling import ROOT, environment

pytestmark = pytest.mark.stage("integration")


@pytest.fixture(scope="module")
def reach():
    require("triton")
    command = [sys.executable, "-m", "unit.executor.warm_up_reach"]
    return json.loads(subprocess.check_output(command, env=environment(), cwd=ROOT / "test"))


def test_a_prompt_beside_idle_ranks_compiles_nothing(reach):
    assert reach["late"] == {"deepep": [], "hybrid": []}


def test_the_check_has_long_chunks_beside_another_prompt_and_after_a_cached_one(reach):
    """Only such steps go to FlashInfer's delta rule."""
    long = [(start, len(step)) for step in reach["trial"] for start, length in step if length >= 2048]
    assert any(start for start, _ in long) and any(spans > 1 for _, spans in long)

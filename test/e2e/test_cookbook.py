"""Dry runs of the commands in SGLang's cookbook, which come from its wheel."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmark.cookbook import outcomes
from support.commands import ROOT
from support.stages import missing

pytestmark = pytest.mark.stage("integration")
VERSION = "1.0.1"


@pytest.fixture(scope="module")
def found():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / f"baton-tests/sglang-{VERSION}"
    if not any(cache.glob("*.whl")):
        command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "--dest", cache]
        if (result := subprocess.run([*command, f"sglang=={VERSION}"], capture_output=True, text=True)).returncode:
            missing(f"cannot download SGLang's wheel: {result.stderr[-2000:]}")
    return list(outcomes(next(cache.glob("*.whl"))))


def test_every_refusal_names_what_baton_lacks(found):
    problems = {problem for outcome in found for problem in outcome.problems}
    with_reason = re.compile(r"--.*(is not supported|cannot be '.*'): .*Baton")
    assert problems and not {problem for problem in problems if not with_reason.match(problem)}


def test_the_manual_has_the_current_counts(found):
    page = (ROOT / "docs/migrating.md").read_text()
    for group in (found, [outcome for outcome in found if outcome.is_supported]):
        assert f"| {len(group)} | {sum(not outcome.problems for outcome in group)} |" in page

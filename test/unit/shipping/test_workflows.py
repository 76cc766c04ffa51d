"""The workflows of GitHub Actions."""

import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml

from support.commands import ROOT
from support.stages import STAGES, missing

CHAIN, STAGE = (yaml.safe_load((ROOT / f".github/workflows/{name}.yml").read_text()) for name in ("chain", "stage"))
SCRIPTS = [step["run"] for step in STAGE["jobs"]["test"]["steps"] if "run" in step]


def test_every_stage_waits_for_the_one_before_and_can_run_alone():
    jobs = CHAIN["jobs"]
    assert tuple(job["with"]["stage"] for job in jobs.values()) == STAGES
    assert [job.get("needs") for job in jobs.values()] == [None, *jobs][:-1]
    assert tuple(STAGE[True]["workflow_dispatch"]["inputs"]["stage"]["options"]) == STAGES  # YAML reads `on` as true


@pytest.mark.parametrize(
    ("shard", "file", "arguments"),
    [
        ("1/1", "", ["--shard=1/1", "--junit=build/junit.xml"]),
        ("1/2 -x", "test/gpu/test_ranks.py", ["--shard=1/2 -x", "--junit=build/junit.xml", "test/gpu/test_ranks.py"]),
        ("1/1", "test/a.py; echo b.py", None),
        ("1/1", "--basetemp=a.py", None),
        ("1/1", "test/../a.py", None),
    ],
)
def test_inputs_stay_single_arguments(tmp_path, shard, file, arguments):
    assert not any("${{" in script for script in SCRIPTS)
    (tmp_path / ".ci").mkdir()
    (tmp_path / ".ci/run").write_text("#!/bin/sh\nprintf '%s\\n' \"$@\"\n")
    (tmp_path / ".ci/run").chmod(0o755)
    env = os.environ | {"STAGE": "2-gpu", "SHARD": shard, "FILE": file}
    result = subprocess.run(["bash", "-e", "-c", SCRIPTS[0]], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (result.returncode, result.stdout.splitlines()) == ((0, ["2-gpu", *arguments]) if arguments else (2, []))


def test_the_scheduled_install_names_a_real_test_and_real_extras():
    workflow = yaml.safe_load((ROOT / ".github/workflows/install.yml").read_text())
    assert workflow[True]["schedule"]
    serve, resolve = (step["run"] for step in workflow["jobs"]["install"]["steps"] if "run" in step)
    _, stage, file = serve.split()
    assert f'pytest.mark.stage("{stage}")' in (ROOT / file).read_text()
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(re.search(r"\[(.+)\]", resolve)[1].split(",")) <= extras.keys()  # pip only warns of an unknown one


def actionlint():
    prefix = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "baton-tests/actionlint"
    if found := shutil.which("actionlint") or shutil.which(prefix / "bin/actionlint"):
        return found
    if not shutil.which("micromamba"):
        missing("needs actionlint, or micromamba to fetch it from conda-forge")
    subprocess.run(["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", "actionlint"], check=True)
    return prefix / "bin/actionlint"


@pytest.mark.stage("integration")
def test_they_pass_actionlint():
    files = sorted((ROOT / ".github/workflows").iterdir())
    command = [actionlint(), "-config-file", ROOT / ".github/actionlint.yaml", *files]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr

"""The runner, on a small tree of tests of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

TESTS = Path(__file__).parents[2]
TORCH = "import types\ncuda = types.SimpleNamespace(device_count=lambda: 2)\n"
PASSES = "def test_one(): pass\ndef test_two(): pass\n"


def staged(stage, source=PASSES):
    return f"import pytest\npytestmark = pytest.mark.stage({stage})\n{source}"


@pytest.fixture
def suite(tmp_path):
    """Writes files, and runs the runner among them, on a host with two GPUs."""
    (tmp_path / "test/e2e").mkdir(parents=True)
    for name in ("support", "simulated_gpu"):
        (tmp_path / "test" / name).symlink_to(TESTS / name)
    (tmp_path / "pytest.ini").write_text("[pytest]\ntestpaths = test\npythonpath = test\nnorecursedirs = support\n")
    for name in ("conftest.py", "run_suite.py"):
        shutil.copy(TESTS / name, tmp_path / "test")
    env = {name: value for name, value in os.environ.items() if not name.startswith(("BATON_TEST", "PYTEST"))}

    def run(line, files):
        for name, source in (files | {"torch.py": TORCH}).items():
            (tmp_path / "test" / name).parent.mkdir(exist_ok=True)
            (tmp_path / "test" / name).write_text(source)
        command = [sys.executable, "test/run_suite.py", *line.split()]
        options = {"cwd": tmp_path, "env": env | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, "text": True}
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)

    return run


def files_in(report):
    return sorted(case.get("classname").rpartition(".")[2] for case in ElementTree.parse(report).iter("testcase"))


def test_the_list_and_the_shards_agree(suite, tmp_path):
    files = {"test_a.py": PASSES, "test_b.py": staged("'8-gpu'"), "test_c.py": PASSES, "test_d.py": PASSES}
    lines = [" ".join(line.split()) for line in suite("--list --shard 1/2", files).stdout.splitlines()]
    assert lines == ["cpu 2 test/test_a.py", "cpu 2 test/test_d.py", "8-gpu 2 test/test_b.py"]
    assert suite("--stage cpu --shard 2/2 --junit out/report.xml", files).returncode == 0
    assert files_in(tmp_path / "out/report.xml") == ["test_c"] * 2


def test_a_failure_in_either_job_fails_the_stage(suite, tmp_path):
    result = suite("--stage cpu --junit report.xml", {"e2e/test_a.py": PASSES, "test_b.py": "def test(): assert 0"})
    assert result.returncode == 1 and "cpu: 2 passed, 1 failed" in result.stdout
    assert files_in(tmp_path / "report.xml") == ["test_a", "test_a", "test_b"]


def test_jobs_run_each_file_once_side_by_side_on_ports_of_their_own(suite, tmp_path):
    meets = """
import pathlib
from support.servers import free_port, wait_until
def test_meets_the_other():
    pathlib.Path(__name__ + ".ports").write_text(" ".join(str(free_port()) for _ in range(600)))
    wait_until(lambda: len(list(pathlib.Path().glob("*.ports"))) == 2, 60)
def test_more(): pass
"""
    files = {"e2e/test_a.py": meets, "test_b.py": meets, "test_c.py": PASSES}
    result = suite("--stage cpu --jobs 2 --junit report.xml", files)
    assert result.returncode == 0, result.stdout
    assert files_in(tmp_path / "report.xml") == sorted(["test_a", "test_b", "test_c"] * 2)
    first, second = (set(file.read_text().split()) for file in tmp_path.glob("*.ports"))
    assert not first & second


def test_a_file_runs_alone(suite):
    result = suite("--stage 2-gpu test/test_a.py", {"test_a.py": staged("'2-gpu'"), "test_b.py": "broken ("})
    assert result.returncode == 0 and "2-gpu: 2 passed" in result.stdout


@pytest.mark.parametrize(
    ("stage", "file", "source", "phrase"),
    [
        ("cpu", "gpu/test_a.py", PASSES, "is in no stage"),
        ("cpu", "test_a.py", staged(""), "is in no stage"),
        ("cpu", "test_a.py", staged("'3-gpu'"), "names the stage '3-gpu'"),
        ("4-gpu", "test_a.py", staged("'4-gpu'"), "torch sees 2 GPUs"),
        ("2-gpu", "test_a.py", PASSES, "ran no test"),
        ("2-gpu", "test_a.py", staged("'2-gpu'", "def test(): pytest.skip()"), "ran no test"),
        (
            "2-gpu",
            "test_a.py",
            staged("'2-gpu'", PASSES + "from support.stages import require\ndef test(): require('absent')"),
            "2 passed, 1 failed",
        ),
    ],
    ids=["unmarked", "unnamed", "unknown", "few GPUs", "empty", "all skipped", "missing library"],
)
def test_a_stage_does_not_pass_for_nothing(suite, stage, file, source, phrase):
    result = suite(f"--stage {stage} --jobs 1", {file: source})
    assert result.returncode != 0 and phrase in result.stdout

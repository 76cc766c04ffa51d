"""`baton serve`, its dry run, and `baton --version`."""

import shlex
import subprocess
import sys

import pytest

import baton
from baton import cli
from baton.launch_server import ServeParser, serve
from baton.utils.errors import StartupError


def run(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=60)


@pytest.fixture
def problems(capsys):
    def of(line):
        status = serve(["--dry-run", *shlex.split(line)])
        errors = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error: ")]
        assert status == (2 if errors else 0)
        return errors

    return of


def test_the_model_comes_first_or_after_its_flag(tmp_path):
    (config := tmp_path / "flags.yaml").write_text("model-path: filed\ntp: 2")
    lines = ["m --tp 2", "--tp 2 --model-path m", f"m --config {config}"]
    (args,) = {ServeParser().read_args(line.split()) for line in lines}
    assert (args.model_path, args.tp_size) == ("m", 2)
    with pytest.raises(StartupError, match="given twice"):
        ServeParser().read_args(["m", "--model", "other"])


@pytest.mark.parametrize("program", [["baton.cli", "serve"], ["launch_server"]])
def test_a_dry_run_needs_no_model_and_loads_nothing_heavy(program):
    flags = "no/model --device cuda --tp 8 --moe-runner-backend marlin --dry-run"
    result = run("-X", "importtime", "-m", *program, *flags.split())
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "flags are valid" in result.stdout
    assert result.stderr.count("--moe-runner-backend is not needed") == 1
    assert "baton.config.server_args" in imported and not imported & {"torch", "fastapi", "huggingface_hub"}


# Mistakes that have nothing to do with each other, and the words that report each.
WRONG = {
    """--default-chat-template-kwargs '{"tools": []}'""": "cannot set tools",
    "--page-sise 4": "did you mean --page-size",
    "--dcp-size 4": "context parallelism",
    "--stream-interval": "--stream-interval: expected one argument",
    "--cuda-graph-bs": "expected at least one argument",
    "--log-requests=yes": "--log-requests takes no value",
    "--tp 4 --ep 3": "--ep 3 does not divide --tp",
    "--node-rank 1": "must be below --nnodes",
    "--speculative-algorithm EAGLE3": "needs --speculative-draft-model-path",
    "--chunked-prefill-size 0": "cannot be 0",
    "--json-model-override-args 3": "--json-model-override-args must be a JSON object",
    "--preferred-sampling-params 3": "--preferred-sampling-params must be a JSON object",
    "--tool-call-parser gpt-oss --reasoning-parser qwen3": "cannot go with qwen3",
    """--hicache-storage-backend file --hicache-storage-backend-extra-config '{"a": 1}'""": "no option 'a'",
    "--api-key ''": "set but empty",
}


@pytest.mark.parametrize("line", WRONG)
def test_a_dry_run_reports_a_problem(line, problems):
    (error,) = problems(f"--model m {line}")
    assert WRONG[line] in error


def test_a_dry_run_reports_all_problems_at_once_each_on_its_line(problems, monkeypatch):
    monkeypatch.setenv("SGLANG_RETURN_ORIGINAL_LOGPROB", "maybe")
    errors, expected = problems(" ".join(WRONG)), [*WRONG.values(), "a model is required", "must be true or false"]
    assert len(errors) == len(expected)
    assert [words for words in expected if not any(words in error for error in errors)] == []


@pytest.mark.parametrize(
    "line",
    [
        "--speculative-algorithm DFLY --speculative-draft-model-path d",
        "--tensor-parallel-size many --ep 4 --attn-dp-size 2 --nnodes 2 --dist-init-addr a:1",
        "--hicache-storage-backend nixl --hicache-ratio 3 --hicache-storage-backend-extra-config '{\"a\": 1}'",
    ],
)
def test_a_wrong_flag_does_not_get_those_that_rest_on_it_reported(line, problems):
    (error,) = problems(f"--model m {line}")
    assert line.split()[0] in error


@pytest.mark.parametrize("line", ["--api-key -secret", "--api -hsecret", "--api-key -secret more"])
def test_a_key_that_looks_like_a_flag_is_not_shown(line, problems):
    (error,) = problems(f"--model m {line} --chunked-prefill-size -1")
    assert "--api-key: expected one argument" in error and "secret" not in error


def test_a_start_reports_the_same_problems_in_one_line():
    result = run("-m", "baton.cli", "serve", "m", "--enable-waterfill", "--ep", "3")
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2 and "--enable-waterfill is not supported" in line and "--ep 3 does not divide" in line


@pytest.mark.parametrize(
    ("line", "said"), [("up --model m --dry-run", "no flag '--dry-run'"), ("--dry-run serve m", "must come before")]
)
def test_a_misplaced_dry_run_starts_nothing(line, said):
    with pytest.raises(StartupError, match=said):
        cli.read_command(line.split())


def test_a_model_after_the_flags_is_told_where_it_belongs(problems):
    assert "put --model-path before a model" in problems("--tp 2 org/model")[0]


def test_the_version_is_the_packages():
    result = run("-m", "baton.cli", "--version")
    assert (result.returncode, result.stdout) == (0, f"baton {baton.__version__}\n")

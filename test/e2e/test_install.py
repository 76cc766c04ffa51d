"""Baton as a stranger gets it: in a clean virtual environment, away from the checkout, with no extra."""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import requests

from support.oracle import oracle_for
from support.servers import Server, free_port, running

pytestmark = [pytest.mark.stage("integration"), pytest.mark.timeout(1800)]  # the first installs torch

ROOT = Path(__file__).parents[2]
FROM_ITS_OWN_FOLDER = "import os, sys; os.chdir(os.path.dirname(sys.argv[1])); os.execv(sys.argv[1], sys.argv[1:])"


def run(*command, cwd, status=0):
    result = subprocess.run(command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert result.returncode == status, result.stdout[-6000:]
    return result.stdout


@pytest.fixture(scope="module", autouse=True)
def no_borrowed_modules():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONPATH", raising=False)
        yield


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed elsewhere: no old build and no ignored file can stand in for a missing one."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "commit", "--message=All", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", folder, cwd=folder)
    yield folder
    shutil.rmtree(folder)  # pytest would keep its gigabytes


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, repository, environment):
    """Only Baton is removed between the two; the dependencies that the first has brought stay."""
    pip, source = environment / "bin/pip", f"git+file://{repository}"
    if request.param == "wheel":
        run(pip, "wheel", "--no-deps", "--wheel-dir=dist", repository, cwd=environment)
        (source,) = (environment / "dist").glob("*.whl")
    run(pip, "install", "--no-compile", f"--constraint={repository / 'constraints.txt'}", source, cwd=environment)
    yield environment
    run(pip, "uninstall", "--yes", "baton-llm", cwd=environment)


def test_every_source_and_the_licence_are_in_the_package(installed, repository):
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": installed}))
    sources = [
        name.partition("/")[2] for name in run("git", "ls-files", "python", "sgl-kernel", cwd=repository).split()
    ]
    assert "baton_kernel/decode_attention/fused.py" in sources
    assert [name for name in sources if not (packages / name).exists()] == []
    (licence,) = packages.glob("baton_llm-*.dist-info/licenses/LICENSE")
    assert "Apache License" in licence.read_text()


def test_up_serves_a_chat_through_a_hand_off(installed, checkpoint):
    arguments = ["-c", FROM_ITS_OWN_FOLDER, installed / "bin/baton", "up", "--model", checkpoint(), "--device", "cpu"]
    messages, oracle = [{"role": "user", "content": "hello there"}], oracle_for(checkpoint())
    prompt = oracle.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    with running(Server(arguments, free_port()), timeout_s=600) as up:
        body = {"messages": messages, "temperature": 0, "max_tokens": 6, "min_tokens": 6, "logprobs": True}
        (choice,) = up.post("/v1/chat/completions", body).json()["choices"]
        expected = oracle.logits(prompt, oracle.greedy(prompt, 6)).log_softmax(-1).amax(-1).tolist()
        assert [each["logprob"] for each in choice["logprobs"]["content"]] == pytest.approx(expected, abs=2e-4)
        (url,) = [each["url"] for each in up.get("/workers").json()["workers"] if each["worker_type"] == "decode"]
        moved = re.search(r"^baton:handoff_tokens_total\S* (\S+)", requests.get(f"{url}/metrics").text, re.MULTILINE)
        assert float(moved[1]) == len(prompt) - 1


@pytest.mark.parametrize("installed", ["wheel"], indirect=True)
def test_what_is_missing_names_its_extra(installed, checkpoint):
    python = installed / "bin/python"
    report = run(python, "-m", "baton.check_env", cwd=installed)
    for name in ("mooncake", "nixl", "mori", "deepep"):
        assert re.search(rf"^  {name} +no: .*baton-llm\[{name}\]", report, re.MULTILINE), report
    worker = [python, "-m", "launch_server", f"--model={checkpoint()}", "--device=cpu", "--disaggregation-mode=decode"]
    for name in ("mooncake", "nixl", "mori"):
        flags = f"--port={free_port()}", f"--disaggregation-transfer-backend={name}"
        assert f"baton-llm[{name}]" in run(*worker, *flags, cwd=installed, status=2)

"""Baton as the manual installs it: in a clean virtual environment, with no constraints and no extra."""

import json
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import requests
import torch
from transformers import PreTrainedTokenizerFast

from baton.bench_serving.words import load_words
from baton.models.loader.source import locate
from support.oracle import oracle_for
from support.servers import Server, Worker, events, free_port, greedy, running

pytestmark = [pytest.mark.stage("integration"), pytest.mark.timeout(1800)]  # some install torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[2]
FROM_ITS_OWN_FOLDER = "import os, sys; os.chdir(os.path.dirname(sys.argv[1])); os.execv(sys.argv[1], sys.argv[1:])"
TOKENIZE = """
import json, pathlib, sys
from baton.bench_serving.words import load_words
from baton.server.text.files import read_text_files
from baton.server.text.tokenizer import Tokenizer

tokenizer = Tokenizer(read_text_files(pathlib.Path(sys.argv[1])))
ids = [tokenizer.encode(text) for text in sys.argv[2:]]
print(json.dumps([ids, [tokenizer.decode(each) for each in ids], load_words(sys.argv[1])]))
"""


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


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, repository, tmp_path_factory):
    """The wheel joins a torch that was there first. The git URL brings the newest that Baton allows."""
    folder = tmp_path_factory.mktemp("venv")
    request.addfinalizer(lambda: shutil.rmtree(folder))  # pytest would keep its gigabytes
    run(sys.executable, "-m", "venv", folder, cwd=folder)
    pip, source = folder / "bin/pip", f"baton-llm @ git+file://localhost{repository}"  # older pips need a host
    if request.param == "wheel":
        run(pip, "install", "--no-compile", f"torch=={torch.__version__.partition('+')[0]}", cwd=folder)
        run(pip, "wheel", "--no-deps", "--wheel-dir=dist", repository, cwd=folder)
        (source,) = (folder / "dist").glob("*.whl")
    run(pip, "install", "--no-compile", source, cwd=folder)
    print(run(pip, "freeze", cwd=folder))  # shown with a failure
    return folder


def test_every_source_and_the_licence_are_in_the_package(installed, repository):
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": installed}))
    sources = [
        name.partition("/")[2] for name in run("git", "ls-files", "python", "sgl-kernel", cwd=repository).split()
    ]
    assert "baton_kernel/decode_attention/fused.py" in sources
    assert [name for name in sources if not (packages / name).exists()] == []
    (licence,) = packages.glob("baton_llm-*.dist-info/licenses/LICENSE")
    assert "Apache License" in licence.read_text()


def test_the_kernels_are_built_and_link_neither_torch_nor_python(installed):
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": installed}))
    libraries = list(packages.glob("baton_kernel/cpp/_*.so"))
    assert libraries
    for library in libraries:
        assert not re.search("torch|c10|Py", run("nm", "--dynamic", "--undefined-only", library, cwd=installed))
    assert re.search(
        r"^  cpp +yes", run(installed / "bin/python", "-m", "baton.check_env", cwd=installed), re.MULTILINE
    )


def test_without_a_compiler_it_installs_and_says_once_that_torch_runs_the_model(repository, checkpoint, tmp_path):
    source, target = shutil.copytree(repository, tmp_path / "source", ignore=lambda *_: ["build"]), tmp_path / "site"
    install = sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", f"--target={target}", source
    run("env", "CC=/absent/cc", "CXX=/absent/c++", *install, cwd=tmp_path)
    assert not list(target.rglob("*.so"))
    with running(Worker(checkpoint(), env={"PYTHONPATH": str(target)}, tp_size=2)) as worker:
        oracle_for(checkpoint()).check_result([5, 6, 7], worker.generate(greedy([5, 6, 7], 4)), 4)
        assert worker.log.count("install a C++ compiler") == 1


def test_up_serves_a_chat_through_a_hand_off(installed):
    command = [installed / "bin/baton", "up", "--model", MODEL, "--device", "cpu", "--dtype", "float32"]
    with running(Server(["-c", FROM_ITS_OWN_FOLDER, *command], free_port()), timeout_s=900) as up:
        messages, oracle = [{"role": "user", "content": "Name 12 cafés."}], oracle_for(locate(MODEL))
        prompt = oracle.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        reply = oracle.greedy(prompt, 8)
        body = {"messages": messages, "temperature": 0, "max_tokens": 8}
        (choice,) = up.post("/v1/chat/completions", body | {"logprobs": True}).json()["choices"]
        assert choice["message"]["content"] == oracle.tokenizer.decode(reply)
        oracle.check_greedy(prompt, reply, [each["logprob"] for each in choice["logprobs"]["content"]])
        (url,) = [each["url"] for each in up.get("/workers").json()["workers"] if each["worker_type"] == "decode"]
        moved = re.search(r"^baton:handoff_tokens_total\S* (\S+)", requests.get(f"{url}/metrics").text, re.MULTILINE)
        assert float(moved[1]) == len(prompt) - 1

        chunks = events(up.stream(body, "/v1/chat/completions"))
        assert "".join(each["choices"][0]["delta"].get("content") or "" for each in chunks) == oracle.tokenizer.decode(
            reply
        )
        (guided,) = up.post("/v1/chat/completions", body | {"regex": "é[0-9]{2}"}).json()["choices"]
        assert re.fullmatch("é[0-9]{2}", guided["message"]["content"])


def test_text_has_the_same_tokens_as_in_transformers(installed, tmp_path):
    """transformers holds the tests' own environment to an older tokenizers than a plain install takes."""
    original = locate(MODEL, weights=False)
    changes = {
        "tokenizer.json": {
            "truncation": {"direction": "Right", "max_length": 1, "strategy": "LongestFirst", "stride": 0},
            "padding": {
                "strategy": {"Fixed": 64},
                "direction": "Right",
                "pad_id": 0,
                "pad_type_id": 0,
                "pad_token": "!",
            },
        },
        "tokenizer_config.json": {"additional_special_tokens": ["<new>"]},
    }
    for name, changed in changes.items():
        (tmp_path / name).write_text(json.dumps(json.loads((original / name).read_text()) | changed))
    texts = ["", "In 2024,  1234 isn't 12 .\r\n", "é€ 日本語 👩‍👩‍👧 \x7f\xad", "<|im_start|>a<new> b<|im_end|>"]
    printed = run(installed / "bin/python", "-W", "error", "-c", TOKENIZE, tmp_path, *texts, cwd=installed)
    theirs = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    ids = [theirs.encode(text) for text in texts]
    assert theirs.convert_tokens_to_ids("<new>") in ids[-1]
    decoded = [theirs.decode(each, skip_special_tokens=True) for each in ids]
    assert json.loads(printed) == [ids, decoded, load_words(str(original))]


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

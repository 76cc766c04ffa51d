"""The first commands of the README and the manual, as they are written there, on one GPU and on two."""

import itertools
import re
import shlex

import pytest

from support.commands import ROOT
from support.oracle import oracle_for, random_prompt
from support.servers import Server, SglangRouter, free_port, greedy, running
from support.stages import require

pytestmark = [pytest.mark.stage("sim-gpu"), pytest.mark.timeout(900)]

PROMPT = random_prompt(7)


def first_commands(page, program, model):
    """The program's arguments in the first block of code that runs it."""
    text = re.sub(r"\$M\b|HuggingFaceTB/\S+", str(model), (ROOT / page).read_text().replace("\\\n", ""))
    blocks = re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
    lines = next(filter(None, (re.findall(rf"^{program} (.*)", block, re.MULTILINE) for block in blocks)))
    return [shlex.split(line.removesuffix("&"), comments=True) for line in lines]


def without(arguments, flag):
    return [word for before, word in itertools.pairwise(["", *arguments]) if flag not in (before, word)]


def environment(host):
    """The cache takes most of each GPU. Zeros there take none of this host's memory."""
    return host.environment() | {"BATON_POISON_KV_POOL": "0"}


def check_an_answer(server, model, host):
    oracle_for(model).check_result(PROMPT, server.generate(greedy(PROMPT, 3)), 3, tolerance=0.25)
    assert "_copy_pieces" in host.take("kernels")
    assert [len(host.held_bytes(gpu)) for gpu in range(host.gpus)] == [2 // host.gpus] * host.gpus


@pytest.mark.parametrize("gpus", [1, 2])
def test_baton_up(checkpoint, new_host, gpus):
    model, host = checkpoint(), new_host(gpus=gpus)
    (arguments,) = first_commands("README.md", "baton up", model)
    with running(Server(["-m", "baton.cli", "up", *arguments], free_port(), environment(host)), timeout_s=600) as up:
        check_an_answer(up, model, host)
        assert "over cuda_ipc" in up.log and "gives way" not in up.log


@pytest.mark.parametrize("gpus", [1, 2])
def test_two_workers_behind_a_router(checkpoint, new_host, gpus):
    require("sglang_router")
    model, host = checkpoint(), new_host(gpus=gpus)
    prefill, decode = first_commands("docs/operating.md", "python -m launch_server", model)
    if gpus == 2:  # as the text below them says
        prefill, decode = (without(line, "--max-total-tokens") for line in (prefill, [*decode, "--base-gpu-id=1"]))
    bootstrap_port = free_port()
    prefill = [*prefill, f"--disaggregation-bootstrap-port={bootstrap_port}"]  # the last of two values holds
    workers = [Server(["-m", "launch_server", *line], free_port(), environment(host)) for line in (prefill, decode)]
    workers[0].bootstrap_port = bootstrap_port
    with running(*workers, timeout_s=600), running(SglangRouter(workers[:1], workers[1:])) as router:
        check_an_answer(router, model, host)
        assert "over cuda_ipc" in workers[1].log and not any("gives way" in worker.log for worker in workers)

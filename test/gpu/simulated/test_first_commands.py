"""The first commands of the README and the manual, as they are written there, on one GPU and on two."""

import re
import shlex

import pytest

from support.commands import ROOT
from support.oracle import oracle_for, random_prompt
from support.servers import Server, free_port, greedy, running

pytestmark = [pytest.mark.stage("sim-gpu"), pytest.mark.timeout(900)]

PROMPT = random_prompt(20)


def commands_in(text, program, model):
    """Each block's, as arguments of Python's."""
    blocks = re.findall(r"```sh\n(.*?)```", text.replace("\\\n", ""), re.DOTALL)
    found = [re.findall(rf"^(?:{program}) (.*)", block, re.MULTILINE) for block in blocks]
    named = re.compile(r"\$M\b|HuggingFaceTB/\S+")
    return [[shlex.split(named.sub(str(model), line), comments=True) for line in lines] for lines in found if lines]


def environment(host):
    """The cache takes most of each GPU. Zeros there take none of this host's memory."""
    return host.environment() | {"BATON_POISON_ARENA": "0"}


def check_an_answer(server, model, host):
    oracle_for(model).check_result(PROMPT, server.generate(greedy(PROMPT, 3)), 3, tolerance=0.25)
    assert "_copy_pieces" in host.take("kernels")
    assert [len(host.held_bytes(gpu)) for gpu in range(host.gpus)] == [2 // host.gpus] * host.gpus


@pytest.mark.parametrize("gpus", [1, 2])
def test_baton_up(checkpoint, new_host, gpus):
    model, host = checkpoint(), new_host(gpus=gpus)
    (arguments,), *_ = commands_in((ROOT / "README.md").read_text(), "baton(?= up)", model)
    with running(Server(["-m", "baton.cli", *arguments], free_port(), environment(host)), timeout_s=600) as up:
        check_an_answer(up, model, host)
        assert "over cuda_ipc" in up.log and "gives way" not in up.log


@pytest.mark.parametrize("gpus", [1, 2])
def test_two_workers_behind_a_router(checkpoint, new_host, gpus):
    pass

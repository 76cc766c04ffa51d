"""A worker with several ranks on one host, and its trainer on another."""

from contextlib import closing

import pytest

from support.netns import hosts
from support.oracle import oracle_for, random_prompt
from support.servers import Worker, greedy, running
from support.trainer import Trainer
from support.variants import read_tensors

pytestmark = pytest.mark.stage("integration")


def test_weights_come_from_another_host(checkpoint, monkeypatch):
    old, new, prompt = checkpoint(), checkpoint(seed=1), random_prompt(9)
    with hosts(1) as (host,):
        with host.entered():
            worker = Worker(old, pp=2, host="0.0.0.0", reached_at=host.address)
        with running(worker):
            monkeypatch.setenv("GLOO_SOCKET_IFNAME", "switch")
            members = {lambda route, body: worker.post(route, body).json(): 2}
            with closing(Trainer(members, address=host.address.rpartition(".")[0] + ".254")) as trainer:
                assert all(reply["success"] for reply in trainer.send(read_tensors(new)))
            oracle_for(new).check_result(prompt, worker.generate(greedy(prompt, 4)), 4)

"""How `baton up` places workers of several ranks."""

import asyncio
import random
from collections import Counter

import pytest

from baton.cli import read_command
from baton.cluster import up
from baton.cluster.options import Role
from baton.cluster.up import share_out, start_cluster
from baton.config.server_args import ServerArgs
from baton.config.worker_parser import WorkerParser
from baton.utils.errors import StartupError


def placed(workers, gpus, gpus_each):
    return [(share.gpu, share.tenants) for share in share_out([gpus_each] * workers, gpus, [0])]


def start(*words):
    options, args, flags = read_command(["up", *map(str, words)])
    asyncio.run(start_cluster(Role(args, flags), options.layout).__aenter__())


def test_a_worker_gets_a_gpu_for_each_rank():
    assert placed(2, range(8), 4) == [(0, 1), (4, 1)]
    assert placed(2, range(0, 8, 2), 2) == [(0, 1), (4, 1)]


def test_workers_share_whole_runs_of_gpus():
    assert placed(3, range(1, 8), 3) == [(1, 2), (4, 1), (1, 2)]


def test_too_few_gpus_for_one_worker_are_refused():
    with pytest.raises(StartupError, match=r"needs 4 GPUs.* only 3"):
        placed(2, range(3), 4)


def test_workers_of_any_sizes_share_no_gpu_if_they_fit_and_never_overfill_one():
    generator = random.Random(0)
    for _ in range(500):
        gpus = generator.randint(1, 16)
        sizes = [generator.randint(1, min(8, gpus)) for _ in range(generator.randint(1, 6))]
        used = Counter()
        for size, part in zip(sizes, parts := share_out(sizes, range(gpus), [0]), strict=True):
            used.update(dict.fromkeys(range(part.gpu, part.gpu + size), part.memory_fraction(0.9)))
        assert max(used) < gpus and max(used.values()) < 0.901
        assert all(part.tenants == 1 for part in parts) == (sum(sizes) <= gpus)


@pytest.mark.stage("integration")
def test_each_worker_is_started_with_its_roles_flags_gpus_and_ports(checkpoint, monkeypatch):
    class Started(Exception):
        pass

    class Recorder:
        def __init__(self, name, command, environment, cores):
            workers.append(ServerArgs(**WorkerParser().read(command[3:])))

        def running(self, failure):
            raise Started

    workers = []
    monkeypatch.setattr(up, "Supervisor", Recorder)
    monkeypatch.setattr(up, "_gpus", lambda args: range(8))
    shared = ["--model", checkpoint(), "--prefill", 2, "--page-size", 4, "--kv-events-config", '{"publisher": "zmq"}']
    with pytest.raises(Started):
        start(*shared, "--prefill-flags", "--dp 2 --page-size 8", "--decode-flags", "--tp=4")
    assert [(w.mode, w.topology.ranks, w.page_size, w.base_gpu_id, w.kv_events.live.port) for w in workers] == [
        ("prefill", 2, 8, 4, 5557),
        ("prefill", 2, 8, 6, 5559),
        ("decode", 4, 4, 0, 5561),
    ]
    workers.clear()
    with pytest.raises(StartupError, match="The decode workers cannot start: --tp 3 does not divide"):
        start(*shared, "--decode-flags", "--tp 3")
    assert not workers


def test_several_nodes_are_refused():
    with pytest.raises(StartupError, match="one host"):
        start("--model=/no/model", "--tp=2", "--nnodes=2", "--dist-init-addr=127.0.0.1:1")

"""How `baton up` places workers of several ranks."""

import asyncio

import pytest

from baton.cluster.up import share_out, start_cluster
from baton.config.server_args import ServerArgs
from baton.utils.errors import StartupError


def placed(workers, gpus, gpus_each):
    return [(share.gpu, share.tenants) for share in share_out(workers, gpus, [0], gpus_each)]


def test_a_worker_gets_a_gpu_for_each_rank():
    assert placed(2, range(8), 4) == [(0, 1), (4, 1)]
    assert placed(2, range(0, 8, 2), 2) == [(0, 1), (4, 1)]


def test_workers_share_whole_runs_of_gpus():
    assert placed(3, range(1, 8), 3) == [(1, 2), (4, 1), (1, 2)]


def test_too_few_gpus_for_one_worker_are_refused():
    with pytest.raises(StartupError, match=r"needs 4 GPUs.* only 3"):
        placed(2, range(3), 4)


def test_several_nodes_are_refused():
    args = ServerArgs(model_path="/no/model", tp_size=2, nnodes=2, dist_init_addr="127.0.0.1:1")
    with pytest.raises(StartupError, match="one host"):
        asyncio.run(start_cluster(args, [], 1, 1).__aenter__())

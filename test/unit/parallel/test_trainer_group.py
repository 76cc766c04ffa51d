"""Joining a trainer's group, and the settings of NCCL that it depends on."""

import os
import socket
import threading
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest
import torch
import torch.distributed as dist

from baton.config.server_args import ServerArgs
from baton.engine import rank_init
from baton.parallel import weight_sync
from baton.parallel.weight_sync import TrainerGroup
from baton.utils.admin_messages import JoinGroup, TensorSpec
from support.netns import hosts
from support.servers import free_port

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def environment():
    own = ("NCCL_", "GLOO_", "NVSHMEM_", "SGLANG_HOST_IP", "HOST_IP")
    with patch.dict(os.environ, {name: v for name, v in os.environ.items() if not name.startswith(own)}, clear=True):
        yield


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def join_request(port, host="127.0.0.1", backend="gloo", timeout_s=0.3):
    return JoinGroup("policy", host, port, 1, 2, backend, timeout_s)


def test_a_join_ends_at_its_timeout_if_nothing_listens():
    with pytest.raises(RuntimeError, match=r"nothing answered at 127.0.0.1:\d+ within the timeout of 0.3 s"):
        TrainerGroup(join_request(free_port()), 0, CPU)


def test_a_join_ends_at_its_timeout_if_the_trainer_is_frozen():
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(RuntimeError, match="not all ranks joined"):
        TrainerGroup(join_request(silent.getsockname()[1]), 0, CPU)


def test_a_join_ends_if_the_trainer_opens_only_its_store():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        store = dist.TCPStore("127.0.0.1", port, 1, True, master_listen_fd=listener.detach())
    with pytest.raises(RuntimeError, match=r"not all ranks joined|imeout"):
        TrainerGroup(join_request(store.port), 0, CPU)


class Started(Exception):
    """The rank has come as far as its first communicator."""


@pytest.fixture
def start(checkpoint, monkeypatch):
    """Starts a rank, up to that point."""

    def run(gpu="NVIDIA H200 (sm_90)", own_address="127.0.0.1", model=None, **flags):
        platform = SimpleNamespace(description=gpu, pci_bus_id=None, device=CPU, is_gpu=False, collective_backend="")
        monkeypatch.setattr(rank_init, "choose_platform", lambda args, rank: platform)
        monkeypatch.setattr(rank_init, "RankWorker", Mock(side_effect=Started))
        monkeypatch.setattr(dist, "TCPStore", Mock(side_effect=Started))
        lines = SimpleNamespace(own_address=own_address, rendezvous_host=own_address, rendezvous_listener=None)
        settings = SimpleNamespace(args=ServerArgs(model_path="m", **flags), model_folder=model or checkpoint())
        settings.vocabulary = None
        with pytest.raises(Started):
            rank_init.init_rank(settings, 0, lines, 1)

    return run


def interfaces():
    names = "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME"
    return tuple(map(os.environ.get, names))


@pytest.mark.parametrize("ranks", [1, 2])
def test_nccl_has_the_buffers_that_trainers_have(start, ranks):
    start(tp_size=ranks)
    assert os.environ["NCCL_CUMEM_ENABLE"] == os.environ["NCCL_NVLS_ENABLE"] == "0"


def test_the_user_and_nvlink_between_nodes_keep_cumem(start):
    start("NVIDIA GB200 (sm_100)", tp_size=2, nnodes=2, dist_init_addr="127.0.0.1:1")
    assert "NCCL_CUMEM_ENABLE" not in os.environ
    os.environ["NCCL_CUMEM_ENABLE"] = "1"
    start()
    assert os.environ["NCCL_CUMEM_ENABLE"] == "1"


def test_the_ranks_of_a_worker_on_loopback_listen_nowhere_else(start):
    start(tp_size=2)
    assert interfaces() == ("=lo", "lo", "lo")


@pytest.mark.stage("integration")
@pytest.mark.parametrize("is_wildcard", [False, True])
def test_nccl_listens_where_the_worker_does(start, checkpoint, is_wildcard):
    model = checkpoint()
    with hosts(1) as (host,), host.entered():
        start(model=model, tp_size=2, host="0.0.0.0" if is_wildcard else host.address)
    assert interfaces() == ("=eth0", "lo", "lo")


def test_deepep_is_imported_before_nccl_can_load_a_plugin(start, checkpoint, monkeypatch):
    monkeypatch.setattr(rank_init, "load_deepep", load := Mock())
    start(model=checkpoint("qwen3_moe"), tp_size=2, moe_a2a_backend="deepep")
    load.assert_called_once()


@pytest.fixture
def nccl(monkeypatch):
    """Stands in for torch's side of the group."""
    monkeypatch.setattr(weight_sync, "dist", library := Mock())
    monkeypatch.setattr(weight_sync, "platform_of", Mock())
    return library.ProcessGroupNCCL


@pytest.mark.stage("integration")
def test_nccl_takes_the_way_to_the_trainer_or_says_that_it_cannot(nccl, stack):
    (host,) = stack.enter_context(hosts(1))
    with host.entered():
        listener = stack.enter_context(socket.create_server((host.address, 0)))
    joining = join_request(listener.getsockname()[1], host.address, "nccl", timeout_s=60)
    TrainerGroup(joining, 0, GPU)
    assert os.environ["NCCL_SOCKET_IFNAME"] == "=switch"
    os.environ["NCCL_SOCKET_IFNAME"] = "=lo"
    with pytest.raises(ValueError, match=r"only on loopback.*--host \S+\.254"):
        TrainerGroup(joining, 0, GPU)
    with host.entered():
        TrainerGroup(joining, 0, GPU)
    assert nccl.call_count == 2


def test_the_timeout_also_bounds_a_first_broadcast_that_cannot_connect(nccl, stack):
    listener, over = stack.enter_context(socket.create_server(("127.0.0.1", 0))), threading.Event()
    stack.callback(over.set)
    weight_sync.dist.ProcessGroupGloo.return_value.broadcast = lambda tensor, root: over.wait()
    group = TrainerGroup(join_request(listener.getsockname()[1], timeout_s=1), 0, CPU)
    with pytest.raises(RuntimeError, match="not all ranks connected in 1 s"):
        group.receive([TensorSpec("weight", "float32", (2,))], 1)

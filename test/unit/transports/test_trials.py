"""What the libraries are asked to do for GPU memory, with a stand-in for Mooncake's engine."""

import asyncio
import json
import os
import sys
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import Mock, patch

import msgspec
import numpy as np
import pytest

from baton.disaggregation.kv_transfer import TransferWorker
from baton.disaggregation.transports import mooncake, nixl, select
from baton.disaggregation.transports.base import TransportError, TransportOptions
from baton.disaggregation.transports.mooncake import MooncakeDescription, MooncakeTransport
from baton.disaggregation.transports.nixl import NixlDescription, NixlTransport
from unit.transports.peers import HOST, HostMemory, describe

POOL = SimpleNamespace(address=1 << 40, size_bytes=1 << 20, cuda_device=3)
PEER_ADDRESS = 2 << 40
RDMA = TransportOptions(serve=True, bind_host="0.0.0.0", ib_devices=("mlx5_1",), trial_offset=4096)


@pytest.fixture
def engine(monkeypatch, tmp_path):
    """The host has two active devices, and may open only the second."""
    native = Mock()
    native.get_local_topology.return_value = json.dumps({"cpu:0": [["mlx5_10"], []], "cuda:3": [["mlx5_1"], []]})
    native.initialize.return_value = native.batch_register_memory.return_value = native.send_probe.return_value = 0
    native.get_rpc_port.return_value = native.transfer_check_status.return_value = 1
    monkeypatch.setitem(sys.modules, "mooncake.engine", SimpleNamespace(TransferEngine=lambda: native, SUPPORT_CUDA=1))
    for device in ("mlx5_0", "mlx5_1"):
        (port := tmp_path / "devices" / device / "ports/1").mkdir(parents=True)
        (port / "state").write_text("4: ACTIVE")
    monkeypatch.setattr(select, "RDMA_DEVICES_FOLDER", tmp_path / "devices")
    monkeypatch.setattr(mooncake, "KERNEL_MODULES_FOLDER", tmp_path)
    with patch.dict(os.environ, MC_LOG_LEVEL="INFO"):
        os.environ.pop("WITH_NVIDIA_PEERMEM", None)
        yield native


def test_auto_keeps_the_devices_that_mooncake_can_open_and_named_ones_must_all_open(engine):
    memory = HostMemory(np.zeros(64, np.uint8))
    transports = select.open_transports("auto", memory, TransportOptions(False, "0.0.0.0"))
    assert [transport.name for transport in transports] == ["mooncake", "tcp"]
    assert engine.initialize.call_args.args[2:] == ("rdma", "mlx5_1")
    with pytest.raises(TransportError, match="cannot use mlx5_0:"):
        select.open_transports("auto", memory, TransportOptions(False, "0.0.0.0", ib_devices=("mlx5_0", "mlx5_1")))
    engine.get_local_topology.return_value = "{}"
    (transport,) = select.open_transports("auto", memory, TransportOptions(False, "0.0.0.0"))
    assert transport.name == "tcp"


@pytest.mark.parametrize(("module", "setting"), [("nvidia_peermem", None), ("nv_peer_mem", None), ("nvidia", "0")])
def test_mooncake_takes_dma_buf_where_no_module_lends_gpu_memory(engine, tmp_path, module, setting):
    (tmp_path / module).mkdir()
    MooncakeTransport(POOL, RDMA).close()
    assert os.environ.get("WITH_NVIDIA_PEERMEM") == setting


def test_a_failure_to_register_gpu_memory_names_both_ways(engine):
    engine.batch_register_memory.return_value = -1
    with pytest.raises(TransportError, match=r"nvidia-peermem.*DMA-BUF"):
        MooncakeTransport(POOL, RDMA)


def test_mooncake_tries_a_peer_from_pool_to_pool(engine):
    with closing(MooncakeTransport(POOL, RDMA)) as transport:
        own = msgspec.msgpack.decode(describe(transport), type=MooncakeDescription)
        peer = msgspec.msgpack.encode(msgspec.structs.replace(own, address=PEER_ADDRESS))
        transport.connect(HOST, peer)
        assert engine.batch_transfer_async_read.call_args.args[1:] == ([POOL.address + 4096], [PEER_ADDRESS], [1])
        engine.transfer_check_status.return_value = -1
        with pytest.raises(TransportError, match="a trial read failed"):
            transport.connect(HOST, peer)


def test_nixl_tries_a_peer_from_gpu_to_gpu(monkeypatch):
    bindings = Mock(VRAM_SEG="gpu", DRAM_SEG="host", nixlXferDList=lambda kind, table: (kind, table.tolist()))
    (native := bindings.nixlAgent.return_value).getLocalMD.return_value = b""
    bindings.nixlNotFoundError = LookupError
    monkeypatch.setattr(nixl, "load_bindings", lambda: bindings)
    with closing(NixlTransport(POOL, RDMA)) as transport:
        transport.connect(HOST, msgspec.msgpack.encode(NixlDescription(b"", 5, PEER_ADDRESS, POOL.size_bytes)))
    destination, source = native.createXferReq.call_args.args[1:3]
    assert (destination, source) == (("gpu", [[POOL.address + 4096, 1, 3]]), ("gpu", [[PEER_ADDRESS, 1, 5]]))


def test_memory_is_not_given_up_while_a_trial_may_land_in_it(engine, monkeypatch):
    for name in ("CONNECT_TIMEOUT_S", "CLOSE_TIMEOUT_S"):
        monkeypatch.setattr(f"baton.disaggregation.transports.channel.{name}", 0.05)
    opened = []

    def open_transports():
        opened.append(MooncakeTransport(POOL, RDMA))
        return opened[-1:]

    async def lend_twice():
        transfer_worker = TransferWorker(None, HostMemory(np.zeros(64, np.uint8)), open_transports, None, 1)
        engine.transfer_check_status.return_value = 0  # the peer is frozen
        with pytest.raises(TransportError, match="no answer"):
            opened[0].connect(HOST, describe(opened[0]))
        for _ in range(2):
            assert "may still land" in await transfer_worker.close()
            assert not await transfer_worker.reopen()
        engine.transfer_check_status.return_value = 1
        while opened[0].may_still_write():
            await asyncio.sleep(0.01)
        assert not await transfer_worker.close()

    asyncio.run(asyncio.wait_for(lend_twice(), 60))

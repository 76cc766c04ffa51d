"""What Baton says when a GPU host lacks something, or a peer's memory cannot be mapped."""

import sys
from unittest.mock import Mock

import msgspec
import numpy as np
import pytest

from baton.disaggregation.transports.base import TransportError, TransportOptions
from baton.disaggregation.transports.cuda_ipc import CudaIpcDescription, CudaIpcTransport
from baton.utils.errors import StartupError
from simulated_gpu.libcuda import CUresult, LibCuda
from support.inline import InlineEngine
from unit.transports.peers import HOST, Peer, make_memory

pytestmark = pytest.mark.stage("sim-gpu")


@pytest.mark.parametrize(
    ("flags", "patches", "phrase"),
    [
        ({"base_gpu_id": 1}, {}, "torch sees 1 GPUs"),
        ({}, {"shutil.which": lambda name: None}, "needs a C compiler"),
        ({}, {"sysconfig.get_path": lambda *names: "/no/such/folder"}, "install python3-dev"),
        ({"chunked_prefill_size": 2**27}, {}, "Steps may need"),
    ],
)
def test_a_start(checkpoint, monkeypatch, flags, patches, phrase):
    model = checkpoint()
    monkeypatch.delenv("CC", raising=False)
    for name, value in patches.items():
        monkeypatch.setattr(name, value)
    with pytest.raises(StartupError, match=phrase):
        InlineEngine(model, device="cuda", **flags)


def open_cuda_ipc(serve):
    return CudaIpcTransport(make_memory("cuda:0", np.zeros(64, np.uint8)), TransportOptions(serve=serve))


def test_a_host_without_the_driver(monkeypatch):
    memory = make_memory("cuda:0", np.zeros(64, np.uint8))
    monkeypatch.setattr(LibCuda, "cuInit", Mock(side_effect=RuntimeError("Failed to dlopen libcuda.so.1")))
    with pytest.raises(TransportError, match="needs the NVIDIA driver"):
        CudaIpcTransport(memory, TransportOptions(serve=True))


def test_a_host_without_cuda_bindings(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with pytest.raises(TransportError, match=r"cuda-bindings does not load.*baton-llm\[cuda\]"):
        open_cuda_ipc(serve=True)


def test_an_allocator_whose_memory_has_no_handle(monkeypatch):
    monkeypatch.setattr(LibCuda, "cuIpcGetMemHandle", lambda *arguments: (CUresult.CUDA_ERROR_INVALID_VALUE, None))
    with pytest.raises(TransportError, match=r"CUDA_ERROR_INVALID_VALUE.*expandable_segments"):
        open_cuda_ipc(serve=True)


def test_a_peer_that_describes_more_memory_than_it_shares():
    with Peer("cuda_ipc", "cuda:0", 1) as peer:
        described = msgspec.msgpack.decode(peer.description, type=CudaIpcDescription)
        too_much = msgspec.structs.replace(described, size_bytes=2 * described.size_bytes)
        with pytest.raises(TransportError, match="more memory than it shares"):
            open_cuda_ipc(serve=False).connect(HOST, msgspec.msgpack.encode(too_much))

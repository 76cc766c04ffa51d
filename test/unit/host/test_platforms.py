"""What Baton makes of the devices that torch describes."""

from types import SimpleNamespace

import pytest
import torch

from baton.config.server_args import ServerArgs
from baton.device.platforms import platform_of
from baton.executor.device import collective_backend
from baton.layers.attention.backends import obstacle
from baton_kernel.limits import limits_of

MI300X = {"name": "MI300X", "gcnArchName": "gfx942:sramecc+:xnack-", "major": 9, "minor": 4}
H100 = {"name": "H100", "major": 9, "minor": 0, "shared_memory_per_block_optin": 232_448}


@pytest.fixture
def gpu(monkeypatch):
    def describe(properties, hip):
        found = SimpleNamespace(multi_processor_count=100, **properties)
        monkeypatch.setattr("torch.cuda.get_device_properties", lambda device: found)
        monkeypatch.setattr("torch.version.hip", hip)
        return platform_of(torch.device("cuda", 0))

    yield describe
    platform_of.cache_clear()
    limits_of.cache_clear()


def test_rocm_is_not_taken_for_hopper(gpu):
    """Torch gives an MI300X the compute capability 9.4."""
    platform = gpu(MI300X, hip="7.1")
    limits = platform.limits
    assert (limits.target, limits.shared_memory_bytes, limits.fp8_dtype) == ("gfx942", 65_536, torch.float8_e4m3fnuz)
    assert not (limits.has_ptx or limits.has_dependent_launch or platform.has_cuda_libraries)
    assert platform.description.startswith("MI300X (gfx942), rocm 7.1")
    assert collective_backend(ServerArgs(model_path="any", tp_size=2), platform) == "nccl"  # torch's name for RCCL
    assert obstacle("flashinfer", platform) == "needs a CUDA device"


def test_ranks_that_share_a_gpu_meet_over_gloo(gpu):
    platform = gpu(H100, hip=None)
    assert platform.has_cuda_libraries and platform.limits.target == "sm_90"
    backends = [collective_backend(ServerArgs(model_path="any", tp_size=2, gpu_id_step=n), platform) for n in (1, 0)]
    assert backends == ["nccl", "gloo"]

"""The device's peak bandwidth and GEMM speed. Torch is imported late, so that other parts' processes lack it."""

from baton.selftest.report import Hardware
from benchmark.common.output import Json


def measure(settings: Json, is_quick: bool) -> Hardware:
    """Measures on the device and in the dtype that an engine with these settings used."""
    import torch

    from baton.device.platforms import open_gpu, platform_of
    from baton.selftest import hardware

    platform = open_gpu(settings["base_gpu_id"]) if settings["device"] == "cuda" else platform_of(torch.device("cpu"))
    return hardware.measure(platform, getattr(torch, settings["dtype"]), is_quick)

"""What the device can do at best. Torch is imported late, so that the other parts' processes stay free of it."""

from common.output import Json

from baton.selftest.report import Hardware


def measure(settings: Json, is_quick: bool) -> Hardware:
    """On the device and in the type that an engine with these settings used."""
    import torch

    from baton.device.platforms import open_gpu, platform_of
    from baton.selftest import hardware

    platform = open_gpu(settings["base_gpu_id"]) if settings["device"] == "cuda" else platform_of(torch.device("cpu"))
    return hardware.measure(platform, getattr(torch, settings["dtype"]), is_quick)

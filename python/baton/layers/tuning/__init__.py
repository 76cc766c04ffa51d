"""Chooses, by timing them on the device while a model is built, between ways to run each of its products."""

import os
from functools import cache
from typing import TYPE_CHECKING

import torch

from baton.errors import StartupError

if TYPE_CHECKING:
    from baton.layers.tuning.chooser import Chooser

OUT_OF_TIME = "No time is left to choose kernels"  # the benchmarks look for it in the log


@cache
def chooser_for(device: torch.device, dtype: torch.dtype) -> "Chooser | None":
    """None where there is nothing to choose: the fused kernels are made for 16 bits on a GPU."""
    if device.type != "cuda" or dtype.itemsize != 2:
        return None
    # These import Triton, which a host without a GPU may lack.
    from baton.layers.tuning.chooser import Chooser
    from baton.layers.tuning.timer import GraphTimer
    from baton_kernel.overlap import can_overlap, set_overlap

    chooser = Chooser(device, dtype, torch.cuda.get_device_name(device), GraphTimer(device), _budget_seconds())
    if os.environ.get("BATON_OVERLAP_KERNELS") != "0" and can_overlap(device):
        set_overlap(chooser.overlap_wins())
    return None if os.environ.get("BATON_FUSE_PRODUCTS") == "0" else chooser


def _budget_seconds() -> int:
    text = os.environ.get("BATON_TUNING_SECONDS", "15")
    if not text.isdecimal():
        raise StartupError(f"BATON_TUNING_SECONDS must be a whole number of seconds, not {text!r}.")
    return int(text)

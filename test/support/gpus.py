"""The limits of common GPUs, and a way to run under them."""

from contextlib import contextmanager
from unittest.mock import patch

from baton_kernel import limits
from baton_kernel.limits import amd_limits, limits_of, nvidia_limits

GPUS = {
    found.target: found
    for found in (
        nvidia_limits(80, 108, 166_912),  # A100
        nvidia_limits(86, 84, 101_376),  # A40
        nvidia_limits(89, 128, 101_376),  # RTX 4090
        nvidia_limits(90, 132, 232_448),  # H100
        nvidia_limits(100, 148, 232_448),  # B200
        nvidia_limits(120, 170, 101_376),  # RTX 5090
        amd_limits("gfx90a", 104),  # MI210
        amd_limits("gfx942", 304),  # MI300X
        amd_limits("gfx950", 256),  # MI355X
    )
}


@contextmanager
def pretending(target):
    """`limits_of` gives this target's limits for a CPU or an NVIDIA GPU, however a module has imported it."""
    limits_of.cache_clear()
    try:
        with patch.object(limits, "nvidia_limits", lambda *_: GPUS[target]):
            yield GPUS[target]
    finally:
        limits_of.cache_clear()

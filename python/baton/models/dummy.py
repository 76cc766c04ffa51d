"""Made-up weights, for benchmarks."""

import zlib
from collections.abc import Mapping

import torch
from torch import Tensor

from baton.models.slots import Slot
from baton_kernel.fp8 import E4M3_MAX, Fp8
from baton_kernel.limits import limits_of

_NOISE_PERIOD = 1_048_573  # a prime, so that no two rows of a matrix start at the same place in the noise
_NOISE_PEAK = 0.035  # uniform, with the standard deviation of 0.02 that models start from


@torch.inference_mode()
def fill_dummy(slots: Mapping[str, Slot], device: torch.device) -> None:
    """Fills the slots with noise that depends only on their names and shapes, not on the process or the device."""
    period = torch.rand(_NOISE_PERIOD, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32)
    # Tiling is far quicker than drawing billions of numbers. With two periods, a window never wraps.
    unit = (2 * period - 1).repeat(2).to(device)
    noise, codes = unit * _NOISE_PEAK, (unit * E4M3_MAX).to(torch.float8_e4m3fn)
    scale = unit.new_full((1, 1), _NOISE_PEAK / E4M3_MAX)
    fp8_noise = Fp8(codes[None], scale, (1, len(codes))).to(limits_of(device).fp8_dtype)
    for name, slot in slots.items():
        for part in slot.parts:
            start = zlib.crc32(f"{name} {part.matrix} {part.rows} {part.columns}".encode())
            if isinstance(part.target, Fp8):
                _tile(part.target.values, fp8_noise.values[0], start)
                part.target.scales.copy_(fp8_noise.scales)
            elif name.endswith("norm.weight"):
                part.target.fill_(1)
            else:
                _tile(part.target, noise, start)


def _tile(target: Tensor, noise: Tensor, start: int) -> None:
    if target.numel() <= _NOISE_PERIOD:
        start %= _NOISE_PERIOD
        target.copy_(noise[start : start + target.numel()].view(target.shape))
        return
    rows_that_fit = _NOISE_PERIOD // target[0].numel()
    for part in torch.split(target, rows_that_fit) if rows_that_fit else target.unbind():
        _tile(part, noise, start)
        start += part.numel()

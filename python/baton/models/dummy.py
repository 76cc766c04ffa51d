"""Made-up weights, for benchmarks."""

import math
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
    """The noise depends only on a tensor's name and shape, so that workers of any topology hold the same model."""
    period = torch.rand(_NOISE_PERIOD, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32)
    # Tiling is far quicker than drawing billions of numbers. With two periods, a window never wraps.
    unit = (2 * period - 1).repeat(2).to(device)
    noise, codes = unit * _NOISE_PEAK, (unit * E4M3_MAX).to(torch.float8_e4m3fn)
    scale = unit.new_full((1, 1), _NOISE_PEAK / E4M3_MAX)
    fp8_noise = Fp8(codes[None], scale, (1, len(codes))).to(limits_of(device).fp8_dtype)
    for name, slot in slots.items():
        for part in slot.parts:
            row_size = math.prod(slot.shape[1:])
            start = zlib.crc32(name.encode()) + part.rows.start * row_size + (part.columns.start if part.columns else 0)
            if isinstance(part.target, Fp8):
                _tile(part.target.values, fp8_noise.values[0], start, row_size)
                part.target.scales.copy_(fp8_noise.scales)
            elif name.endswith("norm.weight"):
                part.target.fill_(1)
            else:
                _tile(part.target, noise, start, row_size)


def _tile(target: Tensor, noise: Tensor, start: int, row_size: int) -> None:
    """`row_size` is that of the whole tensor, of whose rows the target may hold only some columns."""
    if row_size > _NOISE_PERIOD:
        for number, row in enumerate(target):
            _tile(row, noise, start + number * row_size, row_size // len(row))
        return
    for rows in torch.split(target, _NOISE_PERIOD // row_size):
        start %= _NOISE_PERIOD
        window = noise[start : start + len(rows) * row_size].view(len(rows), row_size)
        rows.copy_(window[:, : math.prod(rows.shape[1:])].view(rows.shape))
        start += window.numel()

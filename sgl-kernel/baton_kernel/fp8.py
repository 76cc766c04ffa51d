"""Block-scaled FP8, the format of DeepSeek's and Qwen's quantized checkpoints."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

E4M3_MAX = 448.0
# Keeps the scale of an all-zero block, and its reciprocal, finite.
MIN_PEAK = 1e-30
_SIGN_BIT = 0x80


@dataclass(frozen=True)
class Fp8:
    """Block-scaled FP8 matrices: an element is its value times the scale of its block. Edge blocks may be ragged."""

    values: Tensor  # float8_e4m3fn, or the device's own FP8 type [..., N, K]
    scales: Tensor  # float32 [..., ceil(N / block[0]), ceil(K / block[1])]
    block: tuple[int, int]

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def __getitem__(self, index: int) -> "Fp8":
        """One matrix of a stack."""
        return Fp8(self.values[index], self.scales[index], self.block)

    def to(self, dtype: torch.dtype) -> "Fp8":
        """Converts exactly from float8_e4m3fn to a device's FP8 type."""
        if dtype == self.values.dtype:
            return self
        assert (self.values.dtype, dtype) == (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
        # The same code stands for half as much in e4m3fnuz, whose only NaN has the code of the negative zero.
        codes = self.values.view(torch.uint8)
        codes = codes.masked_fill(codes == _SIGN_BIT, 0).masked_fill_(codes | _SIGN_BIT == 0xFF, _SIGN_BIT)
        return Fp8(codes.view(dtype), 2 * self.scales, self.block)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        blocks = _cut(self.values.float(), self.block).mul_(self.scales[..., :, None, :, None])
        return _join(blocks, self.shape).to(dtype).contiguous()


def quantize(x: Tensor, block: tuple[int, int], dtype: torch.dtype = torch.float8_e4m3fn) -> Fp8:
    """Scales each block of `x` [..., N, K] so that its largest magnitude becomes the largest value of `dtype`."""
    blocks = _cut(x.float(), block)
    # Products with reciprocals round alike on every device, which torch's quotients do not.
    scales = blocks.abs().amax(dim=(-3, -1)).clamp_(min=MIN_PEAK).mul_(1 / torch.finfo(dtype).max)
    scaled = _join(blocks * scales.reciprocal()[..., :, None, :, None], x.shape)
    return Fp8(scaled.to(dtype).contiguous(), scales, block)


def _cut(x: Tensor, block: tuple[int, int]) -> Tensor:
    """Shape [..., blocks down, block[0], blocks across, block[1]], with zeros to fill the ragged blocks."""
    missing_rows, missing_columns = -x.shape[-2] % block[0], -x.shape[-1] % block[1]
    if missing_rows or missing_columns:
        x = pad(x, (0, missing_columns, 0, missing_rows))
    *stack, rows, columns = x.shape
    return x.reshape(*stack, rows // block[0], block[0], columns // block[1], block[1])


def _join(blocks: Tensor, shape: torch.Size) -> Tensor:
    return blocks.flatten(-2).flatten(-3, -2)[..., : shape[-2], : shape[-1]]

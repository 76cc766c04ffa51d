"""Block-scaled FP8, the quantization format that DeepSeek and Qwen publish."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from baton.core.arithmetic import cdiv
from baton.layers.linear import Fp8Linear
from baton.layers.quantization.base import QuantMethod, WeightSpec
from baton.utils.errors import StartupError
from baton_kernel.fp8 import E4M3_MAX, Fp8, quantize
from baton_kernel.limits import limits_of

_SCALES = "_scale_inv"
_KERNEL_BLOCK = 128
_MIN_COLUMNS = 32  # the narrowest GEMM that tensor cores take


class BlockFp8Method(QuantMethod):
    """FP8 (e4m3) weights with an fp32 scale for each block of `weight_block_size` rows and columns."""

    stored_dtype = "F8_E4M3"
    suffixes = (_SCALES,)

    @property
    def block(self) -> tuple[int, int]:
        assert self.config is not None
        down, across = self.config.settings["weight_block_size"]
        return down, across

    @property
    def takes_fp8_tokens(self) -> bool:
        return self.kernels is not None and self.block[1] == _KERNEL_BLOCK

    def create_weight(self, spec: WeightSpec) -> Fp8:
        """The blocks are made small enough that each lies within one block of a stored tensor."""
        down = math.gcd(_KERNEL_BLOCK, self.block[0], *spec.row_cuts)
        across = math.gcd(_KERNEL_BLOCK, self.block[1], spec.first_column)
        if self.block[1] % _MIN_COLUMNS:
            raise StartupError(
                f"weight_block_size in config.json is {self.block[1]} columns wide, and the FP8 kernels need a "
                f"multiple of {_MIN_COLUMNS}; quantize the model again in blocks of {_KERNEL_BLOCK}."
            )
        if across < _MIN_COLUMNS:
            raise StartupError(
                f"A rank's part of {spec.name} would have {across} columns under one FP8 scale, and needs "
                f"{_MIN_COLUMNS}; lower --tp, or spread the experts with --ep."
            )
        scales = torch.empty(_scales_shape(spec.shape, (down, across)), device=spec.device, dtype=torch.float32)
        values = torch.empty(spec.shape, device=spec.device, dtype=limits_of(spec.device).fp8_dtype)
        return Fp8(values, scales, (down, across))

    def view_rows(self, matrix: Fp8, start: int, count: int) -> Fp8:
        down = matrix.block[0]
        scales = matrix.scales[start // down : cdiv(start + count, down)]
        return Fp8(matrix.values[start : start + count], scales, matrix.block)

    def stored_shapes(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        return {"": shape, _SCALES: _scales_shape(shape, self.block)}

    def assemble(self, tensors: Mapping[str, Tensor]) -> Fp8:
        return Fp8(tensors[""], tensors[_SCALES].float(), self.block)

    def load_weight(
        self, target: Tensor | Fp8, source: Tensor | Fp8, rows: range, columns: range | None, device: torch.device
    ) -> None:
        """Works on the whole blocks around the region, so that scales do not depend on how a model is split."""
        block, wanted = self.block, (rows, columns or range(source.shape[1]))
        blocks = tuple(slice(w.start // size, cdiv(w.stop, size)) for w, size in zip(wanted, block, strict=True))
        around = tuple(slice(b.start * size, b.stop * size) for b, size in zip(blocks, block, strict=True))
        inside = tuple(slice(w.start - a.start, w.stop - a.start) for w, a in zip(wanted, around, strict=True))
        if isinstance(source, Fp8):
            quantized = Fp8(source.values[around].to(device), source.scales[blocks].to(device), block)
        else:
            quantized = quantize(source[around].to(device), block)
        if isinstance(target, Tensor):
            target.copy_(quantized.dequantize(target.dtype)[inside])
            return
        # Rounding is to e4m3fn everywhere, so that every platform holds the same numbers.
        quantized = quantized.to(target.values.dtype)
        target.values.copy_(quantized.values[inside])
        down, across = (
            torch.arange(cut.start, cut.stop, step, device=device) // size
            for cut, step, size in zip(inside, target.block, block, strict=True)
        )
        target.scales.copy_(quantized.scales[down[:, None], across])

    def dummy_noise(self, unit: Tensor, peak: float) -> Fp8:
        codes, scale = (unit * E4M3_MAX).to(torch.float8_e4m3fn), unit.new_full((1, 1), peak / E4M3_MAX)
        return Fp8(codes[None], scale, (1, len(codes))).to(limits_of(unit.device).fp8_dtype)

    def linear(self, weight: Fp8, bias: Tensor | None) -> Fp8Linear:
        assert self.kernels is not None
        return Fp8Linear(weight, bias, self.kernels)


def _scales_shape(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, ...]:
    return *shape[:-2], cdiv(shape[-2], block[0]), cdiv(shape[-1], block[1])

"""FP8 weights, with a scale for each block as DeepSeek and Qwen publish them, or for each channel or tensor."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from baton.core.arithmetic import cdiv
from baton.layers.linear import Fp8Linear, LinearLayer
from baton.layers.quantization.base import Shapes, Weight, WeightSpec
from baton.layers.quantization.weight_only import WeightOnlyMethod
from baton.utils.errors import StartupError
from baton_kernel.fp8 import E4M3_MAX, Fp8, quantize
from baton_kernel.limits import limits_of
from baton_kernel.quantized import Quantized, as_floats

_KERNEL_BLOCK = 128
_MIN_COLUMNS = 32  # the narrowest GEMM that tensor cores take


class BlockFp8Method(WeightOnlyMethod):
    """FP8 (e4m3) weights with a scale for each block of `weight_block_size` rows and columns.

    A GPU holds them as `Fp8`, for which it quantizes activations too. A CPU holds them as any weight-only format.
    """

    code = "e4m3"
    stored_dtype = "F8_E4M3"

    @property
    def block(self) -> tuple[int, int]:
        down, across = self.settings["weight_block_size"]
        return down, across

    @property
    def group_size(self) -> int:
        return self.block[1]

    @property
    def suffix(self) -> str:
        return str(self.settings.get("suffix", "_scale_inv"))

    @property
    def takes_fp8_tokens(self) -> bool:
        return self.kernels is not None and not self.panel_rows and not self.others and self.block[1] == _KERNEL_BLOCK

    def create_weight(self, spec: WeightSpec) -> Weight:
        """Allocates a stack whose blocks are small enough that each lies within one block of a stored tensor."""
        if self.panel_rows:
            return super().create_weight(spec)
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

    def view_rows(self, matrix: Weight, start: int, count: int) -> Weight:
        if self.panel_rows:
            return super().view_rows(matrix, start, count)
        down = matrix.block[0]
        scales = matrix.scales[start // down : cdiv(start + count, down)]
        return Fp8(matrix.values[start : start + count], scales, matrix.block)

    def stored_shapes(self, shape: tuple[int, ...]) -> Shapes:
        return {"": shape, self.suffix: _scales_shape(shape, self.block)}

    def stored_dtypes(self, suffix: str) -> Collection[str]:
        return (*super().stored_dtypes(suffix), "F8_E8M0", "U8") if suffix else super().stored_dtypes(suffix)

    def assemble(self, tensors: Mapping[str, Tensor]) -> Fp8:
        return Fp8(tensors[""], as_floats(tensors[self.suffix]), self.block)

    def load_weight(
        self,
        target: Tensor | Fp8 | Quantized,
        source: Tensor | Fp8,
        rows: range,
        columns: range | None,
        device: torch.device,
    ) -> None:
        """Loads a region from the whole blocks around it, so that scales do not depend on how a model is split."""
        if isinstance(target, Quantized) and target.code != self.code:
            raise StartupError("it has another scheme than the weight that it would replace")
        block = source.block if isinstance(source, Fp8) else self.block
        wanted = rows, columns or range(source.shape[1])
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
        quantized = quantized.to(target.values.dtype) if isinstance(target, Fp8) else quantized
        target.values.view(quantized.values.dtype).copy_(quantized.values[inside])
        own_block = target.block if isinstance(target, Fp8) else (1, target.group_size)
        down, across = (
            torch.arange(cut.start, cut.stop, step, device=device) // size
            for cut, step, size in zip(inside, own_block, block, strict=True)
        )
        target.scales.copy_(quantized.scales[down[:, None], across])

    def dummy_noise(self, unit: Tensor, peak: float) -> Weight:
        codes, scale = (unit * E4M3_MAX).to(torch.float8_e4m3fn), unit.new_full((1, 1), peak / E4M3_MAX)
        if self.panel_rows:
            return Quantized(codes[None].view(torch.uint8), scale, None, None, None, self.code, len(codes))
        return Fp8(codes[None], scale, (1, len(codes))).to(limits_of(unit.device).fp8_dtype)

    def linear(self, weight: Weight, bias: Tensor | None) -> LinearLayer:
        assert self.kernels is not None
        return super().linear(weight, bias) if self.panel_rows else Fp8Linear(weight, bias, self.kernels)


class RowFp8Method(BlockFp8Method):
    """FP8 weights with a scale for each row or for the tensor. They are held in blocks that repeat it."""

    @property
    def block(self) -> tuple[int, int]:
        return 1 if self.settings["by_channel"] else _KERNEL_BLOCK, _KERNEL_BLOCK

    def create_weight(self, spec: WeightSpec) -> Weight:
        """A row has one scale, so a rank's part may begin at any column."""
        return super().create_weight(replace(spec, first_column=0))

    def stored_shapes(self, shape: tuple[int, ...]) -> Shapes:
        return {"": shape, self.suffix: (*shape[:-2], shape[-2] if self.settings["by_channel"] else 1, 1)}

    def assemble(self, tensors: Mapping[str, Tensor]) -> Fp8:
        values = tensors[""]
        return Fp8(values, as_floats(tensors[self.suffix]).expand(*values.shape[:-1], 1), (1, values.shape[-1]))


def _scales_shape(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, ...]:
    return *shape[:-2], cdiv(shape[-2], block[0]), cdiv(shape[-1], block[1])

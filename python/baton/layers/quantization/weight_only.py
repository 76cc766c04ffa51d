"""The base of the weight-only formats, which are held as `Quantized`: 4 bits everywhere, and FP8 on a CPU."""

import math
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from baton.core.arithmetic import cdiv
from baton.layers.linear import LinearLayer, QuantizedLinear
from baton.layers.quantization.base import QuantMethod, Weight, WeightSpec
from baton.utils.errors import StartupError
from baton_kernel.quantized import INT4_ZERO, Code, Quantized

_MAX_GROUP = 128  # columns under one scale, so that a kernel's tile holds whole groups or lies within one
_MIN_GROUP = 8  # a word of codes


class WeightOnlyMethod(QuantMethod):
    """A format whose kernels widen the weights, and leave the activations as they are."""

    code: ClassVar[Code]
    scale_dtype: ClassVar[torch.dtype | None] = None  # one of 8 bits, if scales have no other
    has_zeros: ClassVar[bool] = False
    has_factors: ClassVar[bool] = False
    has_cpu_kernels = True
    has_expert_kernels = True

    @property
    def group_size(self) -> int | None:
        """The columns under one stored scale, or None for a whole row."""
        size: int | None = self.settings["group_size"]
        return size

    def holds(self, spec: WeightSpec) -> bool:
        return super().holds(spec) and (not self.panel_rows or self._own_group_size(spec) >= _MIN_GROUP)

    def create_weight(self, spec: WeightSpec) -> Weight:
        """Allocates a stack whose groups are small enough that each lies within one group of a stored tensor."""
        (matrices, rows, columns), size = spec.shape, self._own_group_size(spec)
        if size < _MIN_GROUP:
            raise StartupError(
                f"A rank's part of {spec.name} would have {columns} columns, and needs a multiple of {_MIN_GROUP}; "
                "lower --tp, or spread the experts with --ep."
            )

        def empty(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.empty((matrices, *shape), dtype=dtype, device=spec.device)

        groups, count = None, cdiv(columns, size)
        if self.settings.get("has_groups"):  # any column may be in any group, so a rank needs all their scales
            groups = empty(torch.int32, rows // math.gcd(rows, *spec.row_cuts), columns)
            count = cdiv(spec.stored_columns, self.group_size or spec.stored_columns)
        zeros = empty(self._zero_dtype, rows, count) if self._holds_zeros else None
        return Quantized(
            values=empty(torch.uint8, rows, columns if self.code == "e4m3" else columns // 2),
            scales=empty(self._scale_dtype(spec.stored_dtype), rows, count),
            zeros=zeros,
            factors=empty(torch.float32, rows, 1) if self.has_factors else None,
            groups=groups,
            code=self.code,
            group_size=size,
            panel_rows=self.panel_rows,
            takes_fp4_tokens=self.settings.get("takes_fp4_tokens", False),
        )

    def view_rows(self, matrix: Weight, start: int, count: int) -> Weight:
        def rows(part: Tensor) -> Tensor:
            each = len(matrix.values) // len(part)
            return part[start // each : cdiv(start + count, each)]

        return replace(matrix, **{name: rows(part) for name, part in matrix.tensors.items()})

    def dummy_noise(self, unit: Tensor, peak: float) -> Weight:
        """Dummy weights under a scale that is a power of two, which every type of scale holds exactly."""
        exponent = round(math.log2(peak / (8 if self.code == "int4" else 6)))
        dtype, one = self._scale_dtype(None), unit.new_ones((1, 1))
        return Quantized(
            values=(127.5 * (unit[None] + 1)).to(torch.uint8),
            scales=(one * (127 + exponent if dtype == torch.uint8 else 2.0**exponent)).to(dtype),
            zeros=INT4_ZERO * one if self._holds_zeros else None,
            factors=one if self.has_factors else None,
            groups=0 * one if self.settings.get("has_groups") else None,
            code=self.code,
            group_size=len(unit),
        )

    def check(self, name: str, weight: Weight) -> None:
        groups = weight.groups if isinstance(weight, Quantized) else None
        if groups is not None and not groups.is_meta and not bool((groups == groups[..., :1, :]).all()):
            raise StartupError(f"The g_idx of {name} differs from that of a projection with the same input.")

    def linear(self, weight: Weight, bias: Tensor | None) -> LinearLayer:
        assert self.kernels is not None
        return QuantizedLinear(weight, bias, self.kernels)

    def _own_group_size(self, spec: WeightSpec) -> int:
        size = math.gcd(_MAX_GROUP, self.group_size or 0, spec.first_column)
        return size if spec.shape[2] % _MIN_GROUP == 0 else 0

    def _scale_dtype(self, stored: torch.dtype | None) -> torch.dtype:
        if self.scale_dtype is None:
            return stored or torch.float32
        return torch.bfloat16 if self.panel_rows else self.scale_dtype  # it holds both 8-bit types exactly

    @property
    def _holds_zeros(self) -> bool:
        return bool(self.settings.get("has_zeros", self.has_zeros))

    @property
    def _zero_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.panel_rows else torch.uint8

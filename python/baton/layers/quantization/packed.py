"""Unquantized weights as the CPU's own kernels take them: packed, and in the checkpoint's 16 bits if it has no more."""

from typing import Any

import torch
from torch import Tensor

from baton.layers.linear import PackedLinear
from baton.layers.quantization.base import UnquantizedMethod, Weight, WeightSpec
from baton_kernel.cpp.library import library
from baton_kernel.packed import Packed


class PackedMethod(UnquantizedMethod):
    """Weights that load as plain ones do, and that `Parameters.seal` then packs in place."""

    def create_weight(self, spec: WeightSpec) -> Packed:
        values = torch.empty(spec.shape, device=spec.device, dtype=spec.stored_dtype or spec.dtype)
        return Packed(values, library().panel_rows)

    def view_rows(self, matrix: Weight, start: int, count: int) -> Tensor:
        return super().view_rows(matrix.values, start, count)

    def finish_loading(self, layer: Any, is_shared: bool) -> None:
        pass

    def reopen(self, layer: Any, is_shared: bool) -> None:
        pass

    def linear(self, weight: Weight, bias: Tensor | None) -> PackedLinear:
        assert self.kernels is not None
        return PackedLinear(weight, bias, self.kernels)

    def embed(self, tokens: Tensor, table: Weight) -> Tensor:
        assert self.kernels is not None
        return self.kernels.packed_embedding(tokens, table)

"""Linear layers (GEMMs), with plain, packed or quantized weights."""

import os
from typing import Any, Protocol

import torch
from torch import Tensor

from baton.device.platforms import platform_of
from baton_kernel import Kernels
from baton_kernel.fp8 import Fp8
from baton_kernel.packed import Packed
from baton_kernel.prologue_epilogue import Prologue
from baton_kernel.quantized import Quantized

# oneDNN chooses its packed layout for a typical number of rows; the layout serves any number.
_TYPICAL_ROWS = 16
# oneDNN, and torch in front of it, keep a kernel for each number of rows that they meet: hundreds of MiB in time.
# Both read their limit at first use. A step needs one kernel for each shape of weight.
for _limit in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_limit, "32")


class LinearLayer(Protocol):
    """A linear layer in any weight format."""

    weight: Any
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor: ...


class Linear:
    """A linear layer with a plain weight, on torch's matmul or, once packed, oneDNN's."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.weight = weight
        self.packed: Tensor | None = None  # if set, it stands in for the weight, whose storage may be empty
        self.bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        if self.packed is not None:
            product: Tensor = torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, "none", [], "")
            return product
        return torch.nn.functional.linear(x, self.weight, self.bias)

    def pack(self) -> None:
        """Lays a loaded weight out for the CPU, which would otherwise do so again in every GEMM."""
        has_onednn = torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
        if self.weight.is_cpu and self.weight.dtype == torch.float32 and has_onednn:
            self.packed = torch.ops.mkldnn._reorder_linear_weight(self.weight, _TYPICAL_ROWS)


class PackedLinear:
    """A linear layer on the CPU's own GEMM."""

    def __init__(self, weight: Packed, bias: Tensor | None, kernels: Kernels) -> None:
        self.weight = weight
        self.bias = bias
        self._kernels = kernels

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.packed_linear(x, self.weight, self.bias)


class Fp8Linear:
    """A linear layer with a block-scaled FP8 weight."""

    def __init__(self, weight: Fp8, bias: Tensor | None, kernels: Kernels) -> None:
        self.weight = weight
        self.bias = bias
        self._kernels = kernels

    def __call__(self, x: Tensor, prologue: Prologue = None, residual: Tensor | None = None) -> Tensor:
        """It takes the norm or activation before it too, since that kernel can quantize what it writes."""
        return self._kernels.fp8_linear(x, self.weight, self.bias, prologue, residual)


class QuantizedLinear:
    """A linear layer whose kernel widens its weight of 4 or 8 bits."""

    def __init__(self, weight: Quantized, bias: Tensor | None, kernels: Kernels) -> None:
        self.weight = weight
        self.bias = bias
        self._kernels = kernels

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.quantized_linear(x, self.weight, self.bias)


class JoinedLinear:
    """Projections of one input that are stored in different formats, and so cannot share a GEMM."""

    weight: None = None
    bias: Tensor | None = None

    def __init__(self, layers: list[LinearLayer]) -> None:
        self._layers = layers

    def __call__(self, x: Tensor) -> Tensor:
        return torch.cat([layer(x) for layer in self._layers], dim=1)


def fp32_matmul(x: Tensor, weight: Tensor) -> Tensor:
    """A matmul with an fp32 result, for those that must not be rounded to 16 bits, such as a router's."""
    if platform_of(x.device).has_cuda_libraries and x.dtype != torch.float32:
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    return torch.mm(x.float(), weight.float().T)

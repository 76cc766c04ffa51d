"""The FP8 GEMM on cuBLAS, for many tokens. Baton's own takes the few, and the weights that cuBLAS does not."""

import torch
from torch import Tensor

from baton_kernel.fp8 import Fp8
from baton_kernel.fp8_linear import fused
from baton_kernel.launch import cdiv
from baton_kernel.limits import limits_of
from baton_kernel.prologue_epilogue import Prologue

MIN_TOKENS = fused.MAX_FEW_TOKENS + 1
_BLOCK = 128, 128
_TOKEN_MULTIPLE = 16


def suits(device: torch.device) -> bool:
    cuda = tuple(map(int, (torch.version.cuda or "0").split(".")))
    return device.type == "cuda" and limits_of(device).target == "sm_90" and cuda >= (12, 9)


def takes(tokens: int, weight: Fp8) -> bool:
    """Whether cuBLAS runs this GEMM. It reads the scales of a row of blocks four at a time."""
    rows, depth = weight.shape
    return tokens >= MIN_TOKENS and weight.block == _BLOCK and rows % 16 == 0 and depth % (4 * _BLOCK[1]) == 0


def fp8_linear(
    x: Tensor, weight: Fp8, bias: Tensor | None, prologue: Prologue = None, residual: Tensor | None = None
) -> Tensor:
    if not takes(len(x), weight):
        return fused.fp8_linear(x, weight, bias, prologue, residual)
    # The rows of padding are never written, and reach only their own rows of the result.
    padded = fused.quantized_input(x, cdiv(len(x), _TOKEN_MULTIPLE) * _TOKEN_MULTIPLE, weight, prologue, residual)
    out = torch._scaled_mm(padded.values, weight.values.T, padded.scales, weight.scales.T, out_dtype=x.dtype)[: len(x)]
    return out if bias is None else out.add_(bias)

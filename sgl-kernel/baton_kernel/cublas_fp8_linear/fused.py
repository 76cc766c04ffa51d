"""cuBLAS's block-scaled FP8 GEMM, after our quantization. Torch raises RuntimeError where the GPU or CUDA lacks it."""

import torch
from torch import Tensor

from baton_kernel.cublas_fp8_linear.reference import BLOCK
from baton_kernel.fp8 import Fp8
from baton_kernel.launch import cdiv
from baton_kernel.quantize_tokens.fused import quantize_into

_TOKEN_MULTIPLE = 16


def cublas_fp8_linear(x: Tensor, weight: Fp8, bias: Tensor | None) -> Tensor:
    tokens, depth = x.shape
    # The rows of padding are never written, and reach only their own rows of the result.
    padded = cdiv(tokens, _TOKEN_MULTIPLE) * _TOKEN_MULTIPLE
    values = x.new_empty((padded, depth), dtype=weight.values.dtype)
    scales = x.new_empty((depth // BLOCK[1], padded), dtype=torch.float32).T
    quantize_into(Fp8(values, scales, (1, BLOCK[1])), x, None)
    out = torch._scaled_mm(values, weight.values.T, scales, weight.scales.T, out_dtype=x.dtype)[:tokens]
    return out if bias is None else out.add_(bias)

"""The block-scaled FP8 GEMM, in Triton.

A few tokens stay as they are, and the weights are widened to meet them. More are quantized, for FP8 tensor cores, on a
device that has them.
"""

from dataclasses import replace

from torch import Tensor

from baton_kernel.add_rms_norm.fused import add_rms_norm, add_rms_norm_into
from baton_kernel.dense_gemm import dense_gemm
from baton_kernel.fp8 import Fp8
from baton_kernel.fp8_casts import is_native_fp8
from baton_kernel.fp8_linear.reference import MAX_UNQUANTIZED_TOKENS
from baton_kernel.gated import activate_and_mul
from baton_kernel.prologue_epilogue import Prologue, RmsNorm
from baton_kernel.quantize_tokens.fused import empty_operand, quantize_into
from baton_kernel.tile_gemm import few_tokens_tile, many_tokens_tile

MAX_FEW_TOKENS = 32  # whose GEMM is bound by memory
_MIN_SPLIT_STEPS = 16  # an H100 runs shorter loops no sooner for being split


def fp8_linear(
    x: Tensor, weight: Fp8, bias: Tensor | None, prologue: Prologue = None, residual: Tensor | None = None
) -> Tensor:
    tokens, group = x.shape[0], weight.block[1]
    out = x.new_empty((tokens, weight.shape[0]))
    if tokens == 0:
        return out
    operand: Tensor | Fp8 = x
    if tokens > MAX_UNQUANTIZED_TOKENS and is_native_fp8(weight.values):
        operand = quantized_input(x, tokens, weight, prologue, residual)
    elif isinstance(prologue, RmsNorm):
        operand, _ = add_rms_norm(x, residual, *prologue)
    elif prologue is not None:
        operand = activate_and_mul(x, gelu=prologue == "gelu")
    tile = many_tokens_tile(group, weight)
    if tokens <= MAX_FEW_TOKENS:
        tile = replace(few_tokens_tile(group, stages=8), tokens=16 if tokens <= 16 else MAX_FEW_TOKENS)
    return dense_gemm(operand, weight, bias, out, tile, _MIN_SPLIT_STEPS)


def quantized_input(x: Tensor, rows: int, weight: Fp8, prologue: Prologue, residual: Tensor | None) -> Fp8:
    """The GEMM's input in the first of so many `rows`. One kernel gives it, whatever the prologue."""
    out = empty_operand(x, (rows, weight.shape[1]), weight.block[1])
    if not isinstance(prologue, RmsNorm):
        return quantize_into(out, x, activation=prologue)
    add_rms_norm_into(out, x, residual, *prologue)
    return out

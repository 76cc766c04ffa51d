"""FP8 quantization and GEMMs in Triton, against their references."""

from importlib import import_module
from unittest.mock import Mock

import pytest
import torch

from baton_kernel.fp8 import quantize
from baton_kernel.fp8_linear.reference import fp8_linear
from baton_kernel.prologue_epilogue import RmsNorm
from baton_kernel.quantize_tokens.reference import quantize_tokens
from support.stages import QUICK_INTEGRATION, missing, require
from unit.kernels.cases import same_bits
from unit.kernels.moe_cases import assert_rows_close, fused_module, scaled_mm, uneven_fp8

pytestmark = QUICK_INTEGRATION


def test_to_fp8_rounds_every_fp16_as_torch_does_but_saturates(target):
    require("triton")
    from unit.kernels.cast_kernels import round_to_fp8

    x = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=target.device).view(torch.float16).to(target.dtype)
    rounded = round_to_fp8(x, torch.float8_e4m3fn)
    assert torch.equal(rounded.float().isnan(), x.isnan())
    assert same_bits(rounded[~x.isnan()], x[~x.isnan()].float().clamp(-448, 448).to(torch.float8_e4m3fn))


@pytest.mark.parametrize(("width", "group"), [(50, 32), (576, 128), (7168, 128), (18432, 64)])
def test_quantize_tokens(target, width, group):
    x = target.randn(target.pick(3, 1031), width + 16)[:, :width]
    x *= 10 ** (6 * torch.rand(x.shape, device=target.device) - 4)
    x[1, :group] = 0
    expected = quantize_tokens(x, group)

    quantized = fused_module("quantize_tokens").quantize_tokens(x, group)

    assert quantized.block == (1, group)
    assert torch.equal(quantized.scales, expected.scales)
    assert same_bits(quantized.values, expected.values)


@pytest.mark.parametrize(
    ("small", "real", "block", "has_bias"),
    [
        ((1, 70, 150), (1, 24576, 1536), (128, 128), True),
        ((16, 40, 1100), (16, 576, 7168), (8, 32), True),
        ((17, 260, 256), (17, 7168, 2048), (128, 128), False),
        ((70, 50, 530), (70, 2112, 7168), (128, 64), False),
        ((65, 130, 70), (4099, 2736, 2048), (16, 64), True),
        ((130, 130, 32), (1030, 2048, 1376), (128, 32), False),
    ],
)
def test_fp8_linear(target, small, real, block, has_bias):
    """Even the interpreter's one SM splits the depth of the second case."""
    module = fused_module("fp8_linear")
    tokens, outputs, depth = target.pick(small, real)
    x = target.randn(tokens, depth + 16)[:, :depth]
    x.copy_(uneven_fp8(x.shape, (1, block[1]), target.device).dequantize(x.dtype))
    weight = uneven_fp8((outputs, depth), block, target.device, size=depth**-0.5)
    bias = target.randn(outputs) if has_bias else None
    seen = x if tokens <= module.MAX_UNQUANTIZED_TOKENS else quantize(x, (1, block[1])).dequantize(x.dtype)

    out = module.fp8_linear(x, weight, bias)

    # FP8 tensor cores add up a block with fewer bits than fp32 has.
    assert_rows_close(out, fp8_linear(seen, weight, bias), target.pick(2e-3, 1e-2))
    assert_rows_close(out, fp8_linear(x, weight, bias), 0.06)


@pytest.mark.parametrize("tokens", [3, 9, 70])
def test_fp8_linear_splits_its_depth_unevenly_on_a_large_gpu(target, monkeypatch, tokens):
    module, dense_gemm = fused_module("fp8_linear"), import_module("baton_kernel.dense_gemm")
    monkeypatch.setattr(dense_gemm, "sm_count", lambda device: 132)
    x = quantize(target.randn(tokens, 2680), (1, 32)).dequantize(target.dtype)
    weight, bias = uneven_fp8((70, 2680), (32, 32), target.device, size=0.02), target.randn(70)
    for _ in range(2):  # the first must leave its counters ready
        assert_rows_close(module.fp8_linear(x, weight, bias), fp8_linear(x, weight, bias), target.pick(2e-3, 1e-2))
    assert not dense_gemm._finished_splits(x.device).any()


@pytest.mark.parametrize(("tokens", "depth", "group"), [(3, 200, 128), (19, 200, 64), (19, 40, 128), (18, 1100, 128)])
@pytest.mark.parametrize("has_residual", [False, True])
def test_a_norm_in_the_gemm_gives_the_bits_of_one_before_it(target, fused, tokens, depth, group, has_residual):
    x, weight = target.randn(tokens, depth + 16)[:, :depth], uneven_fp8((40, depth), (128, group), target.device, 0.05)
    norm, residual = RmsNorm(1 + target.randn(depth) / 4, 1e-6), target.randn(tokens, depth) if has_residual else None
    normed, summed = fused.add_rms_norm(x, residual.clone() if has_residual else None, *norm)
    assert same_bits(fused.fp8_linear(x, weight, None, norm, residual), fused.fp8_linear(normed, weight, None))
    assert not has_residual or same_bits(residual, summed)


@pytest.mark.parametrize(("tokens", "activation"), [(3, "silu"), (18, "silu"), (18, "gelu")])
def test_an_activation_in_the_gemm_gives_the_bits_of_one_before_it(target, fused, tokens, activation):
    x, weight = target.randn(tokens, 2 * 200), uneven_fp8((40, 200), (128, 128), target.device, 0.05)
    out = fused.fp8_linear(x, weight, None, activation)
    assert same_bits(out, fused.fp8_linear(getattr(fused, f"{activation}_and_mul")(x), weight, None))
    assert_rows_close(out, fp8_linear(x, weight, None, activation), 0.1)


@pytest.mark.parametrize(
    ("small", "real", "is_taken"),
    [
        ((259, 144, 512), (4099, 2112, 7168), True),
        ((256, 16, 1024), (256, 6144, 4096), True),
        ((19, 16, 512), (32, 6144, 4096), False),
        ((256, 16, 128), (512, 7168, 2304), False),
    ],
)
def test_cublas_takes_the_large_gemms_that_it_can(target, monkeypatch, small, real, is_taken):
    cublas = require("baton_kernel.fp8_linear.cublas")
    if target.device != "cpu" and not cublas.suits(torch.device(target.device)):
        missing("cuBLAS has these scales only on Hopper")
    monkeypatch.setattr(
        torch, "_scaled_mm", gemm := Mock(wraps=scaled_mm if target.device == "cpu" else torch._scaled_mm)
    )
    tokens, outputs, depth = target.pick(small, real)
    x = uneven_fp8((tokens, depth), (1, 128), target.device).dequantize(target.dtype)
    weight, bias = uneven_fp8((outputs, depth), (128, 128), target.device, depth**-0.5), target.randn(outputs)
    expected = fp8_linear(quantize(x, (1, 128)).dequantize(x.dtype), weight, bias)
    assert_rows_close(cublas.fp8_linear(x, weight, bias), expected, target.pick(2e-3, 1e-2))
    assert gemm.called == is_taken


def test_no_tokens(target):
    x, weight = target.randn(0, 64), uneven_fp8((48, 64), (128, 32), target.device)
    assert fused_module("fp8_linear").fp8_linear(x, weight, None).shape == (0, 48)
    assert fused_module("quantize_tokens").quantize_tokens(x, 32).scales.shape == quantize_tokens(x, 32).scales.shape

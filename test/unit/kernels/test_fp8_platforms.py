"""FP8 under the limits of other GPUs: sm_80 has no FP8 type, and that of gfx942 is e4m3fnuz."""

import pytest
import torch

from baton_kernel.fp8 import Fp8, quantize
from baton_kernel.prologue_epilogue import RmsNorm
from support.gpus import pretending
from support.stages import QUICK_INTEGRATION, require
from unit.kernels.cases import REFERENCE, Target, paged_sequences, same_bits
from unit.kernels.moe_cases import assert_rows_close, random_choices, uneven_fp8
from unit.kernels.test_cache_writes import WRITERS, Writer

pytestmark = QUICK_INTEGRATION

E4M3, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
CODES = torch.arange(256, dtype=torch.uint8)
CPU_FP32 = Target("cpu", torch.float32)


def teach_the_interpreter_fnuz(monkeypatch):
    """It converts and multiplies the type, but leaves it out of one table of names."""
    interpreter = require("triton.runtime.interpreter")
    patch_core = interpreter._patch_lang_core

    def patch_with_fnuz(lang, scope):
        patch_core(lang, scope)
        to_ir = lang.dtype.to_ir
        scope.set_attr(lang.dtype, "to_ir", lambda self, builder: self if self.is_fp8e4b8() else to_ir(self, builder))

    monkeypatch.setattr(interpreter, "_patch_lang_core", patch_with_fnuz)


@pytest.fixture(
    params=[
        pytest.param(("sm_80", CPU_FP32), id="sm_80"),
        pytest.param(("gfx942", CPU_FP32), id="gfx942"),
        pytest.param(("sm_80", Target("cpu", torch.float16)), id="sm_80-fp16", marks=pytest.mark.stage("integration")),
        # A Hopper GPU can run what an A100 would.
        pytest.param(("sm_80", Target("cuda", torch.bfloat16)), id="sm_80-gpu", marks=pytest.mark.stage("1-gpu")),
    ]
)
def platform(request, monkeypatch):
    name, target = request.param
    teach_the_interpreter_fnuz(monkeypatch)
    with pretending(name) as limits:
        yield limits, target


@pytest.fixture
def limits(platform):
    return platform[0]


@pytest.fixture
def target(platform):
    return platform[1]


def assert_same_numbers(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)


def test_every_code_keeps_its_value_in_fnuz():
    weight = Fp8(CODES.view(E4M3).view(2, 128), torch.tensor([[0.3], [7e-5]]), (1, 128))
    held = weight.to(FNUZ)
    assert held.values.dtype == FNUZ
    assert_same_numbers(held.dequantize(torch.float32), weight.dequantize(torch.float32))


def test_every_code_of_e4m3_is_widened_exactly(target):
    from unit.kernels.cast_kernels import widen_to_fp16

    codes = CODES.to(target.device).view(E4M3)
    wide, expected = widen_to_fp16(codes), codes.half()
    assert_same_numbers(wide, expected)
    assert same_bits(wide[~wide.isnan()], expected[~wide.isnan()])  # the sign of zero too


def test_every_fp16_is_rounded_as_torch_does_but_saturates(limits, target):
    from unit.kernels.cast_kernels import round_to_fp8

    x = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=target.device).view(torch.float16).to(target.dtype)
    for dtype in {E4M3, limits.fp8_dtype}:
        rounded, largest = round_to_fp8(x, dtype), torch.finfo(dtype).max
        assert torch.equal(rounded.float().isnan(), x.isnan())
        assert same_bits(rounded[~x.isnan()], x[~x.isnan()].float().clamp(-largest, largest).to(dtype))


def test_tokens_are_quantized_to_the_type_of_the_device(fused, limits, target):
    x = target.randn(3, 200) * 10 ** (6 * torch.rand(3, 200, device=target.device) - 4).to(target.dtype)
    quantized, expected = fused.quantize_tokens(x, 64), REFERENCE.quantize_tokens(x, 64)
    assert quantized.values.dtype == expected.values.dtype == limits.fp8_dtype
    assert quantized.values.float().abs().max() == torch.finfo(limits.fp8_dtype).max
    assert same_bits(quantized.values, expected.values) and torch.equal(quantized.scales, expected.scales)


@pytest.mark.parametrize("tokens", [3, 70])
def test_a_dense_gemm_quantizes_tokens_only_for_fp8_arithmetic(fused, limits, target, tokens):
    x, bias = target.randn(tokens, 300), target.randn(140)
    weight = uneven_fp8((140, 300), (128, 128), target.device, size=0.05)
    is_quantized = limits.has_fp8_arithmetic and tokens > 16
    seen = quantize(x, (1, 128), limits.fp8_dtype).dequantize(x.dtype) if is_quantized else x
    out = fused.fp8_linear(x, weight.to(limits.fp8_dtype), bias)
    assert_rows_close(out, REFERENCE.fp8_linear(seen, weight, bias), target.pick(2e-3, 1e-2))


@pytest.mark.parametrize("tokens", [1, 3])
def test_project(fused, limits, target, tokens):
    x, norm = target.randn(tokens, 96), RmsNorm(1 + target.randn(96) / 4, 1e-5)
    weight = uneven_fp8((32, 96), (8, 32), target.device, size=0.1)
    tiles = require("baton_kernel.project.tiles").tiles_for(tokens, 32, 96, 32, limits)
    expected, _ = REFERENCE.project(x, None, norm, weight, None, "silu", tiles[0])
    for tile in tiles:
        out, _ = fused.project(x, None, norm, weight.to(limits.fp8_dtype), None, "silu", tile)
        target.assert_close(out, expected, magnitude=4)


@pytest.mark.parametrize(("tokens", "arrives_quantized"), [(3, False), (20, False), (20, True)])
def test_experts(fused, limits, target, monkeypatch, tokens, arrives_quantized):
    x, routes = target.randn(tokens, 256), random_choices(tokens, 2, 2, target.device)
    matrices = [uneven_fp8(shape, (64, 64), target.device, size=0.1) for shape in ((2, 128, 256), (2, 256, 64))]
    if arrives_quantized:
        x = fused.quantize_tokens(x, 128)
        if target.device == "cpu":  # The activations would be bf16, in which the interpreter cannot multiply.
            monkeypatch.setattr("baton_kernel.run_experts.fused.result_dtype", lambda *_: target.dtype)
            monkeypatch.setattr("baton_kernel.run_experts.reference.result_dtype", lambda *_: target.dtype)
    out = fused.run_experts(x, *routes, *(matrix.to(limits.fp8_dtype) for matrix in matrices), tokens)
    # Rounding both GEMMs' activations to FP8 costs far more than any other rounding.
    tolerance = 0.12 if limits.has_fp8_arithmetic else 2e-2 if out.dtype == torch.bfloat16 else 3e-3
    assert_rows_close(out, REFERENCE.run_experts(x, *routes, *matrices), tolerance)


@WRITERS
def test_the_cache_is_written_as_e4m3fn(fused, target, name):
    writer = Writer(name, target.device, E4M3, torch.int64)
    writer.x[0] *= 1e4
    writer.check(lambda: writer.run(fused, writer.kv_pool), (0, -1, 8))


def test_attention_reads_the_cache_as_e4m3fn(fused, target):
    *caches, table, rows, lengths = paged_sequences(target, [37, 6], 1, 6, 48)
    keys, values = (cache.to(E4M3) for cache in caches)
    q, pages = target.randn(9, 4, 48), (table, rows, lengths)
    calls = {
        "prefill_attention": (q, keys, values, *pages, target.indices([0, 5, 9]), 0.2),
        "decode_attention": (q[:2], keys, values, *pages, 0.2),
        "latent_decode": (*q[:2].split([32, 16], dim=2), keys, *pages, 0.2),
    }
    for name, arguments in calls.items():
        target.assert_close(getattr(fused, name)(*arguments), getattr(REFERENCE, name)(*arguments))

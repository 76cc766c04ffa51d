"""The NVFP4 GEMM on cuBLAS. On a CPU, torch's own checks and its own emulation of the format stand in for cuBLAS."""

import runpy
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest
import torch

from baton.device.platforms import platform_of
from baton.parallel.groups import GroupCoordinator
from baton.selection.kernels import KernelOperations
from baton.selection.selector import Selector
from baton_kernel import load_kernels
from baton_kernel.quantized import nibbles
from support.stages import require
from unit.kernels.cases import REFERENCE, Target
from unit.kernels.moe_cases import assert_rows_close
from unit.kernels.quantized_cases import random_quantized

INTEGRATION, ON_GPU = pytest.mark.stage("integration"), pytest.mark.stage("1-gpu")
FP8 = torch.float8_e4m3fn
_scaled_mm = torch._scaled_mm


@pytest.fixture
def cublas():
    require("triton")
    return require("baton_kernel.quantized_linear.cublas")


@pytest.fixture(scope="module")
def formats():
    """The helpers with which torch tests this GEMM. They need none of the test runner that their module imports."""
    with patch.dict(sys.modules, {"torch.testing._internal.common_utils": Mock()}):
        return SimpleNamespace(**runpy.run_path(Path(torch.__file__).parent / "testing/_internal/common_quantized.py"))


@pytest.fixture(
    params=[
        pytest.param(Target("cpu", torch.float16), id="double", marks=INTEGRATION),
        pytest.param(Target("cuda", torch.bfloat16), id="gpu-bf16", marks=ON_GPU),
        pytest.param(Target("cuda", torch.float16), id="gpu-fp16", marks=ON_GPU),
    ]
)
def target(request, cublas):
    if request.param.device == "cuda" and not (torch.cuda.is_available() and cublas.suits(torch.device("cuda"))):
        pytest.skip("only Blackwell has NVFP4 arithmetic")  # no failure, since the stage's runners are Hoppers
    return request.param


@pytest.fixture
def gemm(target, cublas, formats, monkeypatch):
    """`torch._scaled_mm`, which records its calls, and takes over from fewer tokens in the interpreter."""

    def plain(codes, scales):
        values = formats._floatx_unpacked_to_f32(nibbles(codes), 2, 1)
        return values * formats.from_blocked(values, scales.float(), 16).repeat_interleave(16, dim=1)

    def double(a, b, a_scales, b_scales, out_dtype):
        _scaled_mm(*(each.to("meta") for each in (a, b, a_scales, b_scales)), out_dtype=out_dtype)
        assert all(each.data_ptr() % 16 == 0 for each in (a, b, a_scales, b_scales))
        assert a.dtype == b.dtype == torch.float4_e2m1fn_x2 and a_scales.dtype == b_scales.dtype == FP8
        return (plain(a.view(torch.uint8), a_scales) @ plain(b.view(torch.uint8).T, b_scales).T).to(out_dtype)

    monkeypatch.setattr(torch, "_scaled_mm", Mock(wraps=double if target.device == "cpu" else _scaled_mm))
    monkeypatch.setattr(cublas, "MIN_TOKENS", target.pick(4, cublas.MIN_TOKENS))
    monkeypatch.setattr(cublas, "_BLOCK", target.pick(128, cublas._BLOCK))
    return torch._scaled_mm


def calibrated(outputs, depth, device="cpu", group_size=16):
    return replace(
        random_quantized("nvfp4", outputs, depth, group_size=group_size, device=device), takes_fp4_tokens=True
    )


def rounded(formats, x):
    """Tokens in NVFP4, by torch's casts."""
    groups = x.cpu().float().unflatten(1, (-1, 16))
    factors = groups.abs().amax((1, 2), keepdim=True) / (6 * 448)
    steps = (groups.abs().amax(2, keepdim=True) / (6 * factors)).to(FP8).float() * factors
    codes = formats._f32_to_floatx_unpacked((groups * (1 / steps)).nan_to_num(0, 0, 0), 2, 1)
    return (formats._floatx_unpacked_to_f32(codes, 2, 1) * steps).nan_to_num().flatten(1).to(x.device)


@pytest.mark.parametrize(
    ("small", "real", "has_bias"),
    [((133, 256, 192), (4099, 7168, 18432), False), ((5, 128, 64), (256, 128, 4160), True)],
)
def test_it_multiplies_the_tokens_as_torch_rounds_them(cublas, formats, target, gemm, small, real, has_bias):
    tokens, outputs, depth = target.pick(small, real)
    weight, bias = calibrated(outputs, depth, target.device), target.randn(outputs) if has_bias else None
    x = target.randn(tokens, depth + 8)[:, 8:]
    x *= 2.0 ** torch.randint(-6, 9, (tokens, 1), device=target.device)
    x[0], x[1, :16], x[2, 5] = 0, 0, 3000
    actual = cublas.quantized_linear(x, weight, bias)
    expected = REFERENCE.quantized_linear(rounded(formats, x), weight, None if bias is None else bias.float())
    assert_rows_close(actual, expected.to(x.dtype), target.pick(1e-2, 4e-2))  # a GPU divides inexactly
    assert gemm.call_args.args[1].data_ptr() == weight.values.data_ptr()


@INTEGRATION
@pytest.mark.parametrize("target", [Target("cpu", torch.float16)], indirect=True)  # where division is exact
def test_ties_go_to_the_even_code(cublas, formats, target, gemm):
    x = torch.arange(-32, 32, device=target.device).div(4).clamp(-6, 6).repeat(cublas.MIN_TOKENS, 2)
    x[:, 64:] = x[:, 64:].roll(1, 1)
    x[:, ::16] = 6
    cublas.quantized_linear((448 * x).to(target.dtype), calibrated(128, 128, target.device), None)
    codes = nibbles(gemm.call_args.args[0].view(torch.uint8))[: len(x)]
    assert torch.equal(codes.cpu(), formats._f32_to_floatx_unpacked(x.cpu(), 2, 1))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_token_that_is_not_finite_spoils_only_itself(cublas, target, gemm):
    x, weight = target.randn(cublas.MIN_TOKENS, 64), calibrated(128, 64, target.device)
    clean = cublas.quantized_linear(x, weight, None)
    x[0, 7], x[1, 40] = torch.nan, torch.inf
    spoiled = cublas.quantized_linear(x, weight, None)
    assert spoiled[:2].isnan().all() and torch.equal(spoiled[2:], clean[2:])


def test_it_takes_only_many_tokens_of_a_calibrated_weight_in_whole_tiles(cublas):
    x, weight = torch.empty(256, 64, dtype=torch.bfloat16), calibrated(128, 64)
    others = (
        replace(weight, takes_fp4_tokens=False),
        calibrated(64, 64),
        calibrated(128, 96),
        calibrated(128, 64, "cpu", 8),
    )
    assert cublas.takes(x, weight)
    assert not any(cublas.takes(*pair) for pair in ((x[1:], weight), (x.float(), weight), *((x, w) for w in others)))


@pytest.mark.parametrize(
    ("tokens", "takes_fp4_tokens", "error", "rejected"),
    [
        (256, True, 0.12, []),
        (256, True, 0.3, ["cublas"]),
        (255, True, 0.12, ["cublas"]),
        (256, False, 0.12, ["cublas"]),
    ],
)
def test_a_start_allows_for_the_rounding_only_where_it_happens(
    cublas, monkeypatch, tokens, takes_fp4_tokens, error, rejected
):
    def inexact(*arguments):
        return (1 + error) * REFERENCE.quantized_linear(*arguments)

    monkeypatch.setattr(cublas, "suits", lambda device: True)
    for module in (cublas, cublas.fused):
        monkeypatch.setattr(module, "quantized_linear", inexact)
    selector, kernels = Selector(platform_of(torch.device("cpu")), GroupCoordinator(), 0), load_kernels("torch")
    KernelOperations(selector, kernels, torch.bfloat16, f"{tokens} {takes_fp4_tokens} {error}", "triton").put_on_trial()
    weight = replace(calibrated(128, 64), takes_fp4_tokens=takes_fp4_tokens)
    for _ in range(2):  # the second call tries Triton's, if cuBLAS has given way
        kernels.quantized_linear(torch.randn(tokens, 64).bfloat16(), weight, None)
    assert list(selector.choices()["quantized_linear"].rejected) == rejected + ["triton"] * bool(rejected)

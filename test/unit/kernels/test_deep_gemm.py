"""The adapters of DeepGEMM, through its own Python layer. On a CPU, a stand-in takes the compiled library's place."""

import sys
import sysconfig
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from baton_kernel import deep_gemm
from baton_kernel.fp8 import Fp8
from baton_kernel.run_experts.reference import run_experts
from support.gpus import GPUS
from support.stages import missing, require
from support.tools import Tool
from unit.kernels.moe_cases import assert_rows_close, expected_of_masked, masked_tokens, random_choices, uneven_fp8

BLOCK_M, QUANTIZATION = 128, 0.12


def check_operands(a, a_scales, b, b_scales, d, groups):
    """What the library's C++ asserts on Hopper, and the layout of scales that saves it a copy."""
    (*stack, m, k), (experts, n, _) = a.shape, b.shape
    assert (a.dtype, b.dtype, d.dtype) == (torch.float8_e4m3fn, torch.float8_e4m3fn, torch.bfloat16)
    assert (a_scales.dtype, b_scales.dtype, groups.dtype) == (torch.float32, torch.float32, torch.int32)
    assert all(tensor.is_contiguous() for tensor in (a, b, b_scales, d, groups, a_scales.mT))
    assert (b.shape[2], d.shape, groups.shape) == (k, (*stack, m, n), (experts,)) and m % BLOCK_M == 0
    assert (a_scales.shape, b_scales.shape) == ((*stack, m, k // 128), (experts, n // 128, k // 128))


def multiply(a, a_scales, b, b_scales, d, start, end):
    """Its kernels store whole tiles, with junk past the end."""
    rows = Fp8(a[start:end], a_scales[start:end], (1, 128)).dequantize(torch.float32)
    d[start : end + -end % BLOCK_M] = torch.nan
    d[start:end] = rows @ Fp8(b, b_scales, (128, 128)).dequantize(torch.float32).T


def masked(a, a_scales, b, b_scales, d, counts, expected_m, *options):
    check_operands(a, a_scales, b, b_scales, d, counts)
    assert options == (None, None, None, "nk", False) and type(expected_m) is int and expected_m > 0
    for expert, count in enumerate(counts.tolist()):
        multiply(a[expert], a_scales[expert], b[expert], b_scales[expert], d[expert], 0, count)


def contiguous(a, a_scales, b, b_scales, d, ends, *options):
    check_operands(a, a_scales, b, b_scales, d, ends)
    assert options[:-1] == (None, None, None, "nk", False, True, True) and options[-1] > 0
    for expert, (last, end) in enumerate(zip([0, *ends.tolist()], ends.tolist(), strict=False)):
        multiply(a, a_scales, b[expert], b_scales[expert], d, last + -last % BLOCK_M, end)


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=pytest.mark.stage("integration")),
        pytest.param("cuda", marks=pytest.mark.stage("1-gpu")),
    ]
)
def device(request, monkeypatch):
    if request.param == "cuda":
        if not (torch.cuda.is_available() and deep_gemm.suits(torch.device("cuda"))):
            missing("needs DeepGEMM, nvcc and Hopper")
        yield "cuda"
        return
    folder = Tool(Path(__file__).parent / "pins" / "deep-gemm.txt").python.parents[1]
    compiled = Mock(m_grouped_fp8_fp4_gemm_nt_masked=masked, m_grouped_fp8_fp4_gemm_nt_contiguous=contiguous)
    monkeypatch.syspath_prepend(sysconfig.get_path("purelib", "venv", {"base": folder}))
    monkeypatch.setitem(sys.modules, "tvm_ffi", Mock(load_module=lambda path: compiled))
    monkeypatch.setenv("CUDA_HOME", str(folder))
    yield "cpu"
    for name in [name for name in sys.modules if name.partition(".")[0] == "deep_gemm"]:
        del sys.modules[name]


@pytest.fixture
def gemms(device, monkeypatch):
    """Notes the library's GEMMs. Baton's own kernels, which take the other calls, have their own tests."""
    calls = Mock()
    for name in ("masked", "contiguous"):
        attribute = f"m_grouped_fp8_gemm_nt_{name}"
        getattr(calls, name).side_effect = getattr(deep_gemm.library(), attribute)
        monkeypatch.setattr(deep_gemm.library(), attribute, getattr(calls, name))
    for name in ("run_experts", "run_masked_experts"):
        monkeypatch.setattr(require(f"baton_kernel.{name}.fused"), name, calls.own)
    return calls


def matrices(device, experts, hidden=256, inner=128, block=(128, 128)):
    shapes = (experts, 2 * inner, hidden), (experts, hidden, inner)
    return [uneven_fp8(shape, block, device, size=shape[2] ** -0.5) for shape in shapes]


def test_the_masked_layout_goes_to_the_library_as_it_arrives(device, gemms):
    (x, counts, counted), weights = masked_tokens(device, [3, 0, 128, 17], 128, 256), matrices(device, 4)
    run = require("baton_kernel.run_masked_experts.deep_gemm").run_masked_experts
    assert_rows_close(run(x, counts, *weights, 0.25)[counted], expected_of_masked(x, counted, *weights), QUANTIZATION)
    (values, scales), _, _, given, _ = gemms.masked.call_args_list[0].args
    assert values is x.values and scales is x.scales and given is counts and gemms.masked.call_count == 2


def test_many_tokens_are_sorted_into_the_contiguous_layout(device, gemms):
    x, weights = uneven_fp8((140, 256), (1, 128), device), matrices(device, 4)
    ids, shares = random_choices(140, 4, 2, device)
    ids[:, 0], ids[ids == 1] = 2, -1  # one expert gets over a tile, and one nothing
    ids[::20], x.scales[::20] = -1, torch.nan
    out = require("baton_kernel.run_experts.deep_gemm").run_experts(x, ids, shares, *weights, 70)
    assert_rows_close(out, run_experts(x, ids, shares, *weights), QUANTIZATION)
    assert gemms.contiguous.call_count == 2


@pytest.mark.parametrize(("room", "block", "load"), [(64, (128, 128), 1), (128, (64, 128), 100)])
def test_batons_own_kernels_take_what_the_library_cannot(device, gemms, room, block, load):
    (x, counts, _), weights = masked_tokens(device, [3, 1], room, 256), matrices(device, 2, block=block)
    require("baton_kernel.run_masked_experts.deep_gemm").run_masked_experts(x, counts, *weights, load)
    routes = random_choices(room, 2, 1, device)
    require("baton_kernel.run_experts.deep_gemm").run_experts(x[0], *routes, *weights, load)
    assert [name for name, _, _ in gemms.mock_calls] == ["own", "own"]


@pytest.mark.parametrize(
    ("target", "has_nvcc", "is_installed"),
    [("sm_90", True, True), ("sm_100", True, True), ("sm_90", False, True), ("sm_90", True, False)],
)
def test_it_suits_only_hopper_with_the_library_and_nvcc(monkeypatch, tmp_path, target, has_nvcc, is_installed):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "nvcc").touch(0o755 if has_nvcc else 0o644)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(deep_gemm, "limits_of", lambda device: GPUS[target])
    monkeypatch.setattr(deep_gemm, "find_spec", lambda name: is_installed)
    assert deep_gemm.suits(torch.device("cuda")) == (target == "sm_90" and has_nvcc and is_installed)

"""What counts as agreeing with the reference."""

import math

import pytest
import torch

from baton.device.platforms import platform_of
from baton.parallel.groups import GroupCoordinator
from baton.selection.compare import MANY_ROUNDINGS, ONE_ROUNDING, Mismatch, assert_close, tolerance_for
from baton.selection.kernels import KernelOperations
from baton.selection.selector import Selector
from baton.utils.errors import StartupError
from baton_kernel import load_kernels
from baton_kernel.fp8 import quantize
from support.planted import plant, wrong_result


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_rounding_passes_and_one_wrong_row_does_not(seed, dtype):
    generator = torch.Generator().manual_seed(seed)
    rows, width = (int(size) for size in torch.randint(8, 300, (2,), generator=generator))
    exact = torch.randn(rows, width, generator=generator, dtype=torch.float64) * 10.0 ** (seed % 5 - 2)
    exact[:, 0] *= 30  # an outlying channel, as real activations have
    expected, noise = (
        exact.to(dtype),
        1 + torch.finfo(dtype).eps * (2 * torch.rand(rows, width, generator=generator) - 1),
    )
    assert_close(actual := (exact * noise).to(dtype), expected, tolerance_for(dtype, ONE_ROUNDING))
    actual[int(exact.norm(dim=1).argmax())] *= 0.8
    with pytest.raises(Mismatch, match=r"relative error of 0\.(19|2)"):
        assert_close(actual, expected, tolerance_for(dtype, MANY_ROUNDINGS))


@pytest.mark.parametrize("special", [math.nan, math.inf])
def test_what_is_not_finite_must_be_so_on_both_sides(special):
    finite, other = torch.ones(2, 100, 8).unbind()
    other[3, 3] = special
    assert assert_close(other, other.clone(), 0) == 0
    for pair in ((finite, other), (other, finite)):
        with pytest.raises(Mismatch, match="NaN or infinity"):
            assert_close(*pair, 0.25, tied_rows=10)


@pytest.mark.parametrize("actual", [torch.ones(3, 2), torch.ones(2, 3, dtype=torch.float16)])
def test_another_shape_or_type_does_not_agree(actual):
    with pytest.raises(Mismatch, match="it gave"):
        assert_close(actual, torch.ones(2, 3), 1)


def on_trial(monkeypatch, **faults):
    plant(monkeypatch, **faults)
    selector, kernels = Selector(platform_of(torch.device("cpu")), GroupCoordinator(), 0), load_kernels("torch")
    KernelOperations(selector, kernels, torch.float32, "any", own_kind="triton").put_on_trial()
    return selector, kernels


@pytest.mark.parametrize("is_wrong", [False, True])
def test_quantized_tokens_are_compared_by_their_values(monkeypatch, is_wrong):
    selector, kernels = on_trial(monkeypatch, **{"quantize_tokens": wrong_result} if is_wrong else {})
    x = torch.randn(5, 256)
    torch.testing.assert_close(kernels.quantize_tokens(x, 128).dequantize(x.dtype), x, rtol=0.07, atol=1e-4)
    assert bool(selector.choices()["quantize_tokens"].rejected) == is_wrong


@pytest.mark.parametrize("row", [0, 1])
def test_masked_experts_may_leave_anything_only_past_their_counts(monkeypatch, row):
    def spoils(kernel):
        return wrong_result(kernel, lambda rows: rows.index_fill(1, torch.tensor([row]), math.nan))

    selector, kernels = on_trial(monkeypatch, run_masked_experts=spoils)
    matrices, counts = (torch.randn(2, 16, 4), torch.randn(2, 4, 8)), torch.tensor([1, 0], dtype=torch.int32)
    kernels.run_masked_experts(torch.randn(2, 2, 4), counts, *matrices, 1)
    assert bool(selector.choices()["run_masked_experts"].rejected) == (row == 0)


@pytest.mark.parametrize(
    ("suits", "unwanted", "fault", "chosen"),
    [
        (True, (), None, "cublas"),
        (True, (), wrong_result, "triton"),
        (False, (), None, "triton"),
        (True, ["cublas"], None, "triton"),
    ],
)
def test_a_vendors_kernel_goes_first_where_it_suits_and_agrees(monkeypatch, suits, unwanted, fault, chosen):
    plant(monkeypatch, vendors={"fp8_linear.cublas": fault} if suits else {})
    selector, kernels = Selector(platform_of(torch.device("cpu")), GroupCoordinator(), 0), load_kernels("torch")
    KernelOperations(selector, kernels, torch.float32, "", "triton", unwanted).put_on_trial()
    kernels.fp8_linear(torch.randn(3, 128), quantize(torch.randn(64, 128), (128, 128)), None, None, None)
    choice = selector.choices()["fp8_linear"]
    assert (choice.implementation, list(choice.rejected)) == (chosen, ["cublas"] if fault else [])


def test_the_user_can_skip_a_library_by_its_name(monkeypatch):
    def implementations(skipped):
        monkeypatch.setenv("BATON_SKIP_LIBRARIES", skipped)
        selector = Selector(platform_of(torch.device("cpu")), GroupCoordinator(), 0)
        operations = KernelOperations(selector, load_kernels("torch"), torch.float32, "", "triton").operations
        return {each.name for operation in operations for each in operation.implementations} - {"triton", "torch"}

    plant(monkeypatch, vendors={"fp8_linear.cublas": None, "run_experts.deep_gemm": None})
    assert [implementations(names) for names in ("", "cublas", "deep_gemm, cublas")] == [
        {"cublas", "deep_gemm"},
        {"deep_gemm"},
        set(),
    ]
    with pytest.raises(StartupError, match="BATON_SKIP_LIBRARIES has 'cutlass'; the libraries are cpp, cublas, deep_"):
        implementations("cutlass")

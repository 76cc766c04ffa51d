"""That the kernels of experts and FP8 compile for an H100, and into the code they were written for."""

import pytest

pytestmark = pytest.mark.stage("integration")

H100_SHARED_BYTES = 227 * 1024
GEMMS = ("_grouped_gemm", "_dense_gemm")


@pytest.fixture
def compiled(varied):
    return varied["moe"]


def gemms(compiled, prefix):
    regimes = [batches[0] for name, batches in compiled.items() if name.startswith(prefix)]
    found = [kernel for kernels in regimes for kernel in kernels if kernel["name"] in GEMMS]
    assert found
    return found


def test_shared_memory_fits(compiled):
    assert max(kernel["shared_bytes"] for batches in compiled.values() for kernel in batches[0]) <= H100_SHARED_BYTES


def test_an_sm_holds_three_fp8_tiles_or_two_of_a_dense_gemm_with_few_tokens(compiled):
    for name in (name for name in compiled if name.startswith("fp8")):
        programs = 2 if name in ("fp8, linear few", "fp8, linear some") else 3
        assert max(kernel["shared_bytes"] for kernel in gemms(compiled, name)) <= H100_SHARED_BYTES // programs - 1024


def test_batches_of_one_regime_compile_nothing_new(compiled):
    for name, (first, *others) in compiled.items():
        assert all({k["hash"] for k in kernels} == {k["hash"] for k in first} for kernels in others), name


@pytest.mark.parametrize(("prefix", "operands"), [("fp8", ".f32.e4m3.e4m3"), ("bf16", ".f32.bf16.bf16")])
def test_gemms_prefetch_and_use_wgmma_even_for_one_token(compiled, prefix, operands):
    for kernel in gemms(compiled, prefix):
        assert "cp.async.cg.shared.global" in kernel["instructions"]
        assert any(name.startswith("wgmma.") and name.endswith(operands) for name in kernel["instructions"])


def test_no_gemm_loads_its_operands_an_element_at_a_time(compiled):
    for kernel in gemms(compiled, ("fp8", "bf16")):
        assert not {"ld.global.b8", "ld.global.b16"} & set(kernel["instructions"])


def test_gemms_spill_no_more_than_a_few_addresses(compiled):
    assert max(kernel["spilled_bytes"] for kernel in gemms(compiled, ("fp8", "bf16"))) <= 96


def test_every_weight_format_is_prefetched_for_wgmma_and_spills_little(compiled):
    for kernel in gemms(compiled, "formats"):
        assert "cp.async.cg.shared.global" in kernel["instructions"] and kernel["spilled_bytes"] <= 96
        assert any(name.startswith("wgmma.") for name in kernel["instructions"])


def test_rows_move_16_bytes_at_a_time(compiled):
    kernels = [kernel for kernel in compiled["fp8, many"][0] if kernel["name"] in ("_quantize", "_sum_choices")]
    assert ["ld.global.v4.b32" in kernel["instructions"] for kernel in kernels] == [True] * 3


def test_fp32_experts_are_not_rounded_to_tf32(compiled):
    assert not [name for kernel in gemms(compiled, "unusual") for name in kernel["instructions"] if "tf32" in name]

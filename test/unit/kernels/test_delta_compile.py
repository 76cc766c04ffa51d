"""The kernels of the gated delta net compile for an H100, into the code they were written for."""

import pytest

from unit.kernels.test_compile import instructions, slow


@pytest.fixture(params=["fp32-state", pytest.param("bf16-state", marks=slow)])
def compiled(request):
    if request.param == "fp32-state":
        return request.getfixturevalue("usual")["delta"][0]
    return request.getfixturevalue("varied")["bf16_state"]


@pytest.mark.parametrize("name", ["_convolve_batch", "_delta_run", "solve_chunks", "scan_chunks", "_gated_rms_norm"])
def test_memory_moves_16_bytes_at_a_time(compiled, name):
    variants = [set(kernel["instructions"]) for kernel in compiled if kernel["name"] == name]
    assert {"ld.global.v4.b32", "st.global.v4.b32"} <= set.intersection(*variants)


def test_the_loop_over_drafts_keeps_the_layout_of_one_token_and_spills_nothing(compiled):
    single, loop = (kernel for kernel in compiled if kernel["name"] == "_delta_run")
    assert loop["shuffles"] == single["shuffles"]
    assert loop["spilled_bytes"] == 0
    assert single["registers"] <= 80


@pytest.mark.parametrize("name", ["solve_chunks", "scan_chunks"])
def test_prefill_uses_tensor_cores(compiled, name):
    assert any(instruction.startswith("wgmma.") for instruction in instructions(compiled, name))


def test_the_scan_fetches_ahead(compiled):
    assert "cp.async.cg.shared.global" in instructions(compiled, "scan_chunks")

"""The kernels of the gated delta net compile for an H100, into the code they were written for."""

from math import prod

import pytest

from unit.kernels.compiling import compile_with
from unit.kernels.test_compile import instructions, slow
from unit.kernels.test_compile_project import ADMIT, WAIT, before_the_wait

H100_SMS = 132


@pytest.fixture(params=["fp32-state", pytest.param("bf16-state", marks=slow)])
def compiled(request):
    if request.param == "fp32-state":
        return request.getfixturevalue("usual")["delta"][0]
    return request.getfixturevalue("varied")["bf16_state"]


@pytest.mark.parametrize("name", ["_convolve_tile", "_delta_run", "solve_chunks", "scan_chunks", "_gated_rms_norm"])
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


@pytest.fixture(scope="module")
def at_tp_4():
    return compile_with("compile_delta")


def scans(launches):
    return [kernel for kernel in launches if kernel["name"] == "scan_chunks"]


@slow
def test_a_long_prompt_is_scanned_in_short_segments_on_most_sms(at_tp_4):
    summaries, outputs = scans(at_tp_4["long"])
    assert outputs["segment"] == summaries["segment"] == 1024
    assert 100 < prod(outputs["grid"][:2]) * (8192 // outputs["segment"]) <= H100_SMS
    assert 2 * (summaries["shared_bytes"] + 1024) <= 227 * 1024  # it has twice the programs


@slow
def test_only_a_sequence_that_would_leave_sms_idle_is_cut(at_tp_4):
    assert [len(scans(at_tp_4[step])) for step in ("short", "many", "long among short")] == [1, 1, 2]
    assert scans(at_tp_4["long among short"])[1]["grid"][2] <= 201 + 8  # no idle segments for the short ones


@slow
def test_nothing_spills_and_no_grid_is_empty(at_tp_4):
    for kernel in (kernel for launches in at_tp_4.values() for kernel in launches):
        assert not kernel["spilled_bytes"] and prod(kernel["grid"]), kernel["name"]


@slow
def test_steps_of_other_sizes_compile_nothing_new(at_tp_4):
    hashes = {step: {kernel["hash"] for kernel in launches} for step, launches in at_tp_4.items()}
    assert hashes["short"] == hashes["many"] < hashes["long"] == hashes["long among short"]
    assert hashes["flashinfer"] == hashes["flashinfer, odd"] and not scans(at_tp_4["flashinfer"])


@slow
def test_every_kernel_waits_before_it_touches_anything_but_weights(at_tp_4):
    loads_of_weights = {"_convolve_run": 4, "_gated_rms_norm": 1}
    for kernel in (kernel for launches in at_tp_4.values() for kernel in launches):
        assert kernel["starts_early"] and [step for step in kernel["order"] if step in (WAIT, ADMIT)] == [WAIT, ADMIT]
        assert before_the_wait(kernel).total() == loads_of_weights.get(kernel["name"], 0), kernel["name"]
        assert not [step for step in kernel["order"] if ".nc" in step]

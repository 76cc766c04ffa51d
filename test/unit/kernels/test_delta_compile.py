"""The kernels of the gated delta net compile for an H100, into the code they were written for."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.stages import require
from unit.kernels.test_compile import H100_SHARED_BYTES


@pytest.fixture(scope="module")
def compiled():
    require("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_delta_for_h100.py")
    return json.loads(subprocess.check_output([sys.executable, script], env=environment))


def instructions(launches, name):
    return next(set(kernel["instructions"]) for kernel in launches if kernel["name"] == name)


def test_shared_memory_fits(compiled):
    launches = compiled["usual"]["1"] + compiled["bf16_state"] + compiled["fp32"]
    assert max(kernel["shared_bytes"] for kernel in launches) <= H100_SHARED_BYTES


def test_batch_size_and_index_alignment_compile_nothing_new(compiled):
    for launches in compiled["usual"].values():
        assert launches == compiled["usual"]["1"]


@pytest.mark.parametrize("name", ["_convolve_batch", "_delta_step", "solve_chunks", "scan_chunks", "_gated_rms_norm"])
def test_memory_moves_16_bytes_at_a_time(compiled, name):
    for launches in (compiled["usual"]["1"], compiled["bf16_state"]):
        assert {"ld.global.v4.b32", "st.global.v4.b32"} <= instructions(launches, name)


@pytest.mark.parametrize("name", ["solve_chunks", "scan_chunks"])
def test_prefill_uses_tensor_cores(compiled, name):
    assert any(instruction.startswith("wgmma.") for instruction in instructions(compiled["usual"]["1"], name))


def test_the_scan_fetches_ahead(compiled):
    assert "cp.async.cg.shared.global" in instructions(compiled["usual"]["1"], "scan_chunks")


def test_fp32_is_not_rounded_to_tf32(compiled):
    assert not [name for kernel in compiled["fp32"] for name in kernel["instructions"] if "tf32" in name]

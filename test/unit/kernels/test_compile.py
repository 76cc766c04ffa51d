"""What the interpreter cannot tell: that the kernels compile for an H100, and into the code they were written for."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.stages import require

H100_SHARED_BYTES = 227 * 1024


@pytest.fixture(scope="module")
def compiled():
    require("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_for_h100.py")
    return json.loads(subprocess.check_output([sys.executable, script], env=environment))


def instructions(compiled, name):
    return next(kernel["instructions"] for kernel in compiled["usual"]["1"] if kernel["name"] == name)


def test_shared_memory_fits(compiled):
    kernels = compiled["usual"]["1"] + compiled["unusual"] + compiled["wide"]
    assert max(kernel["shared_bytes"] for kernel in kernels) <= H100_SHARED_BYTES


def test_an_sm_holds_two_programs_of_latent_decode_at_16_heads(compiled):
    (kernel,) = (kernel for kernel in compiled["usual"]["1"] if kernel["name"] == "_attend_latents")
    assert 2 * (kernel["shared_bytes"] + 1024) <= H100_SHARED_BYTES


def test_batch_size_and_index_alignment_compile_nothing_new(compiled):
    for launches in compiled["usual"].values():
        assert launches == compiled["usual"]["1"]


@pytest.mark.parametrize(
    "name", ["_add_rms_norm", "_activate_and_mul", "_rope_and_cache", "_latent_rope_and_cache", "_copy_pieces"]
)
def test_memory_moves_16_bytes_at_a_time(compiled, name):
    assert {"ld.global.v4.b32", "st.global.v4.b32"} <= set(instructions(compiled, name))


def test_the_copy_keeps_a_path_for_unaligned_bytes(compiled):
    assert {"ld.global.b8", "st.global.b8"} <= set(instructions(compiled, "_copy_pieces"))


@pytest.mark.parametrize(
    ("name", "product"),
    [("_attend_split", "mma."), ("_attend_tile", "wgmma."), ("_attend_latents", "mma."), ("_attend_chunk", "wgmma.")],
)
def test_attention_prefetches_pages_and_uses_tensor_cores(compiled, name, product):
    assert "cp.async.cg.shared.global" in instructions(compiled, name)
    assert any(instruction.startswith(product) for instruction in instructions(compiled, name))


def test_windows_and_fp8_caches_are_prefetched_too(compiled):
    for kernel in (kernel for kernel in compiled["wide"] if kernel["name"].startswith("_attend")):
        assert "cp.async.cg.shared.global" in kernel["instructions"], kernel["name"]
        assert not {"ld.global.b8", "ld.global.b16"} & set(kernel["instructions"]), kernel["name"]
        assert kernel["name"] == "_attend_split" or any(name.startswith("wgmma.") for name in kernel["instructions"])


def test_fp32_attention_is_not_rounded_to_tf32(compiled):
    assert not [name for kernel in compiled["unusual"] for name in kernel["instructions"] if "tf32" in name]

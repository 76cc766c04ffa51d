"""Every kernel that a published model launches compiles for every common GPU, and fits its shared memory.

The compiling process fails if a kernel does not compile, or if the device would refuse even its smallest tile.
"""

import subprocess
import sys
from pathlib import Path

import pytest

from baton.models.families import FAMILIES
from support.gpus import GPUS
from support.published_shapes import SHAPES
from support.stages import QUICK_INTEGRATION
from support.tools import Tool
from unit.kernels.compiling import ROOT, compile_with, environment, kernels_in_source

pytestmark = QUICK_INTEGRATION

# For each target: the instruction of its 16-bit tensor cores, and the operands of its FP8 ones.
MMA = {
    "sm_80": ("mma.sync", None),
    "sm_89": ("mma.sync", "e4m3.e4m3"),
    "sm_90": ("wgmma", "e4m3.e4m3"),
    "sm_100": ("tcgen05.mma", "f8f6f4"),
    "sm_120": ("mma.sync", "e4m3.e4m3"),
    "gfx942": ("v_mfma", "fp8_fp8"),
}
# A target, a model, and kernels that need another type, option or tile there than on an H100.
HARD_CASES = [
    "sm_80:Llama-3.1-8B in FP8:_attend_split|_dense_gemm|_rope_and_cache",
    "sm_80:Llama-3.1-8B-NVFP4:_dense_gemm",
    "sm_89:DeepSeek-V3.2 at DP 8:_attend_sparsely",
    "sm_89:Qwen3.5-4B:scan_chunks|_attend_tile",
    "sm_100:DeepSeek-V3.1 at DP 8:_attend_latents",
    "sm_120:DeepSeek-V3.1 at DP 8:_attend_chunk|_attend_latents",
    "gfx942:Qwen3.5-4B:_attend_split|_attend_tile|_delta_run",
    "gfx942:Llama-3.1-8B in FP8:_dense_gemm|_quantize",
]
slow = pytest.mark.stage("integration")


def assert_fit(target, kernels, names):
    launched = [kernel for kernel in kernels if not kernel["is_refused"]]
    assert {kernel["name"] for kernel in launched} == names
    assert max(kernel["shared_bytes"] for kernel in launched) <= GPUS[target].shared_memory_bytes


@pytest.fixture(scope="module")
def hard_cases():
    return compile_with("compile_models", *HARD_CASES)


@pytest.mark.parametrize("case", HARD_CASES)
def test_kernels_adapt_to_the_target(hard_cases, case):
    target, _, names = case.split(":")
    assert_fit(target, hard_cases[case], set(names.split("|")))


def test_every_family_has_a_published_shape():
    model_types = {keys["model_type"] for keys in SHAPES.values()}
    assert not [family for family in FAMILIES if model_types.isdisjoint(family.architectures)]


@pytest.fixture(scope="module")
def oldest():
    """A Python with the oldest Triton that Baton allows."""
    python = Tool(Path(__file__).parent / "pins" / "oldest-triton.txt").python
    command = [python, "-c", "import triton; print(triton.__version__)"]
    assert subprocess.check_output(command, env=environment(), text=True).startswith("3.6.")
    return python


@slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("target", MMA)
@pytest.mark.parametrize("release", ["installed", "oldest"])
def test_every_published_model_compiles_and_fits(request, release, target):
    python = sys.executable if release == "installed" else request.getfixturevalue("oldest")
    kernels = compile_with("compile_models", target, python=python)[target]

    assert_fit(target, kernels, kernels_in_source())
    assert target != "sm_90" or not [kernel for kernel in kernels if kernel["is_refused"]]

    def mma_instructions(name):
        return " ".join(mma for kernel in kernels if kernel["name"] == name for mma in kernel["mma_instructions"])

    instruction, fp8_operands = MMA[target]
    assert instruction in mma_instructions("_attend_tile")
    for name in ("_dense_gemm", "_grouped_gemm"):
        assert (fp8_operands or "bf16.bf16") in mma_instructions(name)


@slow
@pytest.mark.timeout(1800)
def test_the_kernel_tests_pass_with_the_oldest_triton(oldest):
    command = [oldest, "-m", "pytest", "-q", "--stage", "cpu", Path(__file__).parent, "--ignore", __file__]
    result = subprocess.run(command, cwd=ROOT, env=environment(), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-20_000:] + result.stderr

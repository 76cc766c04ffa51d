"""The kernels around FlashMLA and cuBLAS's NVFP4 compile for the GPUs that those run on."""

import pytest

from unit.kernels.compiling import compile_with

pytestmark = pytest.mark.stage("integration")

FLASH_MLA, CUBLAS = {"_prepare_tokens"}, {"_quantize_to_nvfp4", "_apply_factors"}


@pytest.mark.parametrize(("gpu", "names"), [("sm_90", FLASH_MLA), ("sm_100", FLASH_MLA | CUBLAS), ("sm_120", CUBLAS)])
def test_they_compile_once_for_all_steps_and_read_16_bytes_at_a_time(gpu, names):
    first, *others = compile_with("compile_adapters", gpu)
    assert names == {kernel["name"] for kernel in first if "ld.global.v4.b32" in kernel["instructions"]}
    assert not any(kernel["spilled_bytes"] for kernel in first)
    assert all(launches and all(kernel in first for kernel in launches) for launches in others)

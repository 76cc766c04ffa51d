"""The kernels' tests once more, under NVIDIA's checker of memory accesses. It takes long: `-k "not sanitizer"`."""

import os
import shutil
import subprocess
import sys

import pytest

from support.stages import missing

LIMIT_S = 4 * 3600  # the workflow allows a stage six hours
pytestmark = [pytest.mark.stage("1-gpu"), pytest.mark.timeout(LIMIT_S + 60)]


def test_no_kernel_reads_or_writes_outside_its_tensors(pytestconfig):
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    sanitizer = shutil.which("compute-sanitizer", path=os.pathsep.join([*os.get_exec_path(), f"{toolkit}/bin"]))
    if sanitizer is None:
        missing("needs compute-sanitizer, from the CUDA toolkit")
    command = [sanitizer, "--tool", "memcheck", "--error-exitcode", "1", "--report-api-errors", "no"]
    command += [sys.executable, "-m", "pytest", "--stage=1-gpu", "--timeout=0", "-q", "test/unit/kernels"]
    # Torch's own allocator cuts tensors from large blocks, inside which no access would look wrong.
    env = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync", "BATON_TEST_REQUIRE_ALL": "1"}
    result = subprocess.run(
        command, cwd=pytestconfig.rootpath, env=env, capture_output=True, text=True, timeout=LIMIT_S
    )
    assert result.returncode == 0 and "ERROR SUMMARY: 0 errors" in result.stdout, result.stdout[-8000:] + result.stderr

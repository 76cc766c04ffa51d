"""A test that takes `target` runs small in the `cpu` and `integration` stages, and at realistic sizes in `1-gpu`."""

import pytest
import torch

from baton_kernel import load_kernels
from support.stages import missing, require
from unit.kernels.cases import Target
from unit.kernels.compiling import compile_with

ON_GPU = pytest.mark.stage("1-gpu")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(
    params=[
        pytest.param(Target("cpu", torch.float32), id="interpreted-fp32"),
        # fp16 takes the tiles and the rounding steps of bf16, which the interpreter lacks.
        pytest.param(Target("cpu", torch.float16), id="interpreted-fp16", marks=pytest.mark.stage("integration")),
        pytest.param(Target("cuda", torch.bfloat16), id="gpu-bf16", marks=ON_GPU),
        pytest.param(Target("cuda", torch.float32), id="gpu-fp32", marks=ON_GPU),
    ]
)
def target(request):
    if request.param.device == "cuda" and not torch.cuda.is_available():
        missing("needs a CUDA device")
    return request.param


@pytest.fixture
def fused():
    require("triton")
    return load_kernels("triton")


@pytest.fixture(scope="session")
def usual():
    return compile_with("compile_for_h100", "usual")


@pytest.fixture(scope="session")
def varied():
    return compile_with("compile_for_h100", "varied")


def pytest_collection_modifyitems(items):
    """With a cold cache, whichever test comes first waits for a few hundred kernels to compile."""
    for item in items:
        if "varied" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.timeout(1200))

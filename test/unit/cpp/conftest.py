"""A test that takes `build` runs on the installed library in the `cpu` stage, and on the others in `integration`."""

import random

import pytest
import torch

from baton_kernel.cpp.library import library, recording
from support.stages import missing
from unit.cpp.builds import OTHER_BUILDS, Driven, Installed

_OTHERS = [pytest.param(name, marks=pytest.mark.stage("integration")) for name in OTHER_BUILDS]


@pytest.fixture(autouse=True)
def has_library():
    try:
        library()
    except OSError as error:
        missing(f"needs the C++ kernels: {error}")


@pytest.fixture(scope="session", params=["installed", *_OTHERS])
def _built(request, tmp_path_factory):
    name = request.param
    built = Installed() if name == "installed" else Driven(name, tmp_path_factory.mktemp("build"))
    yield built
    built.close()


@pytest.fixture
def build(has_library, _built):
    token = recording.set(_built)
    yield _built
    recording.reset(token)


@pytest.fixture
def draws(request):
    """Yields a seeded generator for each case, and varies the number of threads."""
    threads = torch.get_num_threads()

    def cases(count):
        for seed in range(count):
            print("seed", seed)
            torch.manual_seed(seed)
            torch.set_num_threads(1 + seed % 3)
            yield random.Random(seed)

    yield cases
    torch.set_num_threads(threads)

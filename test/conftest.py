"""Stages: each test is in exactly one, named by `@pytest.mark.stage(...)`, or `cpu` by default."""

import functools
import os

import pytest

from support.stages import STAGES


def pytest_addoption(parser):
    parser.addoption("--stage", choices=STAGES, default="cpu", help="run the tests of this stage")


def pytest_configure(config):
    # Subprocesses inherit both: Triton interprets its kernels, and every arena starts out full of NaN.
    if not config.getoption("--stage").endswith("gpu"):
        os.environ["TRITON_INTERPRET"] = "1"
    os.environ["BATON_POISON_ARENA"] = "1"
    # The models are tiny, and threads that spin for each other are very slow on a busy host.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    config.addinivalue_line("markers", "stage(name): the stage that runs this test")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives the folder of a tiny checkpoint, building each variant once."""
    from support.checkpoints import build_checkpoint

    @functools.cache
    def build(family="llama", **options):
        return build_checkpoint(tmp_path_factory.mktemp(family), family, **options)

    return build


def stage_of(item):
    marker = item.get_closest_marker("stage")
    stage = marker.args[0] if marker else "cpu"
    if stage not in STAGES:
        raise pytest.UsageError(f"{item.nodeid} names the stage {stage!r}, which is not one of {', '.join(STAGES)}")
    return stage


def pytest_collection_modifyitems(config, items):
    wanted = config.getoption("--stage")
    config.hook.pytest_deselected(items=[item for item in items if stage_of(item) != wanted])
    items[:] = [item for item in items if stage_of(item) == wanted]

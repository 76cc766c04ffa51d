"""Stages: each test is in exactly one, named by `@pytest.mark.stage(...)`, or `cpu` by default."""

import pytest

from support.stages import STAGES


def pytest_addoption(parser):
    parser.addoption("--stage", choices=STAGES, default="cpu", help="run the tests of this stage")


def pytest_configure(config):
    config.addinivalue_line("markers", "stage(name): the stage that runs this test")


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

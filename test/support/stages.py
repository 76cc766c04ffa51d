"""Which tests a stage holds, and what a test does when something that it needs is missing."""

import importlib
import os

import pytest

STAGES = ("cpu", "sim-gpu", "integration", "1-gpu", "2-gpu", "4-gpu", "8-gpu")
REQUIRE_ALL = "BATON_TEST_REQUIRE_ALL"
JOB = "BATON_TEST_JOB"  # I/N, for each of the processes that run a stage side by side
# For a test that is too slow for `make test`, and that `.ci/run` must run all the same. A nearer mark overrides it.
QUICK_INTEGRATION = pytest.mark.stage("integration", quick=True)


def gpus_of(stage):
    """How many real ones it needs."""
    return int(stage[0]) if stage[0].isdigit() else 0


def stage_of(item):
    """`cpu` is the default, but not in test/gpu, where a forgotten mark would keep a test off the GPUs for good."""
    marker = item.get_closest_marker("stage")
    if marker is None and not item.nodeid.startswith("test/gpu/"):
        return "cpu"
    named = marker.args if marker else ()
    if len(named) != 1 or named[0] not in STAGES:
        found = f"names the stage {', '.join(map(repr, named))}" if named else "is in no stage"
        raise pytest.UsageError(f"{item.nodeid} {found}; mark it with one of {', '.join(STAGES)}")
    return named[0]


def shard(text):
    """Reads I/N, which counts from 1."""
    index, count = map(int, text.split("/"))
    if not 1 <= index <= count:
        raise ValueError(text)
    return index, count


def select(items, stage, index=1, count=1):
    """The stage's files are dealt to the shards in the order of their names, so a module's fixtures are built once."""
    held = (stage, "1-gpu") if stage == "sim-gpu" else (stage,)
    staged = [item for item in items if stage_of(item) in held]
    files = set(sorted({item.path for item in staged})[index - 1 :: count])
    return [item for item in staged if item.path in files]


def in_integration(*values):
    """Values of a test's parameter that run in the integration stage."""
    return [pytest.param(value, marks=pytest.mark.stage("integration")) for value in values]


def missing(reason):
    """Skips the test on a developer's machine, and fails it in CI and on GPUs, where nothing may be missing."""
    if os.environ.get(REQUIRE_ALL):
        pytest.fail(reason)
    pytest.skip(reason, allow_module_level=True)


def require(module):
    try:
        return importlib.import_module(module)
    except ImportError as error:
        return missing(f"cannot import {module}: {error}")

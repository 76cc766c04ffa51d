import importlib
import os

import pytest

STAGES = ("cpu", "integration", "1-gpu", "2-gpu", "4-gpu", "8-gpu")


def in_integration(*values):
    """Values of a test's parameter that run in the integration stage."""
    return [pytest.param(value, marks=pytest.mark.stage("integration")) for value in values]


def missing(reason):
    """Skips the test on a developer's machine, and fails it in CI, where nothing may be missing."""
    if os.environ.get("BATON_TEST_REQUIRE_ALL"):
        pytest.fail(reason)
    pytest.skip(reason, allow_module_level=True)


def require(module):
    try:
        return importlib.import_module(module)
    except ImportError as error:
        return missing(f"cannot import {module}: {error}")

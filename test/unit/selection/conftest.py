"""Fixtures for the tests of kernel selection."""

import pytest


@pytest.fixture(autouse=True)
def verdicts(tmp_path, monkeypatch):
    """A verdict cache for this test alone."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(folder := tmp_path / "cache"))
    return folder

import pytest


@pytest.fixture(autouse=True)
def verdicts(tmp_path, monkeypatch):
    """No test finds another's."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(folder := tmp_path / "cache"))
    return folder

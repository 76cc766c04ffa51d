"""A pytest plugin that notes each test's outcome at once, and leaves out the tests that an earlier run has noted."""

import json
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--progress", type=Path, required=True, metavar="FILE", help="a line of JSON for each test")


def pytest_configure(config):
    config.pluginmanager.register(_Progress(config.getoption("--progress")))


class _Progress:
    def __init__(self, file):
        self._file = file
        self._notes = {}

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config, items):
        lines = self._file.read_text().splitlines() if self._file.exists() else []
        noted = {json.loads(line)["test"] for line in lines}
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in noted])
        items[:] = [item for item in items if item.nodeid not in noted]

    def pytest_runtest_logreport(self, report):
        if not report.passed:
            self._notes.setdefault(report.nodeid, {"outcome": report.outcome, "why": report.longreprtext[-3000:]})
        if report.when == "teardown":
            note = {"test": report.nodeid, "outcome": "passed"} | self._notes.pop(report.nodeid, {})
            with self._file.open("ab", buffering=0) as file:  # in one write, since jobs share the file
                file.write(json.dumps(note).encode() + b"\n")

"""A pytest plugin for processes that run a stage side by side, each taking the next file that is free."""

import hashlib
import itertools
import os
import tempfile
from pathlib import Path

import pytest

from support.stages import JOB


def pytest_addoption(parser):
    parser.addoption("--job", required=True, metavar="I/N")
    parser.addoption("--claims", required=True, metavar="FOLDER", help="shared by the jobs")


def pytest_configure(config):
    os.environ[JOB] = config.getoption("--job")
    if config.getoption("--stage").endswith("-gpu"):
        # Workers that share a temporary folder wait for each other before they time kernels.
        os.environ["TMPDIR"] = tempfile.tempdir = tempfile.mkdtemp(dir=config.getoption("--claims"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    if session.testsfailed or session.config.option.collectonly:
        return None  # pytest's own loop reports these, and runs nothing
    # On a GPU a file's tests share little, and each spends its time compiling, so they are taken one by one.
    files, is_split = {}, session.config.getoption("--stage").endswith("-gpu")
    for item in session.items:
        files.setdefault(item.nodeid if is_split else item.nodeid.partition("::")[0], []).append(item)
    folder = session.config.getoption("--claims")
    items = (item for file, tests in files.items() if _claim(folder, file) for item in tests)
    for item, following in itertools.pairwise(itertools.chain(items, [None])):
        item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
        if session.shouldfail or session.shouldstop:
            raise session.Failed(session.shouldfail or session.shouldstop)
    return True


def _claim(folder, file):
    """Of the processes that share the folder, only the first to ask gets a file."""
    try:
        Path(folder, hashlib.sha256(file.encode()).hexdigest()).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True

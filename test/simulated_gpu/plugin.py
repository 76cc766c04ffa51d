"""The pytest plugin of the `sim-gpu` stage. This process and its children are on a host with one simulated H100."""

import os
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace

import pytest
from tqdm import tqdm

from simulated_gpu import gpu_tests
from simulated_gpu.host import STARTUP, Host
from simulated_gpu.install import install
from support.stages import stage_of

# Its daemon thread would run under the device's torch modes, and abort the process if it left them during the exit.
tqdm.monitor_interval = 0


def pytest_configure(config):
    folder = _folder()
    config.add_cleanup(folder.cleanup)
    os.environ.update(Host(folder.name).environment())
    sys.path.insert(0, str(STARTUP))  # some tests give their processes this path
    install()


def pytest_collection_modifyitems(items):
    for item in items:
        if stage_of(item) == "1-gpu" and (reason := gpu_tests.why_not(item.nodeid)):
            item.add_marker(pytest.mark.skip(f"needs a real GPU: {reason}"))


def pytest_terminal_summary(terminalreporter):
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", ()))
    for reason, count in reasons.items():
        terminalreporter.write_line(f"{count} x {reason}")


@pytest.fixture(autouse=True)
def host(request, monkeypatch):
    """Gives this process's host. A fault in any of its processes fails the test."""
    import torch

    from simulated_gpu import streams
    from simulated_gpu.state import process

    if stage_of(request.node) == "1-gpu":
        if gpu_tests.has_values(request.node.nodeid):
            gpu_tests.shrink(monkeypatch)
        else:
            gpu_tests.skip_comparisons(monkeypatch)
            monkeypatch.setattr(process, "has_values", False)
            for name, value in replace(process.host, has_values=False).environment().items():
                monkeypatch.setenv(name, value)
    yield process.host
    try:
        streams.drain_all()
    finally:
        streams.drop_all()  # or what a failed kernel has left queued would fail the next test
    torch.cuda.empty_cache()
    _assert_no_faults(process.host)


@pytest.fixture
def new_host():
    """Makes a host for the processes that a test starts, with any settings of `Host`."""

    def make(**settings):
        hosts.append(Host(folders.enter_context(_folder()), **settings))
        return hosts[-1]

    hosts = []
    with ExitStack() as folders:
        yield make
        for each in hosts:
            _assert_no_faults(each)


def _folder():
    """Its path is short, since sockets are made in it."""
    return tempfile.TemporaryDirectory(prefix="gpu-")


def _assert_no_faults(host):
    assert not (faults := host.take("faults")), "\n".join(faults)

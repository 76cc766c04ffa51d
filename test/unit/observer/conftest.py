from functools import partial
from types import SimpleNamespace

import pytest

from baton.server.observe import logs, metrics, series
from unit.observer.watched import Watched


@pytest.fixture
def clock(monkeypatch):
    def monotonic():
        clock.readings += 1
        return clock.now_s

    clock = SimpleNamespace(now_s=100.0, readings=0, monotonic=monotonic)
    for module in (metrics, logs, series):
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture
def watch(clock):
    return partial(Watched, clock)

"""The timing of dispatches stays out of CUDA graphs, and out of the figures after start-up."""

from unittest.mock import Mock

import torch

from baton.parallel.moe.base import GlobalTokenCounts, LocalDispatcher
from baton.parallel.moe.stats import MeteredDispatcher

TOKEN = torch.zeros(1, 4), torch.zeros(1, 1, dtype=torch.int64), torch.ones(1, 1)


def after_a_timed_dispatch():
    peers = Mock(size=2)
    dispatcher = MeteredDispatcher(LocalDispatcher(), 0, range(2), peers, torch.device("cpu"))
    dispatcher.begin_step(eager := GlobalTokenCounts((1, 1)))
    dispatcher.dispatch(*TOKEN, eager)
    assert peers.all_reduce.call_count == 1
    return dispatcher, peers


def test_a_capture_that_follows_a_timed_step_holds_no_barrier():
    dispatcher, peers = after_a_timed_dispatch()
    dispatcher.dispatch(*TOKEN, GlobalTokenCounts((1, 1), live=torch.ones(1, dtype=torch.bool)))
    assert peers.all_reduce.call_count == 1


def test_the_dispatches_of_start_up_are_not_reported():
    dispatcher, _ = after_a_timed_dispatch()
    dispatcher.end_startup()
    assert dispatcher.end_step()().timed_dispatches == 0

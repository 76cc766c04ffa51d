"""The CPU's graphs and its thread pool."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

from baton_kernel.cpp import kernels
from baton_kernel.cpp.graph import GraphCapture
from unit.cpp.builds import Installed


@pytest.fixture
def weight():
    return Installed().packed(torch.randn(256, 256).div(16).bfloat16())


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def layers(x, weight, count, between=lambda x: x):
    residual, ones = None, torch.ones(256)
    for _ in range(count):
        x, residual = kernels.add_rms_norm(x, residual, ones, 1e-6)
        x = between(kernels.packed_linear(x, weight, None))
    return x


@torch.inference_mode()
@pytest.mark.parametrize(
    "between",
    [lambda x: x, lambda x: x.mul_(0.5), lambda x: (x * x[:, :1].sigmoid()).flatten()[None].view(-1, 256), torch.sort],
    ids=["kernels alone", "in place", "new tensors and views", "several results"],
)
def test_graphs_that_share_a_pool_follow_their_inputs(weight, between):
    def step(x):
        return layers(x.clone(), weight, 4, (lambda x: torch.sort(x)[0]) if between is torch.sort else between)

    given, result, capture = torch.zeros(5, 256), torch.zeros(5, 256), GraphCapture()
    graphs = {size: capture(lambda size=size: result[:size].copy_(step(given[:size]))) for size in (5, 2, 1)}
    for size in (1, 5, 2, 5):
        given.normal_()
        graphs[size]()
        assert torch.equal(result[:size], step(given[:size]))


def test_a_run_of_kernels_is_one_call_and_its_memory_does_not_grow_with_the_layers(weight):
    x, addresses = torch.randn(2, 256), []
    graph = GraphCapture()(lambda: layers(x, weight, 30, lambda x: addresses.append(x.data_ptr()) or x))
    assert len(graph.launches) == 2  # the other makes the norm's weight
    assert len(set(addresses)) <= 3


def test_a_capture_that_reads_a_value_fails_and_leaves_nothing_behind(weight):
    x = torch.randn(2, 256)
    expected = layers(x.clone(), weight, 1)
    with pytest.raises(RuntimeError, match="reads a tensor's values"):
        GraphCapture()(lambda: layers(x, weight, 1).sum().item())
    assert torch.equal(layers(x, weight, 1), expected)


def test_several_callers_take_turns(weight, three_threads):
    inputs = list(torch.randn(200, 9, 256))
    with ThreadPoolExecutor(3, initializer=torch.set_num_threads, initargs=[3]) as callers:
        results = list(callers.map(lambda x: kernels.packed_linear(x, weight, None), inputs))
    assert torch.equal(torch.cat(results), kernels.packed_linear(torch.cat(inputs), weight, None))


def test_the_threads_sleep_when_there_is_no_work(weight, three_threads):
    def running():
        states = (file.read_text() for file in Path("/proc/self/task").glob("*/stat"))
        return [state.rpartition(") ")[2][0] for state in states if "(baton-kernels)" in state]

    kernels.packed_linear(torch.randn(50, 256), weight, None)
    time.sleep(0.5)
    assert len(states := running()) >= 2 and set(states) == {"S"}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_starts_threads_of_its_own(weight, three_threads):
    x = torch.randn(50, 256)
    expected = kernels.packed_linear(x, weight, None).numpy()
    if not (child := os.fork()):
        is_right = (kernels.packed_linear(x, weight, None).numpy() == expected).all()
        os._exit(0 if is_right and psutil.Process().num_threads() == 3 else 1)
    assert os.waitpid(child, 0)[1] == 0

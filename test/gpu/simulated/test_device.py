"""The simulated device rejects what a real one would, or what would go wrong on it. Each test plants a fault."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from os import environ

import pytest
import torch

from baton.device.platforms import gpu_of
from baton_kernel import load_kernel
from simulated_gpu import streams
from simulated_gpu.host import CONTEXT_BYTES, GIB, KINDS, MIB
from simulated_gpu.state import DeviceFault, process

pytestmark = [pytest.mark.stage("sim-gpu"), pytest.mark.quick]


@pytest.fixture
def rejected(host):
    @contextmanager
    def expect(phrase):
        with pytest.raises(DeviceFault, match=phrase):
            yield
        assert len(host.take("faults")) == 1, "a fault that is caught must still fail its test"

    return expect


def ones(*shape):
    return torch.ones(shape, device="cuda")


def silu_and_mul(x):
    return load_kernel("silu_and_mul", "triton")(x)


def captured(function, pool=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool):
        result = function()
    return graph, result


@pytest.mark.parametrize(
    ("mix", "phrase"),
    [
        (lambda: ones(4) + torch.ones(4), "same device"),
        (lambda: torch.ones(4).add_(ones(4)), "same device"),
        (lambda: torch.ones(4)[ones(2).long()], "same device"),
        (lambda: silu_and_mul(torch.ones(2, 32)), "cannot be accessed from Triton"),
        (lambda: ones(4).numpy(), "to numpy"),
    ],
)
def test_mixed_devices(rejected, mix, phrase):
    with rejected(phrase):
        mix()


WAITS = {
    "item": lambda x: x[0].item(),
    "tolist": lambda x: x.tolist(),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "host index": lambda x: x[[0, 1]],
    "blocking upload": lambda x: torch.tensor([1.0], device="cuda"),
    "synchronize": lambda x: torch.cuda.synchronize(),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_in_a_capture(rejected, wait):
    x = ones(4)
    with rejected("not permitted during a capture"):
        captured(lambda: WAITS[wait](x))


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_in_the_debug_mode(rejected, wait):
    x = ones(4)
    torch.cuda.set_sync_debug_mode("error")
    try:
        (x * 2).to("cpu", non_blocking=True)
        with rejected("synchronizing"):
            WAITS[wait](x)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_first_compile_in_a_capture(rejected):
    x = ones(2, 2 * 1237)
    with rejected("Compiling .* during a capture"):
        captured(lambda: silu_and_mul(x))
    silu_and_mul(x)
    captured(lambda: silu_and_mul(x))


def test_a_compile_after_the_warm_up(host, monkeypatch):
    silu_and_mul(ones(2, 2 * 1249))
    monkeypatch.setattr(process, "is_warm", True)
    silu_and_mul(ones(5, 2 * 1249))
    assert not host.take("faults")
    silu_and_mul(ones(2, 2 * 1249).half())
    (fault,) = host.take("faults")
    assert "compiled after the warm-up" in fault and "fp16" in fault


@pytest.mark.parametrize("read", [torch.Tensor.tolist, torch.Tensor.numpy, torch.sum, lambda x: x[0].item()])
def test_a_result_read_early(rejected, read):
    result, done = ones(4).to("cpu", non_blocking=True), torch.cuda.Event()
    done.record()
    with rejected("before it has waited"):
        read(result)
    done.synchronize()
    assert result.tolist() == [1] * 4


def test_a_pinned_buffer_refilled_in_flight(rejected):
    buffer = torch.zeros(4).pin_memory()
    array = buffer.numpy()
    buffer.to("cuda", non_blocking=True)
    array[0] = 1
    with rejected("refilled"):
        torch.cuda.synchronize()


def test_a_host_buffer_is_pinned_and_only_its_part_in_flight_is_unreadable(rejected):
    platform = gpu_of(torch.device("cuda", 0))
    buffer, x = platform.host_buffer(12), torch.arange(8, dtype=torch.uint8, device="cuda")
    assert buffer.is_pinned() and buffer[4:].is_pinned() and not torch.zeros(12).is_pinned()
    torch.cuda.synchronize()
    with platform.side_stream()():
        buffer[4:8].copy_(x[2:6], non_blocking=True)
        assert buffer[:4].tolist() == buffer[8:].tolist() == [0] * 4
        with rejected("before it has waited"):
            buffer[7:].tolist()
    with platform.side_stream()():
        x[:4].copy_(buffer[5:9], non_blocking=True)
    assert x.tolist() == [3, 4, 5, 0, 4, 5, 6, 7]


def test_a_stream_that_does_not_wait_for_another_reads_too_soon():
    x, side = torch.zeros(4, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    x += 1
    with torch.cuda.stream(side):
        assert x.tolist() == [0] * 4
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        assert x.tolist() == [1] * 4


def test_a_graph_does_not_keep_its_inputs_alive():
    inputs = [ones(4)]
    graph, result = captured(lambda: inputs[0] * 2)
    graph.replay()
    assert result.tolist() == [2] * 4
    inputs.clear()
    torch.cuda.memory_allocated()
    graph.replay()
    assert result.isnan().all()


def test_a_graph_overwrites_what_a_later_one_has_left_in_their_pool():
    x, pool = ones(4), torch.cuda.graph_pool_handle()
    first, _ = captured(lambda: x.copy_(x * 3), pool)
    second, result = captured(lambda: x * 2, pool)
    second.replay()
    first.replay()
    assert result.isnan().all()  # the first graph's scratch memory is poisoned after each replay


def test_a_tensor_whose_memory_is_lent(rejected):
    x = ones(4)
    x.untyped_storage().resize_(0)
    with rejected("illegal memory access"):
        x * 2
    x.untyped_storage().resize_(16)
    assert x.fill_(3).tolist() == [3] * 4


def test_the_allocator_keeps_freed_blocks_and_cannot_join_them():
    def block(size_bytes):
        return torch.empty(size_bytes, dtype=torch.uint8, device="cuda")

    free_bytes, _ = torch.cuda.mem_get_info()
    with streams.without_values():
        block(free_bytes - GIB)
        assert torch.cuda.mem_get_info()[0] <= GIB
        kept = [block(8 * GIB), block(2 * GIB)][1]
        with pytest.raises(torch.OutOfMemoryError):
            block(free_bytes - 4 * GIB)
        del kept
        block(free_bytes - 4 * MIB)


def test_a_new_thread_is_on_the_first_gpu(rejected, monkeypatch):
    ones(1)
    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as pool, rejected("context on GPU 0"):
        patch.setattr(process, "index", 1)
        pool.submit(ones, 4).result()


def test_processes_share_a_gpus_memory_until_they_end(new_host):
    def start(gpu):
        source = f"import torch; x = torch.empty(1 << 30, device='cuda:{gpu}'); print(flush=True); input()"
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": environ | host.environment()}
        return subprocess.Popen([sys.executable, "-c", source], **options)

    host = new_host(kind="RTX 4090", gpus=2)
    with start(1) as holder:
        holder.stdout.readline()
        assert host.held_bytes(0) == {} and host.held_bytes(1) == {holder.pid: CONTEXT_BYTES + 4 * GIB}
        assert host.free_bytes(1) == KINDS["RTX 4090"].memory_bytes - CONTEXT_BYTES - 4 * GIB
        holder.kill()
    assert host.held_bytes(1) == {}


def test_without_values_only_small_integers_are_computed():
    with streams.without_values():
        assert (torch.arange(3, device="cuda") * 2).tolist() == [0, 2, 4]
        assert (ones(2**17, 2**16) * 2)[0, :2].tolist() == [0, 0]

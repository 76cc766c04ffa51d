"""Autotuning, with a clock and a timer that the test moves."""

import itertools
import threading
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from baton.device.platforms import CudaPlatform, platform_of
from baton.layers.fused_linear import FusedLinear
from baton.layers.linear import Linear
from baton.parallel.groups import GroupCoordinator
from baton.selection.compare import KernelCall, Work
from baton.selection.selector import Benchmark, Implementation, Operation, Selector
from baton.selection.timing import shared_timing_lock, try_timing
from baton_kernel import load_kernels
from baton_kernel.prologue_epilogue import RmsNorm
from support.planted import plant, wrong_result
from support.stages import require

CPU = platform_of(torch.device("cpu"))


@pytest.fixture
def clock(monkeypatch):
    """A launch returns its own time. Timing one takes a second."""
    clock = SimpleNamespace(now_s=0, timed=0)

    def timer(launch):
        clock.now_s, clock.timed = clock.now_s + 1, clock.timed + 1
        return launch()

    def sleep(seconds):
        clock.now_s += seconds

    monkeypatch.setattr("baton.selection.selector.time", SimpleNamespace(monotonic=lambda: clock.now_s, sleep=sleep))
    monkeypatch.setattr("baton.selection.selector.GraphTimer", lambda platform: timer)
    monkeypatch.setattr("baton.selection.selector.gpu_of", lambda device: None)
    return clock


def benchmark(clock, name, compile_s=0, wrong=(), **seconds):
    def run(variant):
        clock.now_s += compile_s
        return torch.full((1, 4), 2.0 if variant in wrong else 1.0)

    variants = [Implementation(variant, lambda variant=variant: variant) for variant in seconds]
    return Benchmark(
        Operation(name, variants, "any"), lambda: KernelCall(run, 0.01, Work), lambda variant: lambda: seconds[variant]
    )


def winners(benchmarks, budget_s=15, ranks=None):
    selector = Selector(CPU, ranks or GroupCoordinator(), budget_s)
    selector.autotune(benchmarks)
    return [selector.choose(each.operation) for each in benchmarks]


@pytest.mark.parametrize(
    ("seconds", "winner"),
    [({"a": 0.9, "b": 0.8, "plain": 1}, "b"), ({"a": 0.98, "plain": 1}, "plain"), ({"a": 2, "plain": 1}, "plain")],
)
def test_only_a_clear_gain_wins(clock, seconds, winner):
    assert winners([benchmark(clock, "gemm", **seconds)]) == [winner]


def test_a_wrong_one_is_not_timed_however_fast(clock, caplog):
    assert winners([benchmark(clock, "gemm", wrong="a", a=0.1, b=0.5, plain=1)]) == ["b"]
    assert clock.timed == 2 and "a gives way for gemm" in caplog.text


def test_a_benchmark_with_a_wrong_one_is_not_timed_again(clock):
    assert [winners([benchmark(clock, "gemm", wrong="a", a=0.1, b=0.5, plain=1)]) for _ in range(2)] == [["b"]] * 2
    assert clock.timed == 2


def test_a_benchmark_that_cannot_run_at_all_leaves_the_reference(clock, caplog):
    def broken(variant):
        raise RuntimeError("ptxas has crashed")

    launch = replace(benchmark(clock, "launch", a=0.5, plain=1), call=lambda: KernelCall(broken, 0, Work))
    assert winners([launch]) == ["plain"]
    assert caplog.text.count("ptxas has crashed") == 1


def test_compiling_is_not_charged_to_the_budget(clock):
    benchmarks = [benchmark(clock, f"gemm {number}", compile_s=100, a=0.5, plain=1) for number in range(7)]
    assert winners(benchmarks) == ["a"] * 7


def test_what_the_budget_leaves_is_timed_by_the_next_start_and_nothing_twice(clock):
    benchmarks = [benchmark(clock, f"gemm {number}", a=0.5, plain=1) for number in range(5)]
    assert winners(benchmarks, budget_s=6) == ["a"] * 3 + ["plain"] * 2
    assert [winners(benchmarks, budget_s) for budget_s in (6, 0)] == [["a"] * 5] * 2 and clock.timed == 10


def test_a_busy_gpu_is_not_timed_and_holds_up_no_start_for_good(clock, monkeypatch):
    monkeypatch.setattr("baton.selection.selector.try_timing", lambda platform: nullcontext(False))
    assert winners([benchmark(clock, "gemm", a=0.5, plain=1)]) == ["plain"] and not clock.timed


@pytest.mark.parametrize(
    ("other", "winner"),
    [
        ('{"gemm": {"verdicts": {"a": "", "b": ""}, "fastest": "b"}}', "b"),
        ('{"gemm": {"verdicts": {"a": "it differs", "b": ""}}}', "plain"),
        ('{"gemm": {}}', "plain"),  # it had no time to check any
        ("{}", "a"),  # it is of another stage
    ],
)
def test_ranks_take_the_first_ranks_winner_if_it_has_passed_on_all(clock, other, winner):
    ranks = SimpleNamespace(all_gather_bytes=lambda own, device: [other.encode(), own])
    assert winners([benchmark(clock, "gemm", a=0.5, b=0.6, plain=1)], ranks=ranks) == [winner]


def test_a_worker_that_starts_keeps_another_from_timing_on_its_gpu_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    first, second = (type("Gpu", (CudaPlatform,), {"uuid": uuid})(None) for uuid in ("first", "second"))
    with (
        shared_timing_lock(first),
        shared_timing_lock(first),
        try_timing(first) as on_first,
        try_timing(second) as on_second,
    ):
        assert (on_first, on_second) == (False, True)
    with try_timing(first) as once, try_timing(first) as twice:
        assert (once, twice) == (True, False)


def test_a_worker_waits_for_the_timing_lock_but_not_for_ever(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("baton.selection.timing._LONGEST_TIMING_S", 0.05)
    gpu = type("Gpu", (CudaPlatform,), {"uuid": "only"})(None)
    with ExitStack() as other:
        other.enter_context(try_timing(gpu))
        with shared_timing_lock(gpu) as is_held:
            assert not is_held
        threading.Timer(0.05, other.close).start()
        with try_timing(gpu, wait_s=60) as is_held:
            assert is_held


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_fused_gemm_serves_the_tokens_that_it_was_timed_for(clock, monkeypatch, is_wrong):
    require("triton")
    from baton.selection.gemm import tune_gemms

    times = itertools.count(1)  # so the first in each list wins
    monkeypatch.setattr("baton.selection.selector.GraphTimer", lambda platform: lambda launch: 2 ** next(times))
    plant(monkeypatch, **{"project": wrong_result} if is_wrong else {})
    kernels, norm = load_kernels("torch"), RmsNorm(torch.ones(64, dtype=torch.bfloat16), 1e-6)
    fused_linears = [FusedLinear(kernels, norm, Linear(torch.randn(96, 64).bfloat16()), "silu") for _ in range(2)]
    tune_gemms(selector := Selector(CPU, GroupCoordinator(), 15), fused_linears, torch.bfloat16)
    assert all(bool(choice.rejected) == is_wrong for choice in selector.choices().values())
    for fused in fused_linears:
        assert sorted(fused.tiles) == ([] if is_wrong else list(range(1, 33)))
        assert all(variant.tokens >= tokens for tokens, variant in fused.tiles.items())


@pytest.mark.parametrize(("for_prompts", "first"), [(False, "1"), (True, "32")])
def test_every_shape_is_timed_first_at_the_tokens_that_suit_the_role(for_prompts, first):
    tune_gemms, selector = require("baton.selection.gemm").tune_gemms, Mock(platform=CPU, choose=lambda operation: None)
    fused_linears = [FusedLinear(None, None, Linear(torch.zeros(rows, 64).bfloat16()), None) for rows in (32, 96)]
    tune_gemms(selector, fused_linears, torch.bfloat16, for_prompts)
    (benchmarks,) = selector.autotune.call_args.args
    assert [each.operation.name for each in benchmarks[:2]] == [f"gemm_{rows}x64_at_{first}" for rows in (32, 96)]

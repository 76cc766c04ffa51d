"""The selftest's kernel checks: repeats a start's checks on one model, and times each kernel's largest call."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from msgspec import structs
from torch import Tensor

from baton.config.server_args import ServerArgs
from baton.device.platforms import Platform, gpu_of
from baton.executor.model_runner import ModelRunner
from baton.executor.worker import RankWorker
from baton.layers.attention.base import AttentionBackend, AttentionShape
from baton.layers.attention.baton_kernels import BatonAttention, TritonMlaKernels
from baton.layers.attention.mla import MlaBackend
from baton.layers.linear import Linear
from baton.models.config import ModelConfig, read_config
from baton.parallel.groups import GroupCoordinator
from baton.selection.compare import ONE_ROUNDING, KernelCall, Mismatch, assert_close, tolerance_for
from baton.selection.selector import Implementation, Operation, Selector
from baton.selection.timing import GraphTimer, try_timing
from baton.selftest.hardware import best_s
from baton.selftest.report import Hardware, Row, Speed, Status

T = TypeVar("T")
_Timer = Callable[[Callable[[], Any]], float]

_GRAPHS = "step_launch"
_GEMM_TOKENS = 256
_CPU_ROUNDS = 3


@dataclass
class _Checked:
    """The worst error and the largest call that one implementation has had so far."""

    error: float = 0.0
    largest: Speed | None = None  # its seconds are not known yet
    launch: Callable[[], Any] | None = None


class _SelftestSelector(Selector):
    """A selector that ignores cached verdicts, checks the references too, and keeps each kernel's largest call."""

    def __init__(self, hardware: Hardware, platform: Platform, ranks: GroupCoordinator, tuning_seconds: float) -> None:
        super().__init__(platform, ranks, tuning_seconds)
        self.checked: dict[tuple[str, str], _Checked] = {}
        self._hardware = hardware

    def recall(self, question: str, kind: type[T]) -> T | None:
        return None

    def prove(self, operations: Sequence[Operation[Any]], steps: Callable[[], None]) -> None:
        if self.platform.is_gpu:
            super().prove(operations, steps)
        else:
            steps()

    def check(self, operation: Operation[T], implementation: Implementation[T], call: KernelCall[T]) -> Any:
        if implementation is operation.reference:
            operation = _with_oracle(operation)
        elif self.has_passed(operation, implementation):
            return call.run(implementation.loaded)
        result, error = self.compare(operation, implementation, call)
        checked = self.checked.setdefault(_label(operation.name, implementation.name), _Checked())
        checked.error = max(checked.error, error / (call.tolerance or 1))
        speed = Speed(0, *call.work(result))
        if checked.largest is None or speed.floor_s(self._hardware) > checked.largest.floor_s(self._hardware):
            checked.largest, checked.launch = speed, partial(call.run, implementation.loaded)
        return result


@cache
def _with_oracle(operation: Operation[Any]) -> Operation[Any]:
    """Gives a reference something to be compared with: a simpler attention, or else a second run of itself."""
    is_back_end = operation.name.endswith(("prefill_attention", "decode_attention"))
    load = (lambda: _plain_attention) if is_back_end else operation.reference.load
    return Operation(operation.name, [operation.reference, Implementation("oracle", load)], "the selftest")


def _plain_attention(shape: AttentionShape, table: Tensor, page_size: int) -> AttentionBackend:
    if shape.mla is None:
        return BatonAttention(shape, table, "torch")
    return MlaBackend(shape, table, page_size, TritonMlaKernels(shape, table, "torch"))


def _label(operation: str, implementation: str) -> tuple[str, str]:
    """The row that an implementation is shown in. GEMMs are autotuned for each shape and tile, but shown together."""
    if "gemm_" not in operation:
        return operation, implementation
    return "fused_gemm_fp8" if "_fp8_" in operation else "fused_gemm", re.sub(r"_\d+x\d+$", "", implementation)


@torch.inference_mode()
def check_kernels(args: ServerArgs, hardware: Hardware) -> Iterator[Row]:
    selectors: list[_SelftestSelector] = []

    def make_selector(platform: Platform, ranks: GroupCoordinator, tuning_seconds: float) -> Selector:
        selectors.append(_SelftestSelector(hardware, platform, ranks, tuning_seconds))
        return selectors[0]

    folder = Path(args.model_path)
    config = read_config(folder, args.config_overrides())
    worker = RankWorker(args, config, folder, selector_type=make_selector)
    (selector,), failed = selectors, set()
    for operation, choice in worker.kernels.items():
        for implementation, reason in choice.rejected.items():
            failed.add(label := _label(operation, implementation))
            yield Row(*label, Status.FAIL, f"{folder.name}, {operation}: {reason}")
    platform = selector.platform
    with try_timing(platform, wait_s=math.inf):  # once the other models' checks have left the GPU
        on_cpu = partial(best_s, platform, rounds=_CPU_ROUNDS)
        timer: _Timer = GraphTimer(gpu_of(platform.device)) if platform.is_gpu else on_cpu
        for label, checked in sorted(selector.checked.items()):
            if label not in failed and checked.largest and checked.launch:
                # A GPU times calls in a graph, which can hold neither a reference nor another graph.
                is_timed = not (platform.is_gpu and label[1].startswith(("torch", "overlapped")))
                speed = structs.replace(checked.largest, seconds=timer(checked.launch)) if is_timed else None
                yield Row(*label, Status.PASS, speed=speed, error=checked.error)
        dtype, executor = getattr(torch, str(worker.choices["dtype"])), worker.executor
        yield _check_gemm(platform, dtype, timer)
        if (_GRAPHS, "graph") not in failed:
            weights = getattr(torch, config.dtype or "float32") if "packed_linear" in worker.kernels else dtype
            yield _time_graph(platform, executor.target, weights, config)


def _check_gemm(platform: Platform, dtype: torch.dtype, timer: _Timer) -> Row:
    """Checks the library's own GEMM, which every reference relies on, against sums in fp64."""
    width = 4096 if platform.is_gpu else 1024
    x, weight = (torch.randn(rows, width, device=platform.device, dtype=dtype) for rows in (_GEMM_TOKENS, 4 * width))
    expected, tolerance = (x.double() @ weight.double().T).to(dtype), tolerance_for(dtype, ONE_ROUNDING)
    (linear := Linear(weight)).pack()
    try:
        error = assert_close(linear(x), expected, tolerance)
    except Mismatch as mismatch:
        return Row("gemm", "torch", Status.FAIL, str(mismatch))
    speed = Speed(timer(lambda: linear(x)), x.nbytes + weight.nbytes + expected.nbytes, 2 * len(x) * weight.numel())
    return Row("gemm", "torch", Status.PASS, speed=speed, error=error / tolerance)


def _time_graph(platform: Platform, runner: ModelRunner, dtype: torch.dtype, config: ModelConfig) -> Row:
    """Times a decode step's graph, with weights of `dtype`. The start has compared a replay with an eager step."""
    if (graphs := runner.graphs) is None:
        return Row(_GRAPHS, "graph", Status.ABSENT, "steps run eagerly")
    if config.moe is not None or config.quant_config is not None:
        return Row(_GRAPHS, "graph", Status.PASS)
    # A step of a dense model reads every weight but the embedding's.
    attention = 2 * (config.num_heads + config.num_kv_heads) * config.head_dim
    elements = config.hidden_size * (config.num_layers * (attention + 3 * config.intermediate_size) + config.vocab_size)
    speed = Speed(best_s(platform, partial(graphs.graph_set.replay, 1)), elements * dtype.itemsize)
    return Row(_GRAPHS, "graph", Status.PASS, "a decode step of one token", speed)

"""The start-up checks: a rank compares its kernels with the references, and its graphs with eager steps."""

import logging
import operator
import os
import time
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module

import torch
from torch import Tensor

from baton.config.server_args import ServerArgs
from baton.core.arithmetic import cdiv
from baton.core.config import SchedulerConfig
from baton.core.kv_cache.layout import KVCacheLayout
from baton.core.messages import SamplingParams
from baton.core.plan import Plan, StepResult
from baton.device.platforms import Capture, Launch
from baton.executor.executor import Executor
from baton.executor.warm_up import (
    DummyBatch,
    DummyRequest,
    every_kernel,
    every_size,
    run_batch,
    run_eagerly,
    without_graphs,
)
from baton.models.context import BuildContext
from baton.parallel.groups import GroupCoordinator
from baton.selection.attention import AttentionOperations
from baton.selection.compare import MANY_ROUNDINGS, Mismatch, assert_close, tolerance_for
from baton.selection.kernels import KernelOperations, cpp_obstacle
from baton.selection.selector import Implementation, Operation, Selector
from baton.selection.timing import shared_timing_lock
from baton.utils.errors import StartupError
from baton_kernel import KernelKind

logger = logging.getLogger(__name__)

_LONGEST_CHUNK_TOKENS = 4096  # reaches the experts' largest tiles, and keeps the references' temporaries small
_CPU_CHUNK_TOKENS = 100  # more than one block of keys; a large model takes a CPU seconds over these
_BEYOND_A_CHUNK = 4  # the longest request's second chunk, and its reply
_SPARE_BYTES = 1 << 30  # at least so much is kept for graphs and workspaces, which do not exist yet
_SHORT_REQUEST_TOKENS = 16
# More than FlashInfer leaves to Triton, and no graph's size, so that there is padding.
_BATCH = 11
_DRAWN = SamplingParams(4, top_k=50, top_p=0.9)
# In a graph NCCL may add in another order. Deep models amplify that, and some tokens go to other experts.
_TOLERANCE_OF_RANKS, _ROUTED_OTHERWISE = 0.25, 0.25

_Step = tuple[list[Tensor], StepResult]  # what the target's graph left, if it ran


def choose_own_kernels(selector: Selector, args: ServerArgs, dtype: torch.dtype, rank: int) -> KernelKind:
    """Which of Baton's kernels are candidates, or `torch` if none are. A CPU interprets Triton's, for tests."""
    if selector.platform.is_gpu or args.attention_backend == "triton":
        return "triton"
    obstacle = cpp_obstacle(dtype)
    if obstacle and args.attention_backend == "cpp":
        raise StartupError(f"--attention-backend cpp {obstacle}; leave the flag out to let Baton choose.")
    if obstacle and dtype == torch.float32 and rank == args.local_ranks[0]:
        logger.warning("Torch runs this model, more slowly and with fp32 weights: Baton's C++ library %s", obstacle)
    return "cpp" if selector.on_every_rank(obstacle is None) else "torch"


def choose_kernel_launch(selector: Selector, dtype: torch.dtype) -> None:
    """Decides whether kernels use PDL. Call it before any is compiled."""
    platform = selector.platform
    has_choice = _may_time(selector, dtype, "BATON_OVERLAP_KERNELS") and platform.limits.has_dependent_launch
    if selector.on_every_rank(has_choice):
        from baton.selection.gemm import choose_pdl

        choose_pdl(selector, dtype)


def choose_gemms(selector: Selector, context: BuildContext, for_prompts: bool = False) -> None:
    """Autotunes the fused GEMMs. Call it after `prove_kernels`, since they are compared with the separate kernels."""
    if selector.on_every_rank(_may_time(selector, context.parameters.dtype, "BATON_FUSE_PRODUCTS")):
        from baton.selection.gemm import tune_gemms

        tune_gemms(selector, context.fused_linears, context.parameters.dtype, for_prompts)


def _may_time(selector: Selector, dtype: torch.dtype, switch: str) -> bool:
    """Whether to autotune. The fused GEMMs are for 16 bits on a GPU. If Triton does not load, other kernels say so."""
    if not selector.platform.is_gpu or dtype.itemsize != 2 or os.environ.get(switch) == "0":
        return False
    try:
        import_module("baton.selection.gemm")
    except ImportError:
        return False
    return True


def trial_config(
    config: SchedulerConfig, layout: KVCacheLayout, ranks: GroupCoordinator, device: torch.device, own_kind: KernelKind
) -> SchedulerConfig:
    """The settings of a small KV pool: it holds two long chunks, and a copy fits where the real one will be."""
    chunk_tokens = min(config.chunk_tokens, _CPU_CHUNK_TOKENS if own_kind == "cpp" else _LONGEST_CHUNK_TOKENS)
    longest = min(
        config.context_length, cdiv(chunk_tokens + _BEYOND_A_CHUNK, config.block_tokens) * config.block_tokens
    )
    wanted = 2 * len(layout.pages(0, longest)) * layout.page_blocks  # a chunk needs even a window's pages all at once
    wanted += (1 + _BATCH) * layout.blocks_for(_SHORT_REQUEST_TOKENS)
    room = max(config.capacity_blocks // 2, _SPARE_BYTES // layout.block_bytes)
    blocks = ranks.all_reduce_min(min(wanted, room, config.capacity_blocks), device)
    longest = layout.longest_request(blocks, longest)
    chunk_tokens = max(1, longest - _BEYOND_A_CHUNK)
    return replace(config, capacity_blocks=blocks, context_length=longest, chunk_tokens=chunk_tokens, headroom_tokens=0)


def prove_kernels(
    selector: Selector,
    kernels: KernelOperations,
    attention: AttentionOperations,
    config: SchedulerConfig,
    trial_executor: Callable[[], Executor],
) -> None:
    """Compares each kernel with its reference. The trial executor's pool is all NaN, so a read past a length shows."""

    def steps() -> None:
        started_s = time.monotonic()
        is_cpp = kernels.own_kind == "cpp"
        work = "Comparing kernels" if is_cpp else "Compiling kernels, and comparing them"
        logger.info("%s with torch's results; later starts skip this", work)
        kernels.put_on_trial()
        with attention.on_trial():
            executor = trial_executor()
            batches = every_kernel(config.chunk_tokens) if is_cpp else every_size(config.chunk_tokens, executor)
            run_eagerly(executor, config, batches, wipes=True)
        logger.debug("The comparison took %.1f s", time.monotonic() - started_s)

    with shared_timing_lock(selector.platform):
        selector.prove([*kernels.operations, *attention.operations], steps)
    kernels.settle()
    selector.platform.release_cached_memory()


class GraphCheck:
    """Captures CUDA graphs, and compares their replays with eager steps before any request may use them."""

    def __init__(self, selector: Selector, capture: Capture, shapes: str) -> None:
        self._selector = selector
        self._capture = capture
        self._graphs, eager = Implementation("graph", lambda: True), Implementation("eager", lambda: False)
        self._operation = Operation("step_launch", [self._graphs, eager], shapes)
        self._replays, self._is_over = True, False

    def holds(self) -> bool:
        """Whether no rank has found graphs wrong so far."""
        return self._selector.choose_together(self._operation)

    def capture(self, launch: Launch) -> Launch:
        """Captures a launch. After a failure it still runs each once, as the other ranks' collectives expect."""
        if self._is_over:  # memory was lent, and has come back
            return self._capture(launch)
        replay = launch
        if self._selector.choose(self._operation):
            with self._selector.attempt(self._operation, self._graphs):
                replay = self._capture(launch)
        else:
            launch()
        return lambda: replay() if self._replays else launch()

    def passes(self, executor: Executor, config: SchedulerConfig, dtype: torch.dtype, ranks: int) -> bool:
        self._is_over = True
        if not self.holds():
            return False
        if self._selector.on_every_rank(self._selector.has_passed(self._operation, self._graphs)):
            return True
        batch = [DummyRequest(_SHORT_REQUEST_TOKENS - number, _DRAWN) for number in range(_BATCH)]
        target, comparisons = executor.target, []
        if target.graphs is not None:
            comparisons.append(self._both_ways(executor, config, batch[: target.graphs.graph_set.largest]))
        if target.piecewise is not None:
            with without_graphs(executor, keeps_piecewise=True):
                comparisons.append(self._both_ways(executor, config, batch[: target.piecewise.graph_set.largest]))
        target.replays = 0
        tolerance = _TOLERANCE_OF_RANKS if ranks > 1 else tolerance_for(dtype, MANY_ROUNDINGS)
        with self._selector.attempt(self._operation, self._graphs):
            for replayed, eager in comparisons:
                _compare(replayed, eager, tolerance)
            self._selector.accept(self._operation, self._graphs)
        return self.holds()

    def _both_ways(
        self, executor: Executor, config: SchedulerConfig, batch: DummyBatch
    ) -> tuple[list[_Step], list[_Step]]:
        replayed = _steps(executor, config, batch)
        self._replays = False
        eager = _steps(executor, config, batch)
        self._replays = True
        return replayed, eager


def _steps(executor: Executor, config: SchedulerConfig, batch: DummyBatch) -> list[_Step]:
    steps: list[_Step] = []

    def observe(plan: Plan, result: StepResult) -> None:
        output = executor.target.replayed
        outputs = () if output is None else (output.hidden, output.logits)
        steps.append(([tensor.clone() for tensor in outputs if tensor is not None], result))

    run_batch(executor, config, batch, observe)
    return steps


def _compare(replayed: list[_Step], eager: list[_Step], tolerance: float) -> None:
    for (outputs, result), (expected, expected_result) in zip(replayed, eager, strict=True):
        for actual, wanted in zip(outputs, expected, strict=True):
            assert_close(actual, wanted, tolerance, int(_ROUTED_OTHERWISE * len(wanted)))
        if result.tokens != expected_result.tokens:
            if outputs and all(map(torch.equal, outputs, expected)):
                raise Mismatch("it draws other tokens from the same hidden states than an eager step does")
            return  # a near-tie, after which the contexts differ
        if differing := sum(map(operator.ne, result.drafts, expected_result.drafts)):
            if differing > max(1, len(result.drafts) / 2):
                raise Mismatch("most of its drafts differ from those of an eager step")
            return

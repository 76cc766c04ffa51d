"""The warm-up: dummy requests that between them reach every kernel that serving can. Each rank plans them itself."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from msgspec.structs import replace

from baton.core.config import SchedulerConfig
from baton.core.engine_core import EngineCore
from baton.core.kv_cache.layout import FIRST_BLOCK, HOLE
from baton.core.messages import SamplingParams, Submit
from baton.core.plan import Plan, StepResult
from baton.core.tokens import packed
from baton.device.platforms import platform_of
from baton.executor.executor import Executor
from baton.executor.sampler import Sampler
from baton.selection.timing import shared_timing_lock

_FIRST_PROMPT_TOKENS = 40
_BATCH, _LONG_IN_BATCH = 32, (301, 70, 17)
_FEW_TOKENS = 3, 7, 13, 29, 61, 125  # one for each range of tokens that has GEMM tiles of its own
_GREEDY, _PLAIN = SamplingParams(1, temperature=0), SamplingParams(4)
_SCORED = replace(_GREEDY, score_from=0)  # the head then gets more tokens than a small pool has requests
_FILTERED = SamplingParams(4, top_k=50, top_p=0.9, min_p=0.01, top_logprobs=1)
_PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.3, "presence_penalty": 0.5}
# The sampler has kernels for logits as they are, and for those that were changed in fp32.
_DRAWS = _PLAIN, _FILTERED, replace(_PLAIN, **_PENALTIES), replace(_FILTERED, **_PENALTIES)


@dataclass(frozen=True)
class DummyRequest:
    """The shape of a made-up request."""

    prompt_tokens: int
    params: SamplingParams
    n: int = 1


DummyBatch = Sequence[DummyRequest]

_CPU_BATCHES: list[DummyBatch] = [[DummyRequest(_FIRST_PROMPT_TOKENS, params, n=2)] for params in _DRAWS[::3]]


def warm_up(executor: Executor, config: SchedulerConfig) -> None:
    """Runs every kernel once, so that no request waits for one to compile or load."""
    platform = platform_of(executor.device)
    with shared_timing_lock(platform):
        run_eagerly(executor, config, every_size(config.chunk_tokens, executor) if platform.is_gpu else _CPU_BATCHES)


def every_kernel(longest: int) -> list[DummyBatch]:
    """One batch that reaches each of the CPU's kernels with many tokens and with few, and every step of sampling."""
    return [[DummyRequest(longest, replace(_DRAWS[-1], max_new_tokens=2), n=2), DummyRequest(2, _SCORED)]]


def every_size(longest: int, executor: Executor) -> list[DummyBatch]:
    """Batches that reach every tile. Kernels change tiles with the number of tokens, at most every factor of four."""
    lengths = [_FIRST_PROMPT_TOKENS]
    while lengths[-1] < longest:
        lengths.append(min(4 * lengths[-1], longest))
    # DeepEP changes its mode beyond so many, and each mode has kernels of its own.
    if _FIRST_PROMPT_TOKENS < (most := executor.target.dispatcher.max_graph_tokens or 0) < longest:
        lengths[1:1] = most, most + 1
    # Its requests end in halves, so that every size of batch decodes. Those of one token make its first step mixed.
    prompts = (*_LONG_IN_BATCH, *(1 + i % 3 for i in range(_BATCH - len(_LONG_IN_BATCH))))
    shrinking = [DummyRequest(n, replace(_PLAIN, max_new_tokens=7 - i.bit_length())) for i, n in enumerate(prompts)]
    return [
        *_CPU_BATCHES,
        *([DummyRequest(_FEW_TOKENS[0], replace(params, max_new_tokens=1))] for params in _DRAWS[1:3]),
        *([DummyRequest(tokens, _SCORED)] for tokens in _FEW_TOKENS),
        *([DummyRequest(tokens, _GREEDY)] for tokens in lengths[1:-1]),
        [DummyRequest(lengths[-1] + 2, replace(_GREEDY, max_new_tokens=2))],  # a few tokens after a long context
        # Two long prompts share a step, and a long chunk of the second follows what that step has cached.
        [DummyRequest(tokens, _GREEDY) for tokens in (lengths[-1] * 17 // 32, lengths[-1])],
        [*shrinking, DummyRequest(_FIRST_PROMPT_TOKENS, _GREEDY)],
    ]


@torch.inference_mode()
def run_eagerly(
    executor: Executor, config: SchedulerConfig, batches: Iterable[DummyBatch], wipes: bool = False
) -> None:
    """Runs batches without graphs. A replay would leave uncompiled the kernels of the steps that cannot replay one."""
    executor.kv_pool.copy_blocks(((HOLE, FIRST_BLOCK),))  # with pages of one token, no step does
    with without_graphs(executor):
        for batch in batches:
            if wipes:
                executor.kv_pool.wipe()
            run_batch(executor, config, batch)


@contextmanager
def without_graphs(executor: Executor, keeps_piecewise: bool = False) -> Iterator[None]:
    set_aside = [(runner, runner.graphs, runner.piecewise) for runner in executor.runners]
    for runner in executor.runners:
        runner.graphs, runner.piecewise = None, runner.piecewise if keeps_piecewise else None
    try:
        yield
    finally:
        for runner, graphs, piecewise in set_aside:
            runner.graphs, runner.piecewise = graphs, piecewise


def run_batch(
    executor: Executor,
    config: SchedulerConfig,
    batch: DummyBatch,
    observe: Callable[[Plan, StepResult], None] | None = None,
) -> None:
    core = EngineCore(executor.kv_pool.layout, config)
    for id, request in enumerate(batch):
        new_tokens = min(request.params.max_new_tokens, config.context_length - 1)
        length = max(1, min(request.prompt_tokens, config.context_length - new_tokens))
        prompt = [(1009 * id + 7919 * position + position**2) % config.vocab_size for position in range(length)]
        score_from = (
            request.params.score_from if isinstance(executor.sampler, Sampler) and not executor.denoiser else None
        )
        params = replace(request.params, max_new_tokens=new_tokens, seed=id, score_from=score_from)
        core.handle(Submit(id, packed(prompt), params, n=request.n))
    while (plan := core.plan()) is not None:
        result = executor.launch(plan)()
        if observe is not None:
            observe(plan, result)
        # Only the last stage knows the real result.
        spans = [span for span in plan.spans if span.samples]
        drafts = ((0,) * plan.proposes,) * len(spans)
        tokens = [(0,) * (config.block_tokens + min(1, span.drafts)) for span in spans]
        core.handle(StepResult(tokens, [b""] * len(spans), (), drafts, scores=(b"",) * len(plan.scores)))
    executor.pipe.flush()

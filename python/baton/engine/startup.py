"""Assembles an engine inside its process."""

import gc
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from baton.core.config import CoreConfig
from baton.core.handoff.io import Effect
from baton.core.handoff.protocol import VERSION
from baton.core.messages import SamplingParams, Submit
from baton.core.worker import Worker
from baton.disaggregation.identity import Identity, fingerprint
from baton.disaggregation.transports.tensor_memory import TensorMemory
from baton.engine.loop import Inbox, StepLoop
from baton.engine.wire import Ready, Start, Update
from baton.errors import StartupError
from baton.executor.build import build_executor
from baton.executor.executor import Executor
from baton.models.config import read_config

_WARM_UP_TOKENS = 40


def start_engine(start: Start, inbox: Inbox, to_front_end: Callable[[Update], None]) -> tuple[StepLoop, Ready]:
    args, folder = start.args, Path(start.model_folder)
    config = read_config(folder, args.config_overrides())
    try:
        built = build_executor(args, config, folder)
        executor, arena = built.executor, built.executor.arena
        _warm_up(executor, built.core_config)
    except torch.OutOfMemoryError:
        raise StartupError("The GPU ran out of memory; free it, or lower --mem-fraction-static.") from None

    settings = {
        "dtype": built.choices["dtype"],
        "kv_cache_dtype": built.choices["kv_cache_dtype"],
        "mamba_ssm_dtype": args.mamba_ssm_dtype if config.delta else "none",
        "quantization": "fp8" if config.fp8_block else args.quantization or "none",
        "weights": built.weights,
    }
    identity = Identity(VERSION, secrets.randbits(63), fingerprint(config, settings), arena.layout)
    to_manager: Callable[[Sequence[Effect]], None] = _no_manager
    manager_port = None
    if args.disaggregation_mode != "null":
        from baton.disaggregation.manager import Manager  # spares other workers the import of an HTTP client

        manager = Manager(args, identity, TensorMemory(arena.blocks.view(-1)), inbox.put)
        to_manager, manager_port = manager.apply, manager.port

    worker = Worker(arena.layout, built.core_config)
    loop = StepLoop(worker, executor, inbox, to_front_end, to_manager, min(1.0, args.watchdog_timeout / 4))
    gc.freeze()  # a full collection would otherwise walk all of torch in the middle of a step
    return loop, Ready(identity, manager_port, built.core_config.context_length, built.choices, worker.load())


def _warm_up(executor: Executor, config: CoreConfig) -> None:
    """Runs every kernel once, so that no request waits for one to compile. Its core is then thrown away."""
    prompt = [0] * max(1, min(_WARM_UP_TOKENS, config.context_length - 2))
    for params in (SamplingParams(2), SamplingParams(2, top_k=2, top_logprobs=1, repetition_penalty=1.1)):
        worker = Worker(executor.arena.layout, config)
        worker.handle(Submit(0, prompt, params, n=2))
        while (plan := worker.plan()) is not None:
            worker.handle(executor.submit(plan).result())
    executor.graph_steps = 0


def _no_manager(effects: Sequence[Effect]) -> None:
    raise AssertionError("a worker that does both phases was asked for a hand-off")

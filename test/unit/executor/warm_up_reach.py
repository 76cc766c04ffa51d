"""Warms up published shapes on the census's absent H100, and prints as JSON what that has reached and missed."""

import json
from dataclasses import replace

import torch

from baton.core.plan import DpMetadata, Plan, Span, SpanKind
from baton.executor.startup_checks import trial_config
from baton.executor.warm_up import every_size, run_batch, run_eagerly, without_graphs
from baton.parallel.groups import GroupCoordinator
from benchmark.census.doubles import H100, doubles
from benchmark.census.rank import MetaRank
from benchmark.census.recorder import Recorder, RecordingGpu
from benchmark.census.shapes import SHAPES, Step

DEFAULT_DEEPEP = {"tp_size": 8, "dp_size": 8, "enable_dp_attention": True, "moe_a2a_backend": "deepep"}
CASES = {"deepep": replace(SHAPES["deepseek-deepep"], flags=DEFAULT_DEEPEP), "hybrid": SHAPES["qwen3-next-tp4"]}


def specialisation(launch):
    """All that Triton compiles a kernel for."""
    parameters = {parameter.name: parameter for parameter in launch.function.params}

    def essence(name, value):
        varies = name in parameters and parameters[name].do_not_specialize
        if isinstance(value, torch.Tensor):
            return value.dtype, varies or value.storage_offset() * value.itemsize % 16 == 0
        if name in parameters and not parameters[name].is_constexpr and value is not None:
            return varies or isinstance(value, float) or (value == 1, value % 16 == 0)
        return value

    return launch.name, *((name, essence(name, value)) for name, value in launch.arguments.items())


def kernels_of(launches):
    return {specialisation(launch) for launch in launches if launch.kind == "triton"}


def late_kernels(rank):
    """Those that a prompt needs on one rank while the others are idle, and the warm-up has not launched."""
    executor, config, late = rank.executor, rank.scheduler_config, set()
    with rank._recording() as launches:
        run_eagerly(executor, config, every_size(config.chunk_tokens, executor))
    warm, idle = kernels_of(launches), (0,) * (executor.dp_groups - 1)
    for tokens in (1, 20, 33, 128, 129, 256, 300, 1024):
        span = Span(SpanKind.PREFILL, 0, 0, tokens, samples=True)
        uneven = DpMetadata((tokens, *idle), False, (0, *idle))
        with without_graphs(executor):
            launches, _ = rank._launch(Plan(rank._new_requests(Step(1, 0, tokens)), spans=(span,), dp_metadata=uneven))
        late |= {f"{name} at {tokens}" for name, *_ in kernels_of(launches) - warm}
    return sorted(late)


@torch.inference_mode()
def trial_steps(rank):
    executor, steps = rank.executor, []
    config = trial_config(rank.scheduler_config, executor.kv_pool.layout, GroupCoordinator(), executor.device, "triton")
    with rank._recording(), without_graphs(executor):
        for batch in every_size(config.chunk_tokens, executor):
            run_batch(executor, config, batch, lambda plan, _: steps.append([(s.start, s.length) for s in plan.spans]))
    return steps


if __name__ == "__main__":
    gpu = RecordingGpu(H100, recorder := Recorder())
    gpu.only = ""
    with doubles(recorder), gpu.installed():
        ranks = {name: MetaRank(recorder, shape, 4) for name, shape in CASES.items()}
        late = {name: late_kernels(rank) for name, rank in ranks.items()}
        print(json.dumps({"late": late, "trial": trial_steps(ranks["hybrid"])}))

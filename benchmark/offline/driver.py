"""Starts an engine and times batches on it."""

import multiprocessing
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from baton.api import Engine
from baton.models.config import ModelConfig, read_config
from benchmark.common.output import Json

P = ParamSpec("P")
T = TypeVar("T")

_CONTEXT_TOKENS = 16_384
_CHANCE_HIT_TOKENS = 4  # with small pages, random prompts may share fewer than this


@dataclass(frozen=True)
class Setup:
    """The model folder, engine flags and workload scale of a run."""

    folder: Path
    flags: Json
    divisor: int  # of every length; 1 is the real workload

    def start(self, **defaults: Any) -> Engine:
        return Engine(str(self.folder), **(defaults | self.flags))

    def start_dummy(self, **defaults: Any) -> Engine:
        return self.start(load_format="dummy", context_length=self.scaled(_CONTEXT_TOKENS), **defaults)

    def config(self) -> ModelConfig:
        return read_config(self.folder)

    def scaled(self, tokens: int) -> int:
        return max(1, tokens // self.divisor)


def in_fresh_process(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Calls a function in a new process, so that no measurement inherits the imports, heap or GPU memory of another."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args, **kwargs).result()


def fill_kernel_caches(setup: Setup, **flags: str) -> None:
    """Starts an engine once, as a first start compiles, checks and autotunes its kernels. A CPU has none."""
    if setup.flags.get("device") != "cpu":
        in_fresh_process(_start, replace(setup, flags=setup.flags | flags))


def _start(setup: Setup) -> None:
    setup.start_dummy().shutdown()


def generate(
    engine: Engine, prompts: Sequence[list[int]], new_tokens: Sequence[int], temperature: float = 0.0
) -> tuple[float, list[list[int]]]:
    """Returns the seconds taken and the replies. Raises if the engine did less than the whole work."""
    sampling = [{"temperature": temperature, "max_new_tokens": count, "ignore_eos": True} for count in new_tokens]
    began_s = time.perf_counter()
    results = engine.generate(input_ids=list(prompts), sampling_params=sampling)
    elapsed_s = time.perf_counter() - began_s
    replies = [result["output_ids"] for result in results]
    if list(map(len, replies)) != list(new_tokens):
        raise RuntimeError("A reply does not have the length that was asked for.")
    if any(result["meta_info"]["cached_tokens"] >= _CHANCE_HIT_TOKENS for result in results):
        raise RuntimeError("A prompt hit the prefix cache, so its time would flatter the engine.")
    return elapsed_s, replies

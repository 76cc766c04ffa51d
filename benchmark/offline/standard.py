"""The standard workloads on dummy weights, each beside its floor and a peer."""

import random
import time
from dataclasses import dataclass

from msgspec.structs import asdict

from baton.api import Engine
from baton.selftest.report import Hardware
from benchmark.common.floors import ModelSizes, WorkCounts, batch_work, decode_work, floor_s, prefill_work
from benchmark.common.output import Json, print_table
from benchmark.common.prompts import random_prompt
from benchmark.offline.driver import Setup, generate

_PREFILL_TOKENS = (128, 512, 1024, 8192)
_DECODE_BATCHES = (1, 32, 128)
_DECODE_PROMPT_TOKENS, _DECODE_LEAD_STEPS, _DECODE_STEPS = 1024, 8, 256
_MIXED_REQUESTS, _MIXED_TOKENS, _MIXED_TEMPERATURE = 256, (100, 1024), 0.6


@dataclass(frozen=True)
class Timings:
    """The measured time and the work of each standard workload, and the engine's settings."""

    settings: Json
    seconds: dict[str, float]  # by the name of the result, whatever its unit
    work: dict[str, WorkCounts]


def mixed_requests(vocab_size: int) -> tuple[list[list[int]], list[int]]:
    """The prompts and the replies' lengths. The seed and the order of the draws define the workload."""
    generator = random.Random(0)
    prompts = [random_prompt(generator, generator.randint(*_MIXED_TOKENS), vocab_size) for _ in range(_MIXED_REQUESTS)]
    return prompts, [generator.randint(*_MIXED_TOKENS) for _ in prompts]


class Workloads:
    """Runs the standard workloads on one engine. Each returns its seconds and its work."""

    def __init__(self, engine: Engine, setup: Setup) -> None:
        self._engine = engine
        self._scaled = setup.scaled
        self._vocab_size = setup.config().vocab_size
        self._generator = random.Random(1)

    def warm_up(self) -> None:
        self._best_s(2, self._scaled(max(_PREFILL_TOKENS)), 2, repeats=1)

    def prefill(self, tokens: int) -> tuple[float, WorkCounts]:
        return self._best_s(1, self._scaled(tokens), 1, repeats=3), prefill_work(self._scaled(tokens))

    def decode(self, batch: int) -> tuple[float, WorkCounts]:
        """Times a decode step as a long run less a short one, which takes away the prefill."""
        prompt, lead, steps = self._scaled(_DECODE_PROMPT_TOKENS), _DECODE_LEAD_STEPS, self._scaled(_DECODE_STEPS)
        extra_s = self._best_s(batch, prompt, lead + steps, repeats=1) - self._best_s(batch, prompt, lead, repeats=2)
        return extra_s / steps, decode_work(batch, prompt + lead + steps // 2)

    def mixed(self) -> tuple[float, WorkCounts]:
        prompts, new_tokens = mixed_requests(self._vocab_size)
        prompts = [prompt[: self._scaled(len(prompt))] for prompt in prompts]
        new_tokens = list(map(self._scaled, new_tokens))
        elapsed_s, _ = generate(self._engine, prompts, new_tokens, _MIXED_TEMPERATURE)
        return elapsed_s, batch_work(list(map(len, prompts)), new_tokens)

    def _best_s(self, batch: int, prompt_tokens: int, new_tokens: int, repeats: int) -> float:
        def once_s() -> float:
            prompts = [random_prompt(self._generator, prompt_tokens, self._vocab_size) for _ in range(batch)]
            return generate(self._engine, prompts, [new_tokens] * batch)[0]

        return min(once_s() for _ in range(repeats))


def first_reply_s(engine: Engine, spawned_s: float) -> float:
    """`spawned_s` is the monotonic time before this process began, so the start includes Python and every import."""
    generate(engine, [[1, 2, 3]], [2], _MIXED_TEMPERATURE)
    return time.monotonic() - spawned_s


def measure(setup: Setup, spawned_s: float) -> Timings:
    with setup.start_dummy() as engine:
        start_s = first_reply_s(engine, spawned_s)
        workloads = Workloads(engine, setup)
        workloads.warm_up()
        results = {f"prefill_{tokens}_ms": workloads.prefill(tokens) for tokens in _PREFILL_TOKENS}
        results |= {f"decode_bs{batch}_ms": workloads.decode(batch) for batch in _DECODE_BATCHES}
        results["offline_tok_s"] = workloads.mixed()
        seconds = {"start_s": start_s} | {name: elapsed_s for name, (elapsed_s, _) in results.items()}
        return Timings(engine.get_server_info(), seconds, {name: work for name, (_, work) in results.items()})


def report(setup: Setup, timings: Timings, speeds: Hardware, peer: Json) -> Json:
    settings = timings.settings
    sizes = ModelSizes(setup.config(), settings["dtype"])
    rows = [_row(name, timings, sizes, speeds, peer.get(name)) for name in timings.seconds]
    print_table(
        f"Standard workloads{f' at 1/{setup.divisor} of their lengths' if setup.divisor > 1 else ''}: "
        f"{settings['dtype']} and {settings['attention_backend']} attention on {speeds.device} "
        f"({speeds.bytes_per_s / 1e9:,.0f} GB/s, {speeds.operations_per_s / 1e12:.3g} TFLOP/s)",
        rows,
    )
    mixed = timings.work["offline_tok_s"]
    tokens = {"in": mixed.tokens - mixed.samples + _MIXED_REQUESTS, "out": mixed.samples}
    return {"rows": rows, "mixed_tokens": tokens, "hardware": asdict(speeds), "settings": settings}


def _row(name: str, timings: Timings, sizes: ModelSizes, speeds: Hardware, peer: float | None) -> Json:
    """Both ratios are speeds, so more is better in every row."""
    elapsed_s, work = timings.seconds[name], timings.work.get(name)
    is_rate = name.endswith("_tok_s")

    def in_unit(seconds: float) -> float:
        return work.samples / seconds if work and is_rate else seconds * (1e3 if name.endswith("_ms") else 1)

    value, min_s = in_unit(elapsed_s), floor_s(work, sizes, speeds) if work else None
    return {
        "workload": name,
        "baton": value,
        "floor": min_s and in_unit(min_s),
        "speed_over_floor": min_s and min_s / elapsed_s,
        "peer": peer,
        "speed_over_peer": peer and (value / peer if is_rate else peer / value),
    }

"""Resident host memory as requests are served, beside what the weights and the KV pool need."""

import random

import psutil

from baton.api import Engine
from benchmark.common.floors import ModelSizes
from benchmark.common.output import MIB, Json, print_table
from benchmark.common.prompts import random_prompt
from benchmark.offline.driver import Setup, generate

_REQUESTS_PER_ROUND = 16
# Lengths vary, because a cache of kernels or buffers for each shape would not grow under a fixed one.
_PROMPT_TOKENS, _NEW_TOKENS = (64, 448), (16, 64)
_POOL_TOKENS = 8192  # two rounds fill it, so that the later ones evict


def run(setup: Setup, rounds: int) -> Json:
    generator = random.Random(0)
    with setup.start(max_total_tokens=setup.scaled(_POOL_TOKENS)) as engine:
        settings = engine.get_server_info()
        rows = [_resident(0)]
        for done in range(1, rounds + 1):
            _serve_round(engine, setup, generator)
            rows.append(_resident(done * _REQUESTS_PER_ROUND))
    config, is_packed = setup.config(), "packed_linear" in settings["kernels"]
    sizes = ModelSizes(config, settings["dtype"], config.dtype if is_packed else None)
    weights_mib, kv_pool_mib = sizes.weight_bytes / MIB, settings["max_total_num_tokens"] * sizes.token_bytes / MIB
    growth = {name: rows[-1][name] - rows[rounds // 2][name] for name in ("engine_mib", "front_end_mib")}
    title = f"Resident memory; the weights take {weights_mib:,.0f} MiB and the KV pool {kv_pool_mib:,.0f} MiB"
    print_table(f"{title} on the {settings['device']} device", [*rows, {"requests": "second half's growth", **growth}])
    return {
        "device": settings["device"],
        "weights_mib": weights_mib,
        "kv_pool_mib": kv_pool_mib,
        "rows": rows,
        "second_half_growth": growth,
    }


def _serve_round(engine: Engine, setup: Setup, generator: random.Random) -> None:
    def lengths(bounds: tuple[int, int]) -> list[int]:
        return [setup.scaled(generator.randint(*bounds)) for _ in range(_REQUESTS_PER_ROUND)]

    vocab_size = setup.config().vocab_size
    prompts = [random_prompt(generator, tokens, vocab_size) for tokens in lengths(_PROMPT_TOKENS)]
    generate(engine, prompts, lengths(_NEW_TOKENS), temperature=0.6)


def _resident(requests: int) -> Json:
    """The resident memory of this process, which is the front end, and of its descendants: the engine and the ranks."""
    front_end = psutil.Process()
    return {
        "requests": requests,
        "engine_mib": sum(child.memory_info().rss for child in front_end.children(recursive=True)) / MIB,
        "front_end_mib": front_end.memory_info().rss / MIB,
    }

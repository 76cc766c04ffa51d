"""Expert load balance: the busiest rank's load over the mean, before and after a rebalance. The target is 1.15.

    python -m benchmark.experts [--tiny] [--model ibm-granite/granite-3.1-1b-a400m-instruct] [--json experts.json]

Each layer starts with expert `slot % experts` in each slot. It is balanced on one sample and judged on a fresh one.
`before`, `after` and `bound` are means over the layers, and each `worst` is the worst layer of the column to its left.
No placement can beat `bound`. `moved` is the share of slots that changed, and `ms` is processor time for a layer.

DeepSeek's load is synthetic: 256 experts, top-8, 58 layers, and lognormal popularity. A sample is 100 decode steps of
128 tokens a rank, and `one_step` judges on a single step. Sigma 1 resembles DeepSeek-R1 in NVIDIA's "Scaling Expert
Parallelism in TensorRT-LLM", part 1, table 1: the hottest expert has 11.9 times the mean, and the busiest of 32 ranks
2.56. Sigma 1.5 is harsher. The model's load is what Baton records as it prefills random paragraphs of the manual.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Iterator
from random import Random

import numpy as np
from numpy.typing import NDArray

import baton
from baton.parallel.moe.balance import Placement, balance, imbalance
from benchmark import ROOT
from benchmark.common.arguments import new_parser
from benchmark.common.output import Json, print_table, write_json

Loads = NDArray[np.int64]  # tokens, [layers, experts]

TARGET = 1.15
EXPERTS, TOP_K, LAYERS = 256, 8, 58
SIGMAS = 1.0, 1.5
STEPS, TOKENS_PER_RANK = 100, 128
# Ranks and slots. The last shows what a third slot buys at 144 ranks.
DEEPSEEK_LAYOUTS = (32, 288), (64, 320), (72, 288), (144, 288), (144, 432)
# Ranks and redundant experts.
MODEL_LAYOUTS = (4, 0), (4, 8), (8, 0), (8, 8)


def parse_arguments() -> argparse.Namespace:
    parser = new_parser("experts", __doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a mixture of experts")
    parser.add_argument("--paragraphs", type=int, default=64, help="paragraphs of the manual in each sample")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the synthetic load and of the paragraphs")
    parser.add_argument("--tiny", action="store_true", help="try it out: two synthetic layers, and no model")
    options = parser.parse_args()
    if options.seed < 0 or not 0 < options.paragraphs <= len(manual_paragraphs()) // 2:
        parser.error("--seed must not be negative, and --paragraphs must be from 1 to half of the manual's")
    return options


def lower_bound(load: NDArray[np.int64], slots: int, ranks: int) -> float:
    """An imbalance that no placement beats: the hottest replica, and the least that its rank's other slots can hold."""
    redundant = slots - len(load)
    # An expert's load over 1, 2, 3... replicas. Each redundant slot strikes out at most one of these values.
    hottest = np.sort(load[:, None] / np.arange(1, redundant + 2), axis=None)[-redundant - 1]
    others = np.sort(load)[: max(0, slots // ranks - 1 - redundant)].sum()
    return max(1.0, float((hottest + others) * ranks / load.sum()))


def imbalances(loads: Loads, placements: list[Placement], ranks: int) -> NDArray[np.float64]:
    return np.array([imbalance(load, placement, ranks) for load, placement in zip(loads, placements, strict=True)])


def measure(seen: Loads, fresh: Loads, ranks: int, slots: int, step: Loads | None = None) -> Json:
    trivial = tuple(slot % seen.shape[1] for slot in range(slots))
    placements, times_ms = [], []
    for load in seen:
        start_s = time.thread_time()
        placements.append(balance(load, trivial, ranks))
        times_ms.append(1000 * (time.thread_time() - start_s))
    before, after = imbalances(fresh, [trivial] * len(fresh), ranks), imbalances(fresh, placements, ranks)
    bounds = [lower_bound(load, slots, ranks) for load in fresh]
    figures = {
        "before": before.mean(),
        "before_worst": before.max(),
        "after": after.mean(),
        "after_worst": after.max(),
        "bound": np.mean(bounds),
        "bound_worst": max(bounds),
        **({} if step is None else {"one_step": imbalances(step, placements, ranks).mean()}),
        "moved": np.mean(np.array(placements) != trivial),
        "ms": np.mean(times_ms),
        "ms_worst": max(times_ms),
    }
    row = {"ranks": ranks, "slots": slots, **{name: float(value) for name, value in figures.items()}}
    return row | {"layers_missed": int((after > TARGET).sum())}


def synthetic_rows(sigma: float, layers: int, seed: int) -> Iterator[Json]:
    generator = np.random.default_rng(seed)
    popularity = generator.lognormal(0, sigma, (layers, EXPERTS))
    # A token picks an expert at most once, which caps the expert's part. Normalising lifts it again, less each time.
    for _ in range(20):
        popularity = np.minimum(popularity, popularity.sum(axis=1, keepdims=True) / TOP_K)
    popularity /= popularity.sum(axis=1, keepdims=True)
    hottest = float(popularity.max(axis=1).mean() * EXPERTS)
    for ranks, slots in DEEPSEEK_LAYOUTS:
        picks = ranks * TOKENS_PER_RANK * TOP_K
        seen, fresh, step = (generator.multinomial(steps * picks, popularity) for steps in (STEPS, STEPS, 1))
        yield {"sigma": sigma, "hottest": hottest, **measure(seen, fresh, ranks, slots, step)}


def manual_paragraphs() -> list[str]:
    blocks = [block for page in sorted(ROOT.glob("docs/*.md")) for block in page.read_text("utf-8").split("\n\n")]
    return [block for block in blocks if 200 <= len(block) <= 1000 and block[0].isalpha()]


def record(engine: baton.Engine, prompts: list[str]) -> tuple[Loads, int]:
    """The routing of a prefill of the prompts, and how many tokens they have."""
    engine.flush_cache()
    engine.start_expert_distribution_record()
    replies = engine.generate(prompts, {"max_new_tokens": 1, "temperature": 0})
    engine.stop_expert_distribution_record()
    counts = json.loads(engine.dump_expert_distribution_record().read_text())["logical_count"]
    return np.array(counts, dtype=np.int64), sum(reply["meta_info"]["prompt_tokens"] for reply in replies)


def model_results(model: str, paragraphs: int, seed: int) -> Json:
    prompts = Random(seed).sample(manual_paragraphs(), 2 * paragraphs)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SGLANG_EXPERT_DISTRIBUTION_RECORDER_DIR"] = folder
        with baton.Engine(model, expert_distribution_recorder_mode="stat", max_total_tokens=16_384) as engine:
            seen, seen_tokens = record(engine, prompts[:paragraphs])
            fresh, fresh_tokens = record(engine, prompts[paragraphs:])
    rows = [measure(seen, fresh, ranks, seen.shape[1] + redundant) for ranks, redundant in MODEL_LAYOUTS]
    return {
        "name": model,
        "tokens": [seen_tokens, fresh_tokens],
        "rows": rows,
        "loads": [seen.tolist(), fresh.tolist()],
    }


def main() -> None:
    options = parse_arguments()
    layers = 2 if options.tiny else LAYERS
    results: Json = {"synthetic": [row for sigma in SIGMAS for row in synthetic_rows(sigma, layers, options.seed)]}
    print_table(f"DeepSeek's shape, {layers} layers; hottest is the top expert over the mean", results["synthetic"])
    if not options.tiny:
        model = results["model"] = model_results(options.model, options.paragraphs, options.seed)
        seen, fresh = model["tokens"]
        print_table(f"{options.model}, balanced on {seen:,} tokens and judged on {fresh:,}", model["rows"])
    if options.json:
        write_json(options.json, results)


if __name__ == "__main__":
    main()

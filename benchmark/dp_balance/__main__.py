"""Prefill load balance over 8 DP ranks in lockstep.

    python -m benchmark.dp_balance [--prompts 2000] [--runs 3] [--json balance.json]

The real core runs on a simulated clock, against a model of DeepSeek-V3.1 on H200s. The baseline is the same core with
round-robin placement and chunks of a fixed number of tokens. TTFT is the prefill worker's part: queue and compute.
The target is to lose at most a third as much time to the slowest rank, with no worse throughput or TTFT.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from random import Random

from baton.core.config import SchedulerConfig
from baton.core.data_parallel import DataParallelController
from baton.models.config import read_config
from baton.models.mixers import attention_tokens
from benchmark.common.arguments import new_parser
from benchmark.common.output import Json, print_table, write_json
from benchmark.dp_balance import cost_model
from benchmark.dp_balance.prefill import MIXED, Arrival, PrefillSimulation, RoundRobin, mixed_load, reference_load

SCHEDULERS = {"round-robin": RoundRobin, "baton": DataParallelController}
RATIOS = ("lost_s", "tokens_per_s", "ttft_mean_ms", "ttft_p50_ms", "ttft_p99_ms")


def parse_arguments() -> argparse.Namespace:
    parser = new_parser("dp_balance", __doc__)
    parser.add_argument("--prompts", type=int, default=2000, help="prompts in a run of mixed lengths")
    parser.add_argument("--runs", type=int, default=3, help="runs of each load, with other seeds")
    parser.add_argument(
        "--loads", type=float, nargs="+", default=[0.3, 0.6, 0.8, 1, 2], help="shares of what the GPUs could compute"
    )
    parser.add_argument("--seed", type=int, default=0, help="the seed of the first run")
    options = parser.parse_args()
    if not all(value > 0 for value in (options.prompts, options.runs, *options.loads)):
        parser.error("--prompts, --runs and --loads must be positive")
    return options


def core_config() -> SchedulerConfig:
    """As the flags --dp 8 --chunked-prefill-size 32768 --max-running-requests 512 give. No prompts share a prefix."""
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(cost_model.CONFIG))
        model = read_config(Path(folder))
    return SchedulerConfig(
        capacity_blocks=2048,
        vocab_size=model.vocab_size,
        context_length=65_536,
        max_running=64,
        chunk_tokens=4096,
        dp_ranks=cost_model.RANKS,
        attention_tokens=attention_tokens(model),
        reuse_prefixes=False,
        optimistic_hold_s=0,
    )


def compare(load: str, draw: Callable[[Random], list[Arrival]], seeds: range) -> list[Json]:
    rows = []
    for name, kind in SCHEDULERS.items():
        run = PrefillSimulation(kind, core_config())
        for seed in seeds:
            run.serve(draw(Random(seed)))
        rows.append({"load": load, "scheduler": name, **run.results()})
    return rows


def ratios(baseline: Json, ours: Json) -> Json:
    found = {name: ours[name] / baseline[name] for name in RATIOS}
    return {"load": ours["load"], **found, "loses_a_third_or_less": found["lost_s"] <= 1 / 3}


def main() -> None:
    options = parse_arguments()
    print(f"The model of a step: {cost_model.SUMMARY}.\nMixed: {MIXED}. Reference: 100 of 400 tokens, 100 a second.")
    loads = {f"mixed {share:g}": partial(mixed_load, prompts=options.prompts, share=share) for share in options.loads}
    seeds = range(options.seed, options.seed + options.runs)
    pairs = [compare(load, draw, seeds) for load, draw in loads.items()]
    pairs.append(compare("reference", reference_load, seeds))
    results = {"rows": [row for pair in pairs for row in pair], "ratios": [ratios(*pair) for pair in pairs]}
    print_table("Simulated prefill; lost is the average rank's wait for the slowest", results["rows"])
    print_table("Baton over round-robin", results["ratios"])
    if options.json:
        write_json(options.json, results)


if __name__ == "__main__":
    main()

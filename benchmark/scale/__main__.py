"""The processor time of a step, and of placing a request, on decode workers of 8 to 144 DP ranks.

    python -m benchmark.scale [--ranks 8 32 72 144] [--steps 300] [--json scale.json]

The real engine and schedulers run as processes, one scheduler for every 8 ranks, with their real connections. Only the
ranks are free: one process answers for all. Each has 128 streams with prompts of 2,000 tokens and replies of 1,000.
Whenever one ends, a new request is handed off from a prefill worker that is built alike. A step should cost the busiest
process under 5 ms, and the same at every size within 25%. Placing a request should cost under 0.2 ms.
"""

import argparse

import uvloop

from baton.utils.process import allow_many_connections
from benchmark.common.arguments import new_parser
from benchmark.common.output import print_table, write_json
from benchmark.scale import placement, steps
from benchmark.scale.worker import RANKS_ON_A_NODE

STEP_AT_MOST_MS, FLAT_WITHIN, PLACEMENT_AT_MOST_MS = 5, 1.25, 0.2


def parse_arguments() -> argparse.Namespace:
    parser = new_parser("scale", __doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 32, 72, 144], help="DP ranks of each worker")
    parser.add_argument("--steps", type=int, default=300, help="steps that are timed")
    parser.add_argument("--step-ms", type=float, default=100, help="a step's time on the devices")
    options = parser.parse_args()
    if options.steps < 1 or not options.step_ms > 0 or any(n < 1 or n % RANKS_ON_A_NODE for n in options.ranks):
        parser.error(f"--steps and --step-ms must be positive, and --ranks multiples of {RANKS_ON_A_NODE}")
    return options


def main() -> None:
    options = parse_arguments()
    allow_many_connections()
    stepped = [uvloop.run(steps.measure(ranks, options.steps, options.step_ms / 1e3)) for ranks in options.ranks]
    for row in stepped:
        row["over_least"] = row["busiest_ms"] / max(1e-3, min(other["busiest_ms"] for other in stepped))
        row["meets_target"] = row["busiest_ms"] < STEP_AT_MOST_MS and row["over_least"] <= FLAT_WITHIN
    print_table("Processor time for a step", stepped)
    placed = [placement.measure(ranks) for ranks in options.ranks]
    for row in placed:
        row["meets_target"] = row["coordinator_ms"] + row["scheduler_ms"] < PLACEMENT_AT_MOST_MS
    print_table("Processor time to place a request", placed)
    if options.json:
        write_json(options.json, {"steps": stepped, "placement": placed})


if __name__ == "__main__":
    main()

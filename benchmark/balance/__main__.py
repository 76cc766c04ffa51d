"""Balanced roles beside the best fixed split and unified workers.

    python -m benchmark.balance --plot FILE                       a swinging day, on 16 simulated workers
    python -m benchmark.balance --trace FILE N TTFT_MS TPOT_MS    and a trace's first N: Azure's CSV, or else Mooncake's
    python -m benchmark.balance --served [--tiny]                 two real workers of SmolLM2, on two cores

The simulated fleet has the real cores, router and policy, and a cost model for its devices. For each way to run it, the
search finds the highest request rate at which 95% of the requests meet both targets. A refused request meets neither.
"""

import argparse
import asyncio
import sys
from pathlib import Path

from baton.core.config import Targets
from baton.utils.errors import StartupError
from benchmark.balance import comparison, served
from benchmark.balance.workloads import from_trace, swinging_day
from benchmark.common.arguments import new_parser
from benchmark.common.output import Json, write_json

DAY_TARGETS = Targets(5.0, 0.05)


def parse_arguments() -> argparse.Namespace:
    parser = new_parser("balance", __doc__)
    parser.add_argument("--trace", nargs=4, action="append", default=[], metavar=("FILE", "N", "TTFT_MS", "TPOT_MS"))
    parser.add_argument("--no-day", action="store_true", help="leave out the swinging day")
    parser.add_argument("--requests", type=int, default=6000, metavar="N", help="of the day")
    parser.add_argument("--workers", type=int, default=16, metavar="N")
    parser.add_argument("--scale", type=int, default=8, metavar="N", help="the real tokens in a simulated one")
    parser.add_argument("--jobs", type=int, default=2, metavar="N", help="searches at a time")
    parser.add_argument("--plot", type=Path, metavar="FILE")
    parser.add_argument("--served", action="store_true", help="use real processes, in place of the simulation")
    parser.add_argument("--tiny", action="store_true", help="with --served, use a made-up model, and download nothing")
    parser.add_argument("--model", "--model-path", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    if min(options.requests, options.workers) < 2 or min(options.scale, options.jobs) < 1:
        parser.error("--requests and --workers must be at least 2, and --scale and --jobs at least 1")
    try:
        options.trace = [
            (Path(path), int(n), Targets(float(a) / 1e3, float(b) / 1e3)) for path, n, a, b in options.trace
        ]
    except ValueError:
        parser.error("--trace takes a file, a number of requests and two targets in milliseconds")
    if options.no_day and not options.trace:
        parser.error("--no-day needs a --trace")
    return options


def simulate(options: argparse.Namespace) -> Json:
    workloads = [from_trace(path, count, options.scale, targets) for path, count, targets in options.trace]
    workloads += [] if options.no_day else [swinging_day(options.requests, options.scale, DAY_TARGETS)]
    return comparison.run(workloads, options.workers, options.scale, options.jobs, options.plot)


def main() -> None:
    options = parse_arguments()
    results = asyncio.run(served.run(None if options.tiny else options.model)) if options.served else simulate(options)
    if options.json:
        write_json(options.json, results)


if __name__ == "__main__":
    try:
        main()
    except StartupError as error:
        sys.exit(f"error: {error}")

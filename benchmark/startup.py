"""Start-up time and memory of a worker: from `python -m launch_server` until it serves.

    python -m benchmark.startup [--tp 1 2 4] [--other CHECKOUT] [--json startup.json]

The worker has a tiny model with dummy weights, on the CPU. The floor is a process that only imports torch. Memory is
the proportional set size (PSS) of all of a worker's processes, so a page that they share counts once; a program that
has torch loaded meanwhile takes a share of its libraries. The commands take turns, in alternating order, after a round
that warms the caches. Each figure is a median. Any other flag goes to the workers. It needs Linux.
"""

import argparse
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

from baton.server.serve import READY_PREFIX
from benchmark import ROOT
from benchmark.common.arguments import new_parser
from benchmark.common.models import write_shape
from benchmark.common.output import MIB, Json, print_table, write_json
from benchmark.common.processes import HOST, free_ports, python_path, serving

_WORKER_FLAGS = "--load-format=dummy", "--device=cpu", "--max-total-tokens=4096", "--log-level=warning"
_FLOOR = f"""
import signal, torch
signal.signal(signal.SIGINT, signal.SIG_DFL)
print({READY_PREFIX!r}, flush=True)
signal.pause()
"""


class Variant(NamedTuple):
    """One row of the results: a worker from a checkout with a tensor-parallel size, or the floor, which has neither."""

    name: str
    checkout: Path | None = None
    tp: int | None = None


class StartupCost(NamedTuple):
    """The time that one start took, and what was running at its end."""

    seconds: float
    pss_mib: float
    processes: int


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    """Returns the benchmark's options, and the workers' flags."""
    parser = new_parser("startup", __doc__)
    parser.add_argument("--tp", type=int, nargs="+", default=[1, 4], metavar="N", help="the tensor-parallel sizes")
    parser.add_argument("--other", type=Path, metavar="CHECKOUT", help="another checkout of Baton, to compare with")
    parser.add_argument("--repeats", type=int, default=3, help="timed starts of each command")
    options, flags = parser.parse_known_args()
    if min(options.repeats, *options.tp) < 1:
        parser.error("--tp and --repeats must be at least 1")
    # Python would silently fall back on the installed Baton.
    if options.other and not (options.other / "python" / "launch_server.py").is_file():
        parser.error(f"{options.other} is not a checkout of Baton: it has no python/launch_server.py")
    return options, flags


def start_once(variant: Variant, flags: Sequence[str]) -> StartupCost:
    arguments, environment = ["-c", _FLOOR], None
    if variant.checkout is not None:
        address = f"--host={HOST}", f"--port={next(free_ports())}"
        arguments = ["-m", "launch_server", f"--tp={variant.tp}", *address, *flags]
        environment = python_path(variant.checkout / "python", variant.checkout / "sgl-kernel")
    began_s = time.perf_counter()
    with serving(arguments, environment) as parent:
        seconds = time.perf_counter() - began_s
        processes = [parent, *parent.children(recursive=True)]
        return StartupCost(seconds, sum(each.memory_full_info().pss for each in processes) / MIB, len(processes))


def measure(variants: Sequence[Variant], flags: Sequence[str], repeats: int) -> list[Json]:
    costs: dict[Variant, list[StartupCost]] = {variant: [] for variant in variants}
    for repeat in range(1 + repeats):
        for variant in variants[:: -1 if repeat % 2 else 1]:
            costs[variant].append(start_once(variant, flags))
    return [
        {
            "started": variant.name,
            "tp": variant.tp,
            "seconds": median(cost.seconds for cost in timed),
            "min_s": min(cost.seconds for cost in timed),
            "max_s": max(cost.seconds for cost in timed),
            "pss_mib": median(cost.pss_mib for cost in timed),
            "processes": timed[-1].processes,
        }
        for variant, (_, *timed) in costs.items()
    ]


def main() -> None:
    options, flags = parse_arguments()
    checkouts = {"this checkout": ROOT} | ({"other checkout": options.other.resolve()} if options.other else {})
    workers = [Variant(name, checkout, tp) for tp in options.tp for name, checkout in checkouts.items()]
    with tempfile.TemporaryDirectory() as scratch:
        flags = [f"--model-path={write_shape(Path(scratch, 'model'), 'tiny')}", *_WORKER_FLAGS, *flags]
        rows = measure([Variant("import torch"), *workers], flags, options.repeats)
    print_table(f"From the command to a ready worker: medians of {options.repeats}", rows)
    if options.json:
        write_json(options.json, {"rows": rows})


if __name__ == "__main__":
    main()

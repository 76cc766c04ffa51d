"""The speed and memory of one engine, through baton.Engine and without HTTP.

    python benchmark/offline.py --shape qwen3-0.6b [--peer peer.json]    the standard workloads, for a GPU
    python benchmark/offline.py                                          the cpu and memory parts, on SmolLM2
    python benchmark/offline.py --shape tiny                             every part, scaled down to seconds

Any other flag goes to the engine, such as --attention-backend triton.
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import ParamSpec, TypeVar

from common.models import SHAPES, write_shape, write_tiny_model
from common.output import Json, write_json
from offline_parts import cpu, hardware, llama_cpp, memory, standard
from offline_parts.driver import Setup

from baton.args import worker_parser
from baton.errors import StartupError
from baton.models.source import locate

P = ParamSpec("P")
T = TypeVar("T")

PARTS = ("standard", "cpu", "memory")
TINY_DIVISOR = 16


def parse_arguments() -> tuple[argparse.Namespace, Json]:
    """Returns the benchmark's options, and the engine's flags."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="by default, as in the examples")
    parser.add_argument("--shape", choices=SHAPES, help="of the standard part's dummy weights")
    parser.add_argument("--peer", type=Path, metavar="FILE", help="another engine's standard results, as a JSON line")
    parser.add_argument(
        "--model", "--model-path", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for the cpu and memory parts"
    )
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="has llama.cpp's programs, if PATH does not")
    parser.add_argument("--repeats", type=int, default=3, help="of each timing in the cpu part")
    parser.add_argument("--rounds", type=int, default=8, help="of requests in the memory part")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    options, others = parser.parse_known_args()
    options.parts = options.parts or {None: ["cpu", "memory"], "tiny": PARTS}.get(options.shape, ["standard"])
    if "standard" in options.parts and options.shape is None:
        parser.error("the standard part needs --shape")
    if options.repeats < 1 or options.rounds < 2:
        parser.error("--repeats must be at least 1, and --rounds at least 2")
    flags = worker_parser().read(["--model-path", options.model, *others])
    del flags["model_path"]
    return options, flags


def read_peer(path: Path) -> Json:
    """The last line that is a JSON object, as a peer may log before it."""
    try:
        return dict(json.loads([line for line in path.read_text().splitlines() if line.startswith("{")][-1]))
    except (OSError, ValueError, IndexError):
        raise StartupError(f"Cannot read a JSON object on one line from {path}; check --peer.") from None


def in_fresh_process(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """No measurement inherits the imports, heap or GPU memory of another."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args, **kwargs).result()


def run_part(part: str, options: argparse.Namespace, flags: Json, folder: Path) -> Json:
    is_tiny = options.shape == "tiny"
    divisor = TINY_DIVISOR if is_tiny else 1
    if part == "standard":
        peer = read_peer(options.peer) if options.peer else {}
        setup = Setup(write_shape(folder, options.shape), flags, divisor)
        timings = in_fresh_process(standard.measure, setup, time.monotonic())
        speeds = in_fresh_process(hardware.measure, timings.settings, is_tiny)
        return standard.report(setup, timings, speeds, peer)
    setup = Setup(write_tiny_model(folder) if is_tiny else locate(options.model), flags, divisor)
    if part == "cpu":
        return in_fresh_process(cpu.run, setup, options.repeats, llama_cpp.find_program(options.llama_cpp))
    return in_fresh_process(memory.run, setup, options.rounds)


def main() -> None:
    options, flags = parse_arguments()
    results: Json = {"shape": options.shape}
    for part in options.parts:
        with tempfile.TemporaryDirectory() as scratch:
            results[part] = run_part(part, options, flags, Path(scratch) / "model")
        if options.json:
            write_json(options.json, results)  # after each part, so that a later failure loses nothing


if __name__ == "__main__":
    try:
        main()
    except StartupError as error:
        sys.exit(f"error: {error}")

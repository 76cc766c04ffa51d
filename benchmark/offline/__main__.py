"""The speed and memory of one engine, through baton.Engine and without HTTP.

    python -m benchmark.offline --shape qwen3-0.6b [--peer peer.json]    the standard workloads, for a GPU
    python -m benchmark.offline                                          the memory part, on SmolLM2
    python -m benchmark.offline --shape tiny                             those two parts, scaled down to seconds
    python -m benchmark.offline --shape llama-3.1-8b --parts start fp8 gaps

Any other flag goes to the engine, such as --attention-backend triton.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from baton.config.worker_parser import WorkerParser
from baton.models.loader.source import locate
from baton.utils.errors import StartupError
from benchmark.common.arguments import new_parser
from benchmark.common.models import SHAPES, write_shape, write_tiny_model
from benchmark.common.output import Json, write_json
from benchmark.common.peer import read_peer
from benchmark.offline import fp8, gaps, hardware, memory, standard, start
from benchmark.offline.driver import Setup, fill_kernel_caches, in_fresh_process

SHAPE_PARTS, MODEL_PARTS = ("standard", "start", "fp8", "gaps"), ("memory",)
TINY_DIVISOR = 16


def parse_arguments() -> tuple[argparse.Namespace, Json]:
    """Returns the benchmark's options, and the engine's flags."""
    parser = new_parser("offline", __doc__)
    parser.add_argument("--parts", nargs="+", choices=SHAPE_PARTS + MODEL_PARTS, help="by default, as in the examples")
    parser.add_argument("--shape", choices=SHAPES, help="the dummy model of every part but memory")
    parser.add_argument("--peer", type=Path, metavar="FILE", help="another engine's standard results, as a JSON line")
    parser.add_argument(
        "--model",
        "--model-path",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="the model of the memory part",
    )
    parser.add_argument("--rounds", type=int, default=8, help="rounds of requests in the memory part")
    options, others = parser.parse_known_args()
    usual = {None: MODEL_PARTS, "tiny": ("standard", *MODEL_PARTS)}.get(options.shape, ("standard",))
    options.parts = options.parts or usual
    if options.shape is None and (needy := set(options.parts).intersection(SHAPE_PARTS)):
        parser.error(f"the {min(needy)} part needs --shape")
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    flags = WorkerParser().read(["--model-path", options.model, *others])
    del flags["model_path"]
    return options, flags


def run_on_shape(part: str, setup: Setup, options: argparse.Namespace) -> Json:
    if part != "standard":
        return {"start": start.run, "fp8": fp8.run, "gaps": gaps.run}[part](setup)
    peer = read_peer(options.peer) if options.peer else {}
    fill_kernel_caches(setup)
    timings = in_fresh_process(standard.measure, setup, time.monotonic())
    speeds = in_fresh_process(hardware.measure, timings.settings, options.shape == "tiny")
    return standard.report(setup, timings, speeds, peer)


def run_part(part: str, options: argparse.Namespace, flags: Json, folder: Path) -> Json:
    is_tiny = options.shape == "tiny"
    divisor = TINY_DIVISOR if is_tiny else 1
    if part in SHAPE_PARTS:
        return run_on_shape(part, Setup(write_shape(folder, options.shape), flags, divisor), options)
    setup = Setup(write_tiny_model(folder) if is_tiny else locate(options.model), flags, divisor)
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

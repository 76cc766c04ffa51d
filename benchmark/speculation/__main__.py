"""The gains and costs of speculative decoding, and the cost of a grammar.

    python -m benchmark.speculation                         speed on the SmolLM2 pair, and acceptance after a hand-off
    python -m benchmark.speculation --shape llama-3.1-8b    a verify step and a grammar on dummy weights, for a GPU
    python -m benchmark.speculation --tiny                  every part, scaled down to seconds

Any other flag goes to the workers, such as --device cpu. On a CPU each computes with one thread.
"""

import argparse
import asyncio
import sys
import tempfile
from pathlib import Path

import aiohttp

from baton.config.worker_parser import WorkerParser
from baton.models.loader.source import locate, locate_draft
from baton.utils.errors import StartupError
from benchmark.common.arguments import new_parser
from benchmark.common.models import SHAPES, write_tiny_model
from benchmark.common.output import Json, write_json
from benchmark.speculation import costs, handoff, speed
from benchmark.speculation.rig import Rig

PARTS = ("speed", "handoff", "costs")
TINY_SCALE = 0.25


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    """Returns the benchmark's options, and the workers' flags."""
    parser = new_parser("speculation", __doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="by default, as in the examples")
    parser.add_argument("--tiny", action="store_true", help="use made-up models, and download nothing")
    parser.add_argument("--shape", choices=SHAPES, help="the dummy model of the costs part")
    parser.add_argument("--model", "--model-path", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument(
        "--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the draft model of the speed part"
    )
    parser.add_argument("--head", help="an EAGLE or EAGLE3 head for --model, in place of the handoff part's own pair")
    parser.add_argument("--scale", type=float, help="multiplies every reply's length; longer ones vary less")
    options, flags = parser.parse_known_args()
    options.parts = options.parts or (PARTS if options.tiny else ["costs"] if options.shape else ["speed", "handoff"])
    options.shape = options.shape or ("tiny" if options.tiny else None)
    if options.scale is None:
        options.scale = TINY_SCALE if options.tiny else 1.0
    if "costs" in options.parts and options.shape is None:
        parser.error("the costs part needs --shape")
    if not options.scale > 0:
        parser.error("--scale must be positive")
    WorkerParser().read(["--model-path", options.model, *flags])
    return options, flags


async def run_part(part: str, rig: Rig, options: argparse.Namespace) -> Json:
    if part == "costs":
        return await costs.run(rig, options.shape)
    if part == "handoff":
        return await handoff.run(rig, (locate(options.model), locate_draft(options.head)) if options.head else None)
    if options.tiny:
        model = write_tiny_model(rig.folder / "model")
        return await speed.run(rig, model, model)
    return await speed.run(rig, locate(options.model), locate(options.draft))


async def main() -> None:
    options, flags = parse_arguments()
    results: Json = {}
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
        for part in options.parts:
            with tempfile.TemporaryDirectory() as scratch:
                results[part] = await run_part(part, Rig(session, Path(scratch), flags, options.scale), options)
            if options.json:
                write_json(options.json, results)  # after each part, so that a later failure loses nothing


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except StartupError as error:
        sys.exit(f"error: {error}")

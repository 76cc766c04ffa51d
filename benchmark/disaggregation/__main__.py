"""The gains and costs of prefill-decode disaggregation, measured through the gateway.

    python -m benchmark.disaggregation                         streams and cache, on SmolLM2 and two cores
    python -m benchmark.disaggregation --shape llama-3.1-8b    handoff, on dummy weights and one GPU
    python -m benchmark.disaggregation --tiny                  every part, scaled down to seconds

streams    the gaps in running streams as long prompts arrive: a prefill and a decode worker, or two unified ones
cache      bytes moved and time to first token in multi-turn chat, with and without the decode worker's prefix cache
handoff    the time to first token that a hand-off adds to one long prompt
migration  the gap in streams whose worker is stopped, with `--parts migration`

Any other flag goes to the workers.
"""

import argparse
import asyncio
import sys
import tempfile
from pathlib import Path

from baton.bench_serving.server import open_session
from baton.config.worker_parser import WorkerParser
from baton.models.loader.source import locate
from baton.utils.errors import StartupError
from benchmark.common.arguments import new_parser
from benchmark.common.models import SHAPES, write_shape, write_tiny_model
from benchmark.common.output import Json, write_json
from benchmark.disaggregation import cache, handoff, migration, streams
from benchmark.disaggregation.rig import Rig

PARTS = {"streams": streams.run, "cache": cache.run, "handoff": handoff.run, "migration": migration.run}
TINY_DIVISOR = 8


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    """Returns the benchmark's options, and the workers' flags."""
    parser = new_parser("disaggregation", __doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="by default, as in the examples")
    parser.add_argument("--tiny", action="store_true", help="use a made-up model, and download nothing")
    parser.add_argument("--shape", choices=SHAPES, help="the dummy model of the handoff part")
    parser.add_argument(
        "--model", "--model-path", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the model of the other parts"
    )
    parser.add_argument("--divisor", type=int, metavar="N", help="divides every length, for a quick look")
    options, flags = parser.parse_known_args()
    options.parts = options.parts or (PARTS if options.tiny else ["handoff"] if options.shape else ["streams", "cache"])
    options.shape = options.shape or ("tiny" if options.tiny else None)
    if options.divisor is None:
        options.divisor = TINY_DIVISOR if options.shape == "tiny" else 1
    if "handoff" in options.parts and options.shape is None:
        parser.error("the handoff part needs --shape")
    if options.divisor < 1:
        parser.error("--divisor must be at least 1")
    WorkerParser().read(["--model-path", options.model, *flags])
    return options, flags


def model_for(part: str, options: argparse.Namespace, folder: Path) -> Path:
    if part == "handoff":
        return write_shape(folder, options.shape)
    return write_tiny_model(folder) if options.tiny else locate(options.model)


async def main() -> None:
    options, flags = parse_arguments()
    results: Json = {}
    async with open_session(api_key=None) as session:
        for part in options.parts:
            with tempfile.TemporaryDirectory() as scratch:
                model = model_for(part, options, Path(scratch, "model"))
                results[part] = await PARTS[part](Rig(session, model, Path(scratch), flags, options.divisor))
            if options.json:
                write_json(options.json, results)  # after each part, so that a later failure loses nothing


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except StartupError as error:
        sys.exit(f"error: {error}")

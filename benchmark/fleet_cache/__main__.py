"""The gains and costs of the cache tiers, and of reading prefixes from other workers.

    python -m benchmark.fleet_cache                            chats and overhead, on SmolLM2 and two cores
    python -m benchmark.fleet_cache --trace FILE --plot FILE   a trace in Mooncake's format, on a simulated fleet
    python -m benchmark.fleet_cache --tiny                     chats and overhead, scaled down to seconds

chats     the tokens computed again and the time to first token, in chats over pools that are too small for them
overhead  what the tiers cost in throughput when there is nothing to hit
trace     the hits of 8 real cores behind the real router, on a simulated clock, beside those of an unbounded cache
"""

import argparse
import asyncio
import sys
import tempfile
from pathlib import Path

from baton.bench_serving.server import open_session
from baton.bench_serving.traces import read_trace
from baton.models.loader.source import locate
from baton.utils.errors import StartupError
from benchmark.common.arguments import new_parser
from benchmark.common.models import write_tiny_model
from benchmark.common.output import Json, write_json
from benchmark.disaggregation.rig import Rig
from benchmark.fleet_cache import served, trace

PARTS = {"chats": served.chats, "overhead": served.overhead}
TINY_DIVISOR = 8


def parse_arguments() -> argparse.Namespace:
    parser = new_parser("fleet_cache", __doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--tiny", action="store_true", help="use a made-up model, and download nothing")
    parser.add_argument("--model", "--model-path", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--trace", type=Path, metavar="FILE", help="replay this trace, in place of the other parts")
    parser.add_argument("--requests", type=int, metavar="N", help="replay only the first N")
    parser.add_argument("--fleets", nargs="+", choices=trace.VARIANTS, default=list(trace.VARIANTS))
    parser.add_argument("--pool-tokens", type=int, default=600_000, metavar="N", help="of each simulated worker")
    parser.add_argument("--host-gb", type=float, default=256, metavar="N", help="of each simulated worker")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="plot the trace's hit rates")
    return parser.parse_args()


async def run_served(options: argparse.Namespace) -> Json:
    results: Json = {}
    async with open_session(api_key=None) as session:
        for part in options.parts:
            with tempfile.TemporaryDirectory() as scratch:
                model = write_tiny_model(Path(scratch, "model")) if options.tiny else locate(options.model)
                rig = Rig(session, model, Path(scratch), [], TINY_DIVISOR if options.tiny else 1)
                results[part] = await PARTS[part](rig, session, Path(scratch))
    return results


def main() -> None:
    options = parse_arguments()
    if options.trace is None:
        results = asyncio.run(run_served(options))
    else:
        requests, sizes = (
            read_trace(options.trace, limit=options.requests),
            (options.pool_tokens, options.host_gb * 1e9),
        )
        results = {"trace": trace.run(requests, *sizes, options.fleets, options.plot)}
    if options.json:
        write_json(options.json, results)


if __name__ == "__main__":
    try:
        main()
    except StartupError as error:
        sys.exit(f"error: {error}")

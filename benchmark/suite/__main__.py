"""The selftest, the one-GPU tests and the benchmarks, with no network, and every target beside what was measured.

    python -m benchmark.suite --json results.json [--peer qwen3-0.6b=FILE --peer llama-3.1-8b=FILE]
    python -m benchmark.suite --json results.json --budget 540         for so long; run it again to go on
    python -m benchmark.suite --json results.json --parts start fp8    these parts, afresh; the file keeps its others
    python -m benchmark.suite --json results.json --parts              no part: only the report
    python -m benchmark.suite --json results.json --tiny               scaled down to seconds, on a CPU

Without --parts it runs those that the file lacks or has unfinished, the most telling first.
The status is 1 if a part that was run failed. A missed target does not change it.
"""

import argparse
import json
import math
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import psutil

from baton.utils.errors import StartupError
from benchmark.common.arguments import new_parser
from benchmark.common.output import Json, print_table, write_json
from benchmark.common.peer import read_peer
from benchmark.suite.parts import STANDARD_SHAPES, Part, all_parts
from benchmark.suite.runner import describe_host, run_part
from benchmark.suite.targets import judge, print_targets

_ENDING_S = 3  # to end a part's processes, and report


def peer_file(text: str) -> tuple[str, Path]:
    shape, _, path = text.partition("=")
    if shape not in STANDARD_SHAPES or not path:
        raise argparse.ArgumentTypeError(f"write SHAPE=FILE, where SHAPE is {' or '.join(STANDARD_SHAPES)}")
    return shape, Path(path)


def parse_arguments() -> argparse.Namespace:
    parser, names = new_parser("suite", __doc__), list(all_parts(is_tiny=False))
    parser.add_argument("--parts", nargs="*", choices=names, metavar="PART", help=", ".join(names))
    parser.add_argument(
        "--peer", type=peer_file, action="append", default=[], metavar="SHAPE=FILE", help="another engine's figures"
    )
    parser.add_argument("--tiny", action="store_true", help="shows that every part runs, and judges no target")
    parser.add_argument("--timeout", type=float, default=900, metavar="S", help="a part that takes longer has failed")
    parser.add_argument("--budget", type=float, default=math.inf, metavar="S", help="the suite ends within this time")
    options = parser.parse_args()
    if options.json is None:
        parser.error("give --json FILE, where the results go")
    return options


def earlier_results(path: Path) -> Json | None:
    if not path.exists():
        return None
    try:
        results = json.loads(path.read_text())
        return {name: results[name] for name in ("tiny", "host", "peers", "parts")}
    except (OSError, ValueError, LookupError, TypeError):
        raise StartupError(f"{path} does not hold results of this suite; name another file.") from None


def open_results(options: argparse.Namespace) -> Json:
    """Opens the results so far. Figures are ratios to each other, so one file holds those of one kind of device."""
    results = earlier_results(options.json)
    if results is not None and options.parts == []:
        return results
    host = describe_host()
    if host["gpu"] is None and not options.tiny:
        raise StartupError("torch sees no GPU; --tiny runs without one.")
    if results is not None and (results["tiny"], results["host"]["gpu"]) != (options.tiny, host["gpu"]):
        raise StartupError(f"{options.json} holds results of another device or scale; name another file.")
    return results or {"tiny": options.tiny, "host": host, "peers": {}, "parts": {}}


def still_to_run(parts: dict[str, Part], records: Json) -> list[str]:
    """The parts to run. Those that were cut off come last, or one that hangs would take every budget."""
    installed = [name for name, part in parts.items() if not part.needs or any(map(find_spec, part.needs))]
    unfinished = [name for name, record in records.items() if name in installed and record["status"] == "unfinished"]
    return [name for name in installed if name not in records] + unfinished


def main() -> int:
    began_s, options = psutil.Process().create_time(), parse_arguments()  # bare_host.sh's work counts too
    peers = {shape: read_peer(path) for shape, path in options.peer}
    results, parts = open_results(options), all_parts(options.tiny)
    results["peers"] |= peers

    def save() -> None:
        results["targets"] = judge(results)
        write_json(options.json, results)

    save()
    ran = []
    for name in still_to_run(parts, results["parts"]) if options.parts is None else options.parts:
        left_s = options.budget - _ENDING_S - (time.time() - began_s)
        if left_s < (1 if options.tiny else parts[name].min_s):
            continue
        print(f"\n===== {name} =====", flush=True)
        record = results["parts"].pop(name, None)  # so that it goes to the end
        earlier = record["results"] if record and record["status"] == "unfinished" else None
        results["parts"][name] = run_part(parts[name], options.timeout, left_s, earlier)
        ran.append(results["parts"][name]["status"])
        save()
    done = [{"part": name, "seconds": of["seconds"], "status": of["status"]} for name, of in results["parts"].items()]
    if done:
        print_table("Parts", done)
    print_targets(results)
    if left := still_to_run(parts, results["parts"]):
        print(f"\nStill to run: {', '.join(left)}.")
    return int("failed" in ran)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except StartupError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)

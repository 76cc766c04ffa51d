"""The census of what Baton would launch on an H100: launches, bytes, host time and kernels. It needs no GPU.

    python -m benchmark.census                            everything, with the kernels compiled: minutes
    python -m benchmark.census --no-compile --layers 4    every kind of layer, without registers and spills: seconds
    python -m benchmark.census --no-compile --layers 4 --shapes deepseek-tp8 --steps decode-32 --trace

The status is 1 if a count is over its budget.
"""

import argparse
import sys

import torch
import triton

from benchmark.census.budget import judge
from benchmark.census.counts import Census
from benchmark.census.doubles import H100, doubles
from benchmark.census.recorder import Recorder, RecordingGpu
from benchmark.census.report import print_shape
from benchmark.census.shapes import SHAPES, STEPS
from benchmark.common.arguments import new_parser
from benchmark.common.output import Json, print_table, write_json

_EVERY_KIND_OF_LAYER = 4


def parse_arguments() -> argparse.Namespace:
    parser = new_parser("census", __doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES), help="by default, all")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS), help="by default, all")
    parser.add_argument("--layers", type=int, metavar="N", help="cut each model to its first layers, at least 4")
    parser.add_argument("--no-compile", action="store_true", help="leave out registers, spills and shared memory")
    parser.add_argument("--trace", action="store_true", help="list each step's launches in order")
    arguments = parser.parse_args()
    if arguments.layers is not None and arguments.layers < _EVERY_KIND_OF_LAYER:
        parser.error(f"--layers must be at least {_EVERY_KIND_OF_LAYER}, to reach every kind of layer")
    if triton.knobs.runtime.interpret:
        parser.error("interpreted kernels cannot be counted; unset TRITON_INTERPRET")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    gpu = RecordingGpu(H100, recorder := Recorder())
    gpu.only = "" if arguments.no_compile else ".*"
    census, records = Census(recorder, arguments.steps, arguments.layers, arguments.trace), list[Json]()
    with doubles(recorder), gpu.installed():
        for shape in arguments.shapes:
            print_shape(shape, of_shape := census.of(shape))
            records += of_shape
    budget = judge(records)
    if counted := [row for row in budget if row["value"] is not None]:
        print_table("The budget and the targets", counted)
    if arguments.json:
        versions = {"torch": torch.__version__, "triton": triton.__version__}
        write_json(
            arguments.json, {"versions": versions, "layers": arguments.layers, "steps": records, "budget": budget}
        )
    return int(any(row["in_budget"] is False for row in budget))


if __name__ == "__main__":
    sys.exit(main())

"""Command-line parsing that the benchmarks share."""

import argparse
from pathlib import Path


def new_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    """A parser with --json. It takes no abbreviations, as some benchmarks pass unknown flags on to workers."""
    parser = argparse.ArgumentParser(
        f"python -m benchmark.{name}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    return parser


def parse_for_gpu(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Parses the flags of a kernel benchmark, which needs a GPU unless it is given --tiny."""
    import torch

    parser.add_argument("--tiny", action="store_true", help="try it out: small shapes and the references, on a CPU")
    arguments = parser.parse_args()
    if not arguments.tiny and not torch.cuda.is_available():
        parser.error("there is no CUDA device; --tiny runs without one")
    return arguments

"""What the benchmarks' command lines have in common."""

import argparse
from pathlib import Path


def new_parser(description: str | None) -> argparse.ArgumentParser:
    """It takes no abbreviations, as some benchmarks pass the flags that they do not know on to workers."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    return parser


def parse_for_gpu(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """For a benchmark of kernels, which needs a GPU unless it is only being tried out."""
    import torch

    parser.add_argument("--tiny", action="store_true", help="try it out: small shapes and the references, on a CPU")
    arguments = parser.parse_args()
    if not arguments.tiny and not torch.cuda.is_available():
        parser.error("there is no CUDA device; --tiny runs without one")
    return arguments

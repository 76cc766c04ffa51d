"""Runs one stage of the tests: `python test/run_suite.py --stage cpu [arguments for pytest]`."""

import argparse
import os
import sys
from pathlib import Path

import pytest

from support.stages import STAGES


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stage", choices=STAGES, required=True)
    options, pytest_arguments = parser.parse_known_args()
    os.chdir(Path(__file__).parent.parent)
    if options.stage.endswith("gpu"):
        import torch

        if (found := torch.cuda.device_count()) < int(options.stage.split("-")[0]):
            sys.exit(f"The {options.stage} stage cannot run: torch sees {found} GPUs.")
    return pytest.main([f"--stage={options.stage}", *pytest_arguments])


if __name__ == "__main__":
    sys.exit(main())

"""Runs one stage of the tests: `python test/run_suite.py --stage cpu [arguments for pytest]`."""

import argparse
import os
import subprocess
import sys
import tempfile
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
    arguments = [f"--stage={options.stage}", *pytest_arguments]
    if options.stage.endswith("gpu") or pytest_arguments:
        return pytest.main(arguments)
    return run_in_two_halves(arguments)


def run_in_two_halves(arguments):
    """Tests of real servers spend much of their time waiting. The others fill that time, at a low priority."""
    command = ["nice", "-n", "19", sys.executable, "-m", "pytest", *arguments, "--ignore=test/e2e"]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as others:
        status = pytest.main([*arguments, "test/e2e"])
        if status == pytest.ExitCode.INTERRUPTED:
            others.terminate()
        others.wait()
        log.seek(0)
        print(log.read())
    return status or others.returncode


if __name__ == "__main__":
    sys.exit(main())

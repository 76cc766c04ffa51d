"""The host's bandwidth and arithmetic limits, which `limits.cpp` measures. Torch's operators reach neither."""

import shutil
import subprocess
from pathlib import Path

from baton.selftest.report import Hardware
from baton.utils.errors import StartupError


class Probe:
    """The compiled program. A shared host's speed drifts, so it runs beside each timing."""

    def __init__(self, scratch: Path, threads: int, size_bytes: int) -> None:
        if shutil.which("c++") is None:
            raise StartupError("Measuring this host's limits needs a C++ compiler.")
        flags = "-std=c++17", "-O2", "-march=native", "-ffp-contract=fast", "-pthread"
        subprocess.run(["c++", *flags, Path(__file__).with_suffix(".cpp"), "-o", scratch / "limits"], check=True)
        self._command = [str(scratch / "limits"), str(threads), str(size_bytes)]

    def __call__(self) -> Hardware:
        bytes_per_s, operations_per_s = map(float, subprocess.check_output(self._command).split())
        return Hardware("cpu", False, bytes_per_s, operations_per_s)

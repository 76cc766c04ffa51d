"""Runs the compilers in a process of their own, since this one interprets its kernels."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import baton_kernel
from support.stages import require

ROOT = Path(__file__).parents[3]


def environment():
    """Another Python borrows this one's packages, but not its editable install of Baton."""
    paths = os.environ.get("PYTHONPATH"), str(ROOT / "python"), str(ROOT / "sgl-kernel"), str(ROOT)
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return inherited | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def compile_with(module, *arguments, python=sys.executable):
    require("triton")
    command = [python, "-m", f"unit.kernels.{module}", *arguments]
    return json.loads(subprocess.check_output(command, env=environment(), cwd=ROOT / "test"))


def kernels_in_source():
    """Those of three adapters run only on some GPUs. `compile_delta.py` and `compile_adapters.py` compile them."""
    paths = Path(baton_kernel.__file__).parent.rglob("*.py")
    source = "".join(path.read_text() for path in paths if path.stem not in ("flashinfer", "flash_mla", "cublas"))
    return set(re.findall(r"^ +(\w+)\[.+\]\(", source, re.MULTILINE))

"""The libraries that cannot share the tests' environment. One process serves them all, since they import slowly."""

import atexit
import functools
import json
import os
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

from support.tools import OFFLINE, Tool

_HERE = Path(__file__).parent
# The module of `in_tool/` that writes each format.
FORMATS = {
    "ct-int4-actorder-group": "by_old_compressed_tensors",
    "modelopt-nvfp4": "by_modelopt",
    "modelopt-nvfp4-weight-only": "by_modelopt",
    "modelopt-nvfp4-kv": "by_modelopt",
    "modelopt-fp8-tensor": "by_modelopt",
    "modelopt-fp8-channel": "by_modelopt",
    "modelopt-fp8-kv": "by_modelopt",
    "modelopt-mixed": "by_modelopt",
    "modelopt-mixed-head": "by_modelopt",
    "awq": "by_autoawq",
    "gptq": "by_gptqmodel",
    "gptq-asymmetric": "by_gptqmodel",
    "gptq-v2": "by_gptqmodel",
    "gptq-channel": "by_gptqmodel",
    "gptq-desc-act": "by_gptqmodel",
    "gptq-dynamic": "by_gptqmodel",
}


def write(source, folder, twin, format, group_size):
    process, log = _worker()
    paths = [str(path.resolve()) for path in (source, folder, twin)]
    print(json.dumps([FORMATS[format], paths, format, group_size]), file=process.stdin, flush=True)
    reply = process.stdout.readline()
    assert reply, f"the quantizers' process has ended:\n{log.read_text()[-20_000:]}"
    error = json.loads(reply)
    assert error is None, error


@functools.cache
def _worker():
    with mock.patch.dict(os.environ, PIP_NO_DEPS="1"):
        python = Tool(_HERE / "pins" / "quantizers.txt").python
    home = tempfile.TemporaryDirectory()
    log = Path(home.name, "log")
    # The package's own __init__ needs the current compressed-tensors, so its modules are imported from the top.
    path = os.pathsep.join(map(str, (_HERE, _HERE.parents[1])))
    env = {"PATH": os.environ["PATH"], "HOME": home.name, "PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
    with log.open("w") as stderr:
        process = subprocess.Popen(
            [python, "-m", "in_tool"],
            cwd=home.name,
            env=env | OFFLINE,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        )

    @atexit.register
    def stop():
        process.kill()
        process.communicate()
        home.cleanup()

    return process, log

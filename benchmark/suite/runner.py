"""Runs a part in processes of its own, so that whatever becomes of it, the next finds the device free."""

import json
import math
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import psutil

from baton.utils.errors import StartupError
from baton.utils.process import signal_when_parent_dies
from benchmark import ROOT
from benchmark.common.output import Json
from benchmark.suite.parts import Part

_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
_POLL_S = 0.5
_EXIT_TIMEOUT_S = 10
_KEPT_LOG_CHARACTERS = 20_000
_PROBE = """
import json, torch
gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
print(json.dumps({"gpu": gpu, "torch": torch.__version__}))
"""


def describe_host() -> Json:
    """Asks torch in another process, as a CUDA context in this one would hold memory through every part."""
    probe = subprocess.run([sys.executable, "-c", _PROBE], capture_output=True, text=True)
    if probe.returncode:
        raise StartupError(f"torch cannot be asked for its devices:\n{probe.stderr}")
    return {**json.loads(probe.stdout.splitlines()[-1]), "cores": len(os.sched_getaffinity(0))}


def run_part(part: Part, timeout_s: float, budget_s: float = math.inf, earlier: Json | None = None) -> Json:
    """A part that fails keeps whatever results it wrote, and the end of its output.

    One that the budget cuts off is unfinished, and goes on from its `earlier` results if it can.
    """
    with tempfile.TemporaryDirectory() as scratch:
        output, log, began_s = Path(scratch, "results"), Path(scratch, "log"), time.monotonic()
        if earlier:
            part.resume(output, earlier)
        status, results = _run(part, output, log, min(timeout_s, budget_s)), None
        error = f"it had not ended after {min(timeout_s, budget_s):.3g} s" if status is None else None
        error = f"it ended with status {status}" if status else error
        try:
            results = part.read(output)
        except (OSError, ValueError) as unread:
            error = error or f"it left no results: {unread}"
        failure = {"error": error, "log": log.read_text(errors="replace")[-_KEPT_LOG_CHARACTERS:]} if error else {}
    outcome = "unfinished" if status is None and budget_s < timeout_s else "failed" if error else "ok"
    if error:
        print(f"This part {'is unfinished' if outcome == 'unfinished' else 'failed'}: {error}.", flush=True)
    return {
        "status": outcome,
        "command": shlex.join(["python", *part.command("FILE")]),
        "seconds": time.monotonic() - began_s,
        "results": results,
        **failure,
    }


def _run(part: Part, output: Path, log: Path, timeout_s: float) -> int | None:
    """Returns its status, if it has ended. The output goes through a file, as a stray child could hold a pipe open."""
    deadline_s = time.monotonic() + timeout_s
    with log.open("wb") as written, log.open("rb") as unseen:
        process = subprocess.Popen(
            [sys.executable, *part.command(str(output))],
            cwd=ROOT,
            env={**os.environ, **_ENVIRONMENT},
            stdin=subprocess.DEVNULL,
            stdout=written,
            stderr=written,
            preexec_fn=lambda: signal_when_parent_dies(signal.SIGKILL),
        )
        parent, family = psutil.Process(process.pid), set[psutil.Process]()
        try:
            while process.poll() is None and time.monotonic() < deadline_s:
                family |= _with_descendants(parent)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_S)
                _show(unseen)
            status = process.poll()
        finally:
            _end(family | _with_descendants(parent))
            process.wait()
            _show(unseen)
    return status


def _show(log: BinaryIO) -> None:
    sys.stdout.buffer.write(log.read())
    sys.stdout.buffer.flush()


def _with_descendants(process: psutil.Process) -> set[psutil.Process]:
    try:
        return {process, *process.children(recursive=True)}
    except psutil.NoSuchProcess:
        return set()


def _end(family: set[psutil.Process]) -> None:
    """psutil signals no process whose id has been given to another since."""
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    deadline_s = time.monotonic() + _EXIT_TIMEOUT_S
    while any(map(_is_alive, family)) and time.monotonic() < deadline_s:
        time.sleep(0.05)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False

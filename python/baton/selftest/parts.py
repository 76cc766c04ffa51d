"""Runs one part of the selftest in a process of its own, where a crash or a hang takes no other part with it."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from baton.config.server_args import ServerArgs
from baton.disaggregation.transports.base import TransportError
from baton.selftest.report import Hardware, Row, Status
from baton.utils.errors import StartupError
from baton.utils.process import signal_when_parent_dies

_TIMEOUT_S = 600  # a slow host compiles for minutes
_LAST_LINE_CHARACTERS = 300


class SelftestPart(Struct, frozen=True):
    """One part of the selftest, as it is sent to the process that runs it."""

    kind: Literal["hardware", "kernels", "transport", "hand-off"]
    name: str
    args: ServerArgs
    hardware: Hardware | None = None


class PartOutcome(Struct):
    """The results that one part of the selftest has reported."""

    rows: list[Row] = []
    hardware: Hardware | None = None
    log: str = ""  # only of a part that failed


def run_part(part: SelftestPart, timeout_s: float = _TIMEOUT_S) -> PartOutcome:
    """Runs a part in a subprocess, and keeps the rows that it wrote before any failure."""
    with tempfile.NamedTemporaryFile() as file, tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            status = subprocess.run(
                [sys.executable, "-m", __name__, file.name],
                input=msgspec.json.encode(part),
                stdout=log,
                stderr=log,
                timeout=timeout_s,
                env=os.environ | {"BATON_POISON_KV_POOL": "1"},
            ).returncode
            ending = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
        except subprocess.TimeoutExpired:
            status, ending = 1, f"did not end in {timeout_s:g} s"
        outcome = msgspec.json.decode(file.read() or b"{}", type=PartOutcome)
        log.seek(0)
        output = log.read()
    if status:
        last_line = output.strip().rpartition("\n")[2][-_LAST_LINE_CHARACTERS:]
        outcome.rows.append(Row(part.kind, part.name, Status.FAIL, f"it {ending}: {last_line}".rstrip(": ")))
    if any(row.status is Status.FAIL for row in outcome.rows):
        outcome.log = output
    return outcome


def _results(part: SelftestPart) -> Iterator[Row | Hardware]:
    if part.kind == "hand-off":
        import uvloop

        from baton.selftest.handoff import check_handoff

        yield uvloop.run(check_handoff(part.args, bool(part.hardware and part.hardware.is_gpu)))
        return
    import torch

    from baton.executor.device import choose_platform
    from baton.selftest import hardware, kernels, transports

    platform = choose_platform(part.args)
    if part.kind == "hardware":
        yield hardware.measure(platform, torch.bfloat16 if platform.is_gpu else torch.float32)
    elif part.kind == "transport":
        yield transports.check_transport(part.name, platform)
    else:
        assert part.hardware is not None
        yield from kernels.check_kernels(part.args, part.hardware)


def _main(file: Path) -> None:
    signal_when_parent_dies(signal.SIGKILL)
    part, outcome = msgspec.json.decode(sys.stdin.buffer.read(), type=SelftestPart), PartOutcome()
    part.args.start_logging(part.name)
    try:
        for result in _results(part):
            if isinstance(result, Hardware):
                outcome.hardware = result
            else:
                outcome.rows.append(result)
            file.write_bytes(msgspec.json.encode(outcome))
    except (StartupError, TransportError) as error:
        outcome.rows.append(Row(part.kind, part.name, Status.FAIL, str(error)))
        file.write_bytes(msgspec.json.encode(outcome))
    os._exit(0)  # a library's threads must not hold up the report


if __name__ == "__main__":
    _main(Path(sys.argv[1]))

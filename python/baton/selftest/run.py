"""The order of the selftest's parts, and what it prints."""

import os
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import msgspec

from baton.check_env import installed_versions
from baton.config.server_args import ServerArgs
from baton.disaggregation.transports.catalog import TRANSPORTS
from baton.models.loader.source import locate
from baton.selftest.models import built_in, worker_settings
from baton.selftest.parts import PartOutcome, SelftestPart, run_part
from baton.selftest.report import SelftestReport, Status, merged, table
from baton.utils.errors import StartupError

_KEPT_LOG_CHARACTERS = 20_000


def selftest(args: ServerArgs, has_model: bool, json_file: Path | None) -> int:
    """Runs every part, on the built-in models unless `has_model`, and returns the exit status."""
    named = {}
    if has_model:
        folder = locate(args.model_path, revision=args.revision, download_dir=args.download_dir, weights=False)
        named[args.model_path] = folder
        worker_settings(args, folder, is_gpu=False)  # a mistake in it shows before any part has run
    run = _Selftest(json_file)
    run.parts([SelftestPart("hardware", args.device or "auto", args)])
    hardware = run.report.hardware
    with tempfile.TemporaryDirectory() as scratch:
        if hardware is not None:
            folders = named or built_in(Path(scratch), hardware.is_gpu)
            models = {name: worker_settings(args, folder, hardware.is_gpu) for name, folder in folders.items()}
            if not has_model:
                models["deepseek_v4-hisparse"] = replace(models["deepseek_v4"], enable_hisparse=True)
            run.report.models = list(models)
            # A GPU's models spend their time compiling, and take turns at timing.
            at_once = max(1, len(os.sched_getaffinity(0)) // 2) if hardware.is_gpu else 1
            run.parts([SelftestPart("kernels", name, model, hardware) for name, model in models.items()], at_once)
            run.parts([SelftestPart("transport", name, args) for name in TRANSPORTS])
            first_model = next(iter(models.values()))
            run.parts([SelftestPart("hand-off", args.disaggregation_transfer_backend, first_model, hardware)])
    return run.finish()


class _Selftest:
    """A selftest in progress, which gathers the outcomes of its parts into the report."""

    def __init__(self, json_file: Path | None) -> None:
        self.report = SelftestReport(installed_versions(), [])
        self._json_file = json_file
        self._logs: dict[str, str] = {}
        self._began_s = time.monotonic()
        self._save()

    def parts(self, parts: Sequence[SelftestPart], at_once: int = 1) -> None:
        print(f"Checking {parts[0].kind}: {', '.join(part.name for part in parts)}", file=sys.stderr, flush=True)
        pool = ThreadPoolExecutor(at_once)
        try:
            for part, outcome in zip(parts, pool.map(run_part, parts), strict=True):
                self._add(part, outcome)
        finally:
            pool.shutdown(cancel_futures=True)

    def finish(self) -> int:
        report = self.report
        failures = sum(row.status is Status.FAIL for row in report.rows)
        report.passed = not failures
        self._save()
        for name, log in self._logs.items():
            print(f"\n--- The log of {name} ---\n{log}", file=sys.stderr, flush=True)
        print(f"\n{report.hardware.device}" if report.hardware else "")
        print(", ".join(f"{name} {version}" for name, version in report.versions.items()), table(report), sep="\n\n")
        passes = sum(row.status is Status.PASS for row in report.rows)
        print(f"\n{passes} checks passed and {failures} failed, in {report.seconds:.0f} s.")
        return int(not report.passed)

    def _add(self, part: SelftestPart, outcome: PartOutcome) -> None:
        self.report.hardware = self.report.hardware or outcome.hardware
        self.report.rows = merged([*self.report.rows, *outcome.rows], self.report.hardware)
        if outcome.log:
            self._logs[f"{part.kind} {part.name}"] = outcome.log[-_KEPT_LOG_CHARACTERS:]
        self._save()

    def _save(self) -> None:
        """Writes the JSON report. That is done after every part, so that an interruption loses nothing."""
        self.report.seconds = time.monotonic() - self._began_s
        if self._json_file is not None:
            content = msgspec.json.encode(msgspec.to_builtins(self.report) | {"logs": self._logs})
            try:
                self._json_file.write_bytes(msgspec.json.format(content, indent=1) + b"\n")
            except OSError as error:
                raise StartupError(f"Cannot write {self._json_file} ({error.strerror}).") from None

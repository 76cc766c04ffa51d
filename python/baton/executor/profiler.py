"""The torch profiler over a rank's steps. Perfetto opens its traces."""

import logging
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from baton.device.platforms import Platform
from baton.utils.admin_messages import StartProfile

logger = logging.getLogger(__name__)

_UNNAMED = nullcontext()


def phase(name: str) -> AbstractContextManager[object]:
    """Names a part of a step in the trace. Naming costs microseconds, so it is done only while there is one."""
    return record_function(f"baton.{name}") if torch.autograd.profiler._is_profiler_enabled else _UNNAMED


class Profiler:
    """Records one trace at a time. Only the thread that launches steps may use it: torch records no other."""

    def __init__(self, platform: Platform, rank_name: str) -> None:
        self._rank_name = rank_name
        self._has_gpu = platform.is_gpu
        self._trace: StartProfile | None = None
        self._recording: profile | None = None
        self._steps = 0

    def start(self, trace: StartProfile) -> None:
        """Raises OSError now if the trace could not be written later."""
        if self._trace is not None:
            raise ValueError("a profile is in progress; stop it first")
        file = Path(self._file(trace))
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch(exist_ok=False)
        file.unlink()
        if not trace.only_checks:
            self._trace, self._steps = trace, 0
            self._follow(trace)

    def count_step(self) -> None:
        if self._trace is not None:
            self._steps += 1
            try:
                self._follow(self._trace)
            except RuntimeError as error:  # nobody waits for an answer, and serving must go on
                self._trace = self._recording = None
                logger.error("The profile has failed: %s", error)

    def stop(self) -> None:
        trace, recording, self._trace, self._recording = self._trace, self._recording, None, None
        if trace is None or recording is None:
            return
        recording.stop()
        try:
            recording.export_chrome_trace(self._file(trace))
        except (OSError, RuntimeError) as error:
            logger.error("Cannot write the trace %r: %s", self._file(trace), error)
        else:
            logger.info("Wrote the trace %r", self._file(trace))

    def _file(self, trace: StartProfile) -> str:
        return f"{trace.stem}-{self._rank_name}.trace.json.gz"

    def _follow(self, trace: StartProfile) -> None:
        if self._steps == trace.skipped_steps:
            on_device = trace.on_device and self._has_gpu
            activities = [ProfilerActivity.CPU] * (trace.on_host or not on_device) + [ProfilerActivity.CUDA] * on_device
            self._recording = profile(
                activities=activities,
                with_stack=trace.with_stack,
                record_shapes=trace.record_shapes,
                profile_memory=trace.with_memory,
            )
            self._recording.start()
        elif self._steps - trace.skipped_steps == trace.steps:
            self.stop()

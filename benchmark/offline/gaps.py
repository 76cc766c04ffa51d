"""GPU idle time between decode steps, from a profile of a full batch."""

import gzip
import json
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path

from baton.api import Engine
from benchmark.common.output import Json, print_table
from benchmark.common.prompts import random_prompt
from benchmark.offline.driver import Setup, fill_kernel_caches

_BATCH = 256
_PROMPT_TOKENS = (1024, 128)  # the standard length, and one whose shorter steps leave the host less time
_NEW_TOKENS = 512  # far more than the others' prefills and the profile take
_SKIPPED_STEPS, _STEPS = 8, 64
_PROFILE_TIMEOUT_S = 120
_EDGE_SHARE = 0.1  # of the trace at each end, where the profiler's own start and stop stall the device
_DEVICE_WORK = {"cuda": ("kernel", "gpu_memcpy", "gpu_memset"), "cpu": ("cpu_op",)}

Interval = tuple[float, float]


def run(setup: Setup) -> Json:
    fill_kernel_caches(setup)
    lengths = list(map(setup.scaled, _PROMPT_TOKENS))
    with setup.start_dummy(max_total_tokens=(_BATCH + 1) * (max(lengths) + _NEW_TOKENS)) as engine:
        settings, rows = engine.get_server_info(), []
        for tokens in lengths:
            with _decoding(engine, tokens, setup.config().vocab_size):
                events = _profile(engine, setup.scaled(_STEPS))
            rows.append({"prompt_tokens": tokens, **idle_shares(events, settings["device"])})
    print_table(f"The share of the time for which the device is idle, at batch {_BATCH}", rows)
    return {"batch": _BATCH, "attention_backend": settings["attention_backend"], "rows": rows}


@contextmanager
def _decoding(engine: Engine, prompt_tokens: int, vocab_size: int) -> Iterator[None]:
    """Enters once every request has its first token, and aborts them on exit."""
    generator = random.Random(prompt_tokens)
    prompts = [random_prompt(generator, prompt_tokens, vocab_size) for _ in range(_BATCH)]
    # Each request sends an event with its first token, and one with its last.
    sampling = {"temperature": 0.6, "max_new_tokens": _NEW_TOKENS, "ignore_eos": True, "stream_interval": _NEW_TOKENS}
    with closing(engine.generate(input_ids=prompts, sampling_params=sampling, stream=True)) as events:
        if any(event["meta_info"]["finish_reason"] for event in islice(events, _BATCH)):
            raise RuntimeError(f"A request ended before all {_BATCH} had begun; the cache may be too small for them.")
        yield


def _profile(engine: Engine, steps: int) -> list[Json]:
    with tempfile.TemporaryDirectory() as scratch:
        folder, deadline_s = Path(scratch), time.monotonic() + _PROFILE_TIMEOUT_S
        engine.start_profile(folder, start_step=_SKIPPED_STEPS, num_steps=steps, activities=["GPU"])
        while not any(folder.iterdir()):
            if time.monotonic() > deadline_s:
                raise RuntimeError(f"No trace of {steps} steps was written within {_PROFILE_TIMEOUT_S} s.")
            time.sleep(0.1)
        engine.stop_profile()  # answered once the trace is whole
        (file,) = folder.glob("*.json.gz")
        return list(json.loads(gzip.decompress(file.read_bytes()))["traceEvents"])


def idle_shares(events: Sequence[Json], device: str) -> Json:
    """The device's idle share between launches, and between kernels.

    The kernels of one replay of a CUDA graph share a correlation id. The gaps among them are not the host's doing.
    """
    launches: dict[object, list[Interval]] = defaultdict(list)
    for number, event in enumerate(events):
        if event.get("cat") in _DEVICE_WORK[device] and event.get("ph") == "X":
            start_us, launch = float(event["ts"]), event.get("args", {}).get("correlation") or ("alone", number)
            launches[launch].append((start_us, start_us + float(event["dur"])))
    if not launches:
        raise RuntimeError("The trace shows no work on the device; the profiler may lack the right to use CUPTI.")
    return {
        "between_launches": _idle_share(map(_span, launches.values())),
        "between_kernels": _idle_share(kernel for launch in launches.values() for kernel in launch),
    }


def _span(intervals: Sequence[Interval]) -> Interval:
    return min(start for start, _ in intervals), max(end for _, end in intervals)


def _idle_share(work: Iterable[Interval]) -> float:
    intervals = sorted(work)
    first, last = _span(intervals)
    begin, end = first + _EDGE_SHARE * (last - first), last - _EDGE_SHARE * (last - first)
    idle, busy_until = 0.0, begin
    for start, stop in intervals:
        idle += max(0.0, min(start, end) - busy_until)
        busy_until = max(busy_until, stop)
    return idle / (end - begin)

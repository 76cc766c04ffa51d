"""What clients see when their decode worker is stopped: by SIGTERM, which migrates its streams, and by SIGKILL."""

import asyncio
import json
import signal
import time
from itertools import pairwise
from random import Random
from statistics import median

import aiohttp

from benchmark.common.output import Json, print_table
from benchmark.disaggregation.rig import Rig, on_two_cores

_STREAMS, _PROMPT_TOKENS, _REPLY_TOKENS, _STOPS_AFTER = 2, 512, 128, 16
_TOKENS = range(20, 250)  # in any vocabulary


async def run(rig: Rig) -> Json:
    async with aiohttp.ClientSession() as session:
        rows = [await _stop(rig, session, number) for number in (signal.SIGTERM, signal.SIGKILL)]
    print_table(f"{_STREAMS} streams of {rig.scaled(_PROMPT_TOKENS)} tokens lose their worker", rows)
    return {"rows": rows}


async def _stop(rig: Rig, session: aiohttp.ClientSession, number: signal.Signals) -> Json:
    rng = Random(0)
    prompts = [rng.choices(_TOKENS, k=rig.scaled(_PROMPT_TOKENS)) for _ in range(_STREAMS)]
    async with rig.deploy(on_two_cores("decode", "decode")) as deployment:
        leaving, staying = deployment.workers
        arrivals_s: list[list[float]] = [[] for _ in prompts]
        # It is paused until the streams have begun, so that they all begin on the other.
        await session.post(f"{staying.url}/pause_generation", json={}, raise_for_status=True)
        await asyncio.sleep(0.5)
        streams = asyncio.gather(
            *(_stream(session, deployment.url, *pair) for pair in zip(prompts, arrivals_s, strict=True))
        )
        while min(map(len, arrivals_s)) < 2:
            await asyncio.sleep(0.005)
        await session.post(f"{staying.url}/continue_generation", json={}, raise_for_status=True)
        while min(map(len, arrivals_s)) < _STOPS_AFTER:
            await asyncio.sleep(0.005)
        stopped_s, front_end = time.monotonic(), leaving.processes[0]
        front_end.send_signal(number)
        while front_end.is_running() and front_end.status() != "zombie":
            await asyncio.sleep(0.02)
        exit_s = time.monotonic() - stopped_s
        await streams
        gaps_s = [after - before for own in arrivals_s for before, after in pairwise(own) if after > stopped_s]
        computed = await staying.metric("sglang:realtime_tokens_total", mode="prefill_compute")
    return {
        "signal": number.name,
        "median_gap_ms": 1e3 * median(gaps_s),
        "longest_gap_ms": 1e3 * max(gaps_s),
        "computed_for_a_stream": computed / _STREAMS,
        "exit_s": exit_s,
    }


async def _stream(session: aiohttp.ClientSession, url: str, prompt: list[int], arrivals_s: list[float]) -> None:
    sampling = {"max_new_tokens": _REPLY_TOKENS, "temperature": 0, "ignore_eos": True, "skip_special_tokens": False}
    body = {"input_ids": prompt, "sampling_params": sampling, "stream": True}
    async with session.post(f"{url}/generate", json=body, raise_for_status=True) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                arrivals_s.append(time.monotonic())
                last = line
    if len(json.loads(last.removeprefix(b"data: ")).get("output_ids", ())) != _REPLY_TOKENS:
        raise RuntimeError(f"A stream ended early: {last!r}")

"""Two real workers with a core each, under long prompts and then long replies: balanced, fixed and unified."""

import asyncio
import tempfile
import time
from collections import Counter
from pathlib import Path
from random import Random
from typing import NamedTuple

import aiohttp

from baton.bench_serving.server import open_session
from baton.core.config import Targets
from baton.models.loader.source import locate
from benchmark.common.models import write_tiny_model
from benchmark.common.output import Json, print_table
from benchmark.disaggregation.rig import Deployment, Rig, WorkerSpec, on_two_cores

_PROMPT_TOKENS, _SHORT_TOKENS, _REPLY_TOKENS = 512, 16, 64
_LONG_PROMPTS, _LONG_REPLIES = 40, 60
_PREFILL_LOAD = 1.25  # of what one worker can compute
_TOKENS = range(20, 250)  # in any vocabulary


class Request(NamedTuple):
    """One request of the load."""

    arrival_s: float
    prompt: list[int]
    reply_tokens: int


async def run(model: str | None) -> Json:
    """The load and the targets follow from an idle worker's speed, so that any host is tried alike."""
    async with open_session(api_key=None) as session:
        with tempfile.TemporaryDirectory() as scratch:
            folder = write_tiny_model(Path(scratch, "model")) if model is None else locate(model)
            rig = Rig(session, folder, Path(scratch), [], 1)
            async with rig.deploy(on_two_cores("prefill", "decode")) as deployment:
                prompt_s, gap_s = await _time_alone(session, deployment)
                targets, requests = Targets(5 * prompt_s, 5 * gap_s), _load(prompt_s)
                rows = [{"fleet": "1 prefill and 1 decode", **await _replay(session, deployment, requests, targets)}]
            switching = [
                WorkerSpec(spec.mode, [*spec.flags, "--enable-pd-role-switch"], spec.cores)
                for spec in on_two_cores("prefill", "decode")
            ]
            flags = "--balance-roles", f"--slo-ttft-ms={targets.ttft_s * 1e3}", f"--slo-tpot-ms={targets.tpot_s * 1e3}"
            others = {"2 unified": (on_two_cores("null", "null"), ()), "2 balanced": (switching, flags)}
            for name, (specs, gateway_flags) in others.items():
                async with rig.deploy(specs, *gateway_flags) as deployment:
                    await _time_alone(session, deployment)
                    rows.append({"fleet": name, **await _replay(session, deployment, requests, targets)})
    print_table(f"{len(requests)} requests, within {targets.ttft_s:.2f} s and {targets.tpot_s * 1e3:.0f} ms", rows)
    return {"rows": rows, "targets": targets._asdict()}


def _load(prompt_s: float) -> list[Request]:
    rng, now_s, requests = Random(0), 0.0, []
    shapes = [(_PROMPT_TOKENS, _SHORT_TOKENS)] * _LONG_PROMPTS + [(_SHORT_TOKENS, _REPLY_TOKENS)] * _LONG_REPLIES
    for prompt_tokens, reply_tokens in shapes:
        requests.append(Request(now_s, rng.choices(_TOKENS, k=prompt_tokens), reply_tokens))
        now_s += rng.uniform(0.5, 1.5) * prompt_s / _PREFILL_LOAD
    return requests


async def _time_alone(session: aiohttp.ClientSession, deployment: Deployment) -> tuple[float, float]:
    """The median times of a long prompt and of a token, after a first request."""
    rng = Random(1)
    prompts = [rng.choices(_TOKENS, k=_PROMPT_TOKENS) for _ in range(4)]
    times_s = [await _stream(session, deployment.url, prompt, _SHORT_TOKENS) for prompt in prompts][1:]
    prompt_s, gap_s = (sorted(own)[1] for own in zip(*times_s, strict=True))
    return prompt_s, gap_s


async def _replay(
    session: aiohttp.ClientSession, deployment: Deployment, requests: list[Request], targets: Targets
) -> Json:
    async def outcome(request: Request) -> str:
        await asyncio.sleep(request.arrival_s)
        try:
            ttft_s, tpot_s = await _stream(session, deployment.url, request.prompt, request.reply_tokens)
        except aiohttp.ClientResponseError as error:
            if error.status != 503 or "Retry-After" not in (error.headers or ()):
                raise
            return "refused"
        return "late" if ttft_s > targets.ttft_s else "slow" if tpot_s > targets.tpot_s else "met"

    counts = Counter(await asyncio.gather(*map(outcome, requests)))
    metrics = await deployment.gateway.metrics()
    shares = {name: counts[name] / len(requests) for name in ("met", "late", "slow", "refused")}
    return shares | {name: metrics[f"baton:{name}_total"] for name in ("spilled_prompts", "role_changes")}


async def _stream(session: aiohttp.ClientSession, url: str, prompt: list[int], tokens: int) -> tuple[float, float]:
    """Returns the time to first token, and the mean time between tokens."""
    sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
    body, sent_s = {"input_ids": prompt, "sampling_params": sampling, "stream": True}, time.monotonic()
    async with session.post(f"{url}/generate", json=body, raise_for_status=True) as response:
        events = [(time.monotonic(), line) async for line in response.content if line.startswith(b"data: {")]
    if events[-1][1].startswith(b'data: {"error"'):
        raise RuntimeError(f"A request failed: {events[-1][1]!r}")
    return events[0][0] - sent_s, (events[-1][0] - events[0][0]) / (tokens - 1)

"""The tiers with real processes: chats over pools that are too small for them, and a load with nothing to hit."""

import asyncio
import json
import time
from collections import Counter
from contextlib import AsyncExitStack
from pathlib import Path
from random import Random
from statistics import median

import aiohttp

from benchmark.common.output import Json, print_table
from benchmark.disaggregation.rig import Deployment, Rig, WorkerSpec, on_two_cores

_CHATS, _TURNS, _AT_ONCE = 16, 6, 2
_OPENING_TOKENS, _QUESTION_TOKENS, _REPLY_TOKENS, _POOL_TOKENS = 384, 32, 32, 2048
_PAGE_SIZE = 16
_ROUNDS, _REQUESTS, _INPUT_TOKENS, _OUTPUT_TOKENS = 7, 16, 256, 32
_TOKENS = range(20, 250)  # in any vocabulary


def _tiers(folder: Path) -> dict[str, list[str]]:
    host = ["--enable-hierarchical-cache", "--hicache-ratio=8"]
    config = json.dumps({"file_storage_path": str(folder)})
    store = ["--hicache-storage-backend=file", f"--hicache-storage-backend-extra-config={config}"]
    return {"none": [], "host": host, "host and file": [*host, *store]}


async def chats(rig: Rig, session: aiohttp.ClientSession, scratch: Path) -> Json:
    rows, pool = [], [f"--max-total-tokens={rig.scaled(_POOL_TOKENS)}", f"--page-size={rig.scaled(_PAGE_SIZE)}"]
    tiers = _tiers(scratch)
    variants = {name: (flags, list[str]()) for name, flags in tiers.items()}
    variants["host, always handed off"] = tiers["host"], ["--local-prefill-tokens=0"]
    for name, (flags, gateway_flags) in variants.items():
        specs = [WorkerSpec(s.mode, [*s.flags, *pool, *flags], s.cores) for s in on_two_cores("prefill", "decode")]
        async with rig.deploy(specs, *gateway_flags) as deployment:
            rows.append({"tiers": name, **await _chat(rig, session, deployment)})
    print_table(
        f"{_CHATS} chats of {_TURNS} turns, {_AT_ONCE} at a time; the figures are those of the later turns", rows
    )
    return {"rows": rows}


async def _chat(rig: Rig, session: aiohttp.ClientSession, deployment: Deployment) -> Json:
    rng, slots, sources = Random(0), asyncio.Semaphore(_AT_ONCE), Counter[str]()
    histories: list[list[int]] = [[] for _ in range(_CHATS)]
    ttfts_s, most_missed = list[float](), 0

    async def turn(history: list[int], said: list[int]) -> None:
        nonlocal most_missed
        async with slots:
            ttft_s, reply = await _generate(session, deployment.url, history + said, rig.scaled(_REPLY_TOKENS))
        if history:
            ttfts_s.append(ttft_s)
            sources.update(reply["meta_info"]["cached_tokens_details"] or {})
            most_missed = max(most_missed, len(history) - 1 - reply["meta_info"]["cached_tokens"])
        history += said + reply["output_ids"]

    async def everyone(tokens: int) -> None:
        await asyncio.gather(*(turn(history, rng.choices(_TOKENS, k=tokens)) for history in histories))

    await everyone(rig.scaled(_OPENING_TOKENS))
    before = await _computed_tokens(deployment)
    for _ in range(1, _TURNS):
        await everyone(rig.scaled(_QUESTION_TOKENS))
    # A turn's new tokens are its question and the last token of the reply before, which no step has run.
    again = (await _computed_tokens(deployment) - before) / len(ttfts_s) - rig.scaled(_QUESTION_TOKENS) - 1
    await deployment.moved_bytes()
    from_peers = sum(
        [await worker.metric("baton:prefetched_tokens_total", source="peer") for worker in deployment.workers]
    )
    return {
        "ttft_median_ms": 1e3 * median(ttfts_s),
        "computed_again_a_turn": again,
        "most_missed_in_a_turn": most_missed,
        **{f"from_{source}": sources[source] for source in ("device", "host", "storage")},
        "read_from_peers": from_peers,
    }


async def _computed_tokens(deployment: Deployment) -> int:
    return sum([await w.metric("sglang:realtime_tokens_total", mode="prefill_compute") for w in deployment.workers])


async def overhead(rig: Rig, session: aiohttp.ClientSession, scratch: Path) -> Json:
    """The workers take turns, so that a host whose speed drifts treats them alike."""
    cores = [core for spec in on_two_cores("null", "null") for core in spec.cores]
    pool = "--device=cpu", f"--max-total-tokens={rig.scaled(_REQUESTS * 2 * _INPUT_TOKENS)}"
    rng, output_tokens = Random(0), rig.scaled(_OUTPUT_TOKENS)
    times_s: dict[str, list[float]] = {}
    async with AsyncExitStack() as stack:
        deployments = {
            name: await stack.enter_async_context(rig.deploy([WorkerSpec("null", [*pool, *flags], cores)]))
            for name, flags in _tiers(scratch).items()
        }
        for _ in range(1 + _ROUNDS):
            prompts = [rng.choices(_TOKENS, k=rig.scaled(_INPUT_TOKENS)) for _ in range(_REQUESTS)]
            for name, deployment in rng.sample(list(deployments.items()), len(deployments)):
                began_s = time.monotonic()
                await asyncio.gather(*(_generate(session, deployment.url, each, output_tokens) for each in prompts))
                times_s.setdefault(name, []).append(time.monotonic() - began_s)
        kept = {
            name: await each.workers[0].metric("sglang:hicache_host_used_tokens") for name, each in deployments.items()
        }
    rows = [
        {
            "tiers": name,
            "output_tokens_per_s": _REQUESTS * output_tokens / median(own[1:]),
            "cost_percent": 100 * median(1 - plain / s for plain, s in zip(times_s["none"][1:], own[1:], strict=True)),
            "tokens_on_host": kept[name],
        }
        for name, own in times_s.items()
    ]
    print_table(f"{_REQUESTS} unrelated prompts at once; medians of {_ROUNDS} rounds", rows)
    return {"rows": rows}


async def _generate(session: aiohttp.ClientSession, url: str, prompt: list[int], tokens: int) -> tuple[float, Json]:
    """Returns the time to first token, and the last event."""
    sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
    body, began_s, events = {"input_ids": prompt, "sampling_params": sampling, "stream": True}, time.monotonic(), []
    async with session.post(f"{url}/generate", json=body, raise_for_status=True) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                events.append((time.monotonic() - began_s, line))
    return events[0][0], json.loads(events[-1][1].removeprefix(b"data: "))

"""The cost of the largest legal requests, and of losing a prefill worker under a long queue.

    python -m benchmark.limits [--parts single pairs failover] [--only TEXT] [--direct] [--json FILE]

A prefill worker, a decode worker and a gateway run as real processes, each under a cap of 2 GiB. The model costs
nothing, so the figures are Baton's own. Another client reads a stream throughout.
"""

import asyncio
import io
import time
from collections.abc import Sequence
from statistics import median

from benchmark.common.arguments import new_parser
from benchmark.common.output import MIB, Json, print_table, write_json
from benchmark.limits.largest import GENERATE, LargestRequest, cases
from benchmark.limits.rig import Rig, bystander, start_rig

MAX_PROCESSOR_S = 1.0
MAX_STALL_MS = 250
MAX_MIB = 1024
MAX_FAILOVER_RATIO = 12
_PARTS = "single", "pairs", "failover"
_QUEUES = 1_600, 16_000
_BATCH = 100
_SETTLE_S = 60


async def _until_idle(rig: Rig, streams: int = 0) -> None:
    async with asyncio.timeout(_SETTLE_S):
        while not await rig.holds_nothing(streams):
            await asyncio.sleep(0.02)


def _spent(rig: Rig, before: dict[str, float], idle_rates: dict[str, float], seconds: float) -> dict[str, float]:
    """Each process's CPU time since `before`, without what the other client's stream costs."""
    now = rig.processor_s()
    return {name: max(0.0, now[name] - before.get(name, 0) - idle_rates.get(name, 0) * seconds) for name in now}


async def _idle_rates(rig: Rig, url: str) -> dict[str, float]:
    async with bystander(rig.session, url):
        before = rig.processor_s()
        await asyncio.sleep(3)
        return {name: spent / 3 for name, spent in _spent(rig, before, {}, 0).items()}


async def _send(rig: Rig, url: str, case: LargestRequest, idle_rates: dict[str, float], is_streamed: bool) -> Json:
    """The client of a stream leaves at its first token, which must end all work for it."""
    body, size_bytes = io.BytesIO(case.body(is_streamed)), 0
    async with bystander(rig.session, url) as other:
        before, started_s = rig.processor_s(), time.monotonic()
        async with rig.session.post(url + case.route, data=body) as response:
            error = "" if response.ok else (await response.json())["error"]["message"]
            if response.status not in (200, 400):
                raise RuntimeError(f"{case.name} got {response.status}: {error}")
            async for chunk in response.content.iter_any():
                size_bytes += len(chunk)
                if is_streamed and chunk.startswith((b"data: ", b"event: message_start", b"event: response.output")):
                    break
            spent = _spent(rig, before, idle_rates, time.monotonic() - started_s)
        await _until_idle(rig, streams=1)
    await _until_idle(rig)
    return {"error": error, "bytes": size_bytes, "spent": max(spent.values()), "gap": other.longest_gap_s}


async def _measure(rig: Rig, url: str, case: LargestRequest, idle_rates: dict[str, float]) -> Json:
    rig.take_peak_bytes()
    first, whole = [await _send(rig, url, case, idle_rates, is_streamed) for is_streamed in (True, False)]
    row = {
        "limits": case.name,
        "reply MiB": whole["bytes"] / MIB,
        "first token s": first["spent"],
        "whole reply s": whole["spent"],
        "peak MiB": rig.take_peak_bytes() / MIB,
        "stall ms": 1000 * max(first["gap"], whole["gap"]),
        "refusal": whole["error"][:60],
    }
    print(*(f"{value:.2f}" if isinstance(value, float) else value for value in row.values()), sep=" | ", flush=True)
    return row


async def _requests(chosen: Sequence[LargestRequest], is_direct: bool) -> Json:
    async with start_rig() as rig:
        url = rig.decode.url if is_direct else rig.gateway.url
        for field in ({}, {"regex": "a"}):  # the subprocess pools start at their first use
            chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1} | field
            await (await rig.session.post(f"{url}/v1/chat/completions", json=chat, raise_for_status=True)).read()
        idle_rates = await _idle_rates(rig, url)
        rows = [await _measure(rig, url, case, idle_rates) for case in chosen]
    targets = {"first token s": MAX_PROCESSOR_S, "whole reply s": MAX_PROCESSOR_S}
    targets |= {"peak MiB": MAX_MIB, "stall ms": MAX_STALL_MS}
    if missed := [row for row in rows if any(row[figure] > target for figure, target in targets.items())]:
        print_table("Requests that miss a target; times are the processor time of the busiest process", missed)
    summary = [
        {
            "figure": figure,
            "target": target,
            "median": median(row[figure] for row in rows),
            "max": max(row[figure] for row in rows),
            "requests over": sum(row[figure] > target for row in rows),
        }
        for figure, target in targets.items()
    ]
    print_table(f"{len(rows)} requests, of which {sum(bool(row['refusal']) for row in rows)} are refused", summary)
    return {"summary": summary, "rows": rows}


async def _failover(queued: int) -> Json:
    """The prefill worker is paused while the queue builds up, and then killed."""

    async def batch(first: int) -> int:
        prompts = [[number + 2] * 24 for number in range(first, first + _BATCH)]
        body = {"input_ids": prompts, "sampling_params": {"max_new_tokens": 1}}
        async with rig.session.post(rig.gateway.url + GENERATE, json=body) as response:
            return len(await response.json()) if response.ok else 0

    async with start_rig() as rig:
        idle_rates = await _idle_rates(rig, rig.gateway.url)
        async with bystander(rig.session, rig.gateway.url) as other:
            await rig.session.post(f"{rig.prefill.url}/pause_generation", json={"mode": "in_place"})
            answers = asyncio.gather(*map(batch, range(0, queued, _BATCH)))
            while (await rig.decode.get("/v1/loads"))["loads"][0]["num_waiting_reqs"] < queued:
                await asyncio.sleep(0.1)
            before, started_s, other.longest_gap_s = rig.processor_s(), time.monotonic(), 0.0
            rig.prefill.kill()
            answered, seconds = sum(await answers), time.monotonic() - started_s
            spent = _spent(rig, before, idle_rates, seconds)
        await _until_idle(rig)
        fallbacks = (await rig.decode.metrics())["baton:handoff_fallbacks_total"]
    return {
        "queued": queued,
        "fell back": fallbacks,
        "failed": queued - answered,
        "wall s": seconds,
        "all processor s": sum(spent.values()),
        "stall ms": 1000 * other.longest_gap_s,
    }


async def _main() -> None:
    parser = new_parser("limits", __doc__)
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--only", default="", metavar="TEXT", help="only the requests whose names hold this")
    parser.add_argument("--direct", action="store_true", help="send them to the decode worker, not to the gateway")
    options = parser.parse_args()
    wanted = [case for case in cases() if _PARTS[" + " in case.name] in options.parts and options.only in case.name]
    results = {"requests": await _requests(wanted, options.direct)} if wanted else {}
    if "failover" in options.parts:
        short, long = rows = [await _failover(queued) for queued in _QUEUES]
        ratio = long["all processor s"] / short["all processor s"]
        print_table(f"Losing prefill: {ratio:.1f} times the cost; the target is at most {MAX_FAILOVER_RATIO}", rows)
        results["failover"] = {"ratio": ratio, "rows": rows}
    if options.json:
        write_json(options.json, results)


if __name__ == "__main__":
    asyncio.run(_main())

"""Fault injection: kills and freezes workers in the middle of hand-offs and streams."""

import asyncio
import random
import signal
import time
from collections.abc import Iterator

from benchmark.chaos.cluster import Cluster
from benchmark.chaos.load import StreamingLoad, lanes_in
from benchmark.chaos.record import Fault, RunRecord, Stream
from benchmark.common.processes import Server

KINDS = ("kill", "freeze, resume", "freeze, kill")
_FREEZE_S = 4.5  # the peers and the gateway give up after 3
_BUSY_TIMEOUT_S = 10
_BUSY_POLL_S = 0.01
_HANDOFF_GAUGES = {"prefill": "prefill_inflight_queue_reqs", "decode": "decode_transfer_queue_reqs"}


class FaultInjector:
    """Injects one fault after another, restores the worker, and records what each fault hit."""

    def __init__(self, cluster: Cluster, load: StreamingLoad, record: RunRecord, seed: int) -> None:
        self._cluster = cluster
        self._load = load
        self._record = record
        self._generator = random.Random(f"{seed}/faults")

    async def run(self, duration_s: float, interval_s: float, min_faults: int) -> None:
        """One worker is down at a time: if a restart outlasts the interval, the next fault waits for it."""
        for index, (role, kind) in enumerate(self._fault_order()):
            due_s = (index + 0.5) * interval_s
            if index >= min_faults and max(due_s, self._record.now_s()) >= duration_s:
                break
            await asyncio.sleep(due_s - self._record.now_s())
            fault = await self._inject(self._generator.choice(self._cluster.workers[role]), role, kind)
            self._record.faults.append(fault)
            print(
                f"{fault.at_s:6.1f} s  {fault.worker}: {kind}; hit {fault.handoffs_hit} hand-offs and "
                f"{fault.streams_hit} streams; {fault.resumes} resumes, {fault.fallbacks} fallbacks; "
                f"back after {fault.recovered_s - fault.at_s:.1f} s",
                flush=True,
            )
        await asyncio.sleep(duration_s - self._record.now_s())

    def _fault_order(self) -> Iterator[tuple[str, str]]:
        """Yields shuffled (role, kind) pairs. Each two faults have both roles, and each six every kind on both."""
        roles = list(self._cluster.workers)
        while True:
            kinds = {role: self._generator.sample(KINDS, len(KINDS)) for role in roles}
            for _ in KINDS:
                yield from ((role, kinds[role].pop()) for role in self._generator.sample(roles, len(roles)))

    async def _inject(self, victim: Server, role: str, kind: str) -> Fault:
        before = await self._cluster.counts()
        handoffs, streams = await self._wait_until_busy(victim, role)
        at_s = self._record.now_s()
        victim.signal(signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
        for stream in streams:
            stream.lost_worker_s = at_s
        await self._recover(victim, kind)
        recovered_s, after = self._record.now_s(), await self._cluster.counts()
        resumes, fallbacks = (after[name] - before[name] for name in ("resumes", "fallbacks"))
        return Fault(at_s, recovered_s, victim.name, role, kind, handoffs, len(streams), resumes, fallbacks)

    async def _recover(self, victim: Server, kind: str) -> None:
        if kind != "kill":
            await asyncio.sleep(_FREEZE_S)
        if kind == "freeze, resume":
            victim.signal(signal.SIGCONT)
        else:
            await asyncio.to_thread(victim.kill)
            victim.start()
        await self._cluster.until_healthy()

    async def _wait_until_busy(self, victim: Server, role: str) -> tuple[int, list[Stream]]:
        """Waits until the victim is in a hand-off and, if it decodes, in mid-stream too. Returns what it has."""
        deadline_s = time.monotonic() + _BUSY_TIMEOUT_S
        while True:
            handoffs = (await victim.get("/v1/loads"))["loads"][0]["disaggregation"][_HANDOFF_GAUGES[role]]
            is_late = time.monotonic() > deadline_s
            if handoffs or is_late:
                streams = await self._streams_on(victim) if role == "decode" else []
                if role == "prefill" or is_late or any(stream.tokens for stream in streams):
                    return handoffs, streams
            await asyncio.sleep(_BUSY_POLL_S)

    async def _streams_on(self, victim: Server) -> list[Stream]:
        """The streams on a decode worker. It finds none unless the loads add up, so no doubt excuses a stall."""
        streams = dict(self._load.open)
        listed = (await self._cluster.gateway.get("/workers"))["workers"]
        loads = {worker["url"]: worker["load"] for worker in listed if worker["worker_type"] == "decode"}
        for load_tokens in loads.values():
            lanes = lanes_in(load_tokens)
            if lanes - streams.keys() or sum(len(streams[lane].body["input_ids"]) for lane in lanes) != load_tokens:
                return []
        return [streams[lane] for lane in lanes_in(loads[victim.url])]

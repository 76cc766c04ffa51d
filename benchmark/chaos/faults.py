"""Fault injection: kills, freezes, drains, switches and updates workers amid hand-offs and streams."""

import asyncio
import random
import signal
import time
from collections.abc import Iterator
from pathlib import Path

from benchmark.chaos.cluster import Cluster, version_flags
from benchmark.chaos.load import StreamingLoad, lanes_in
from benchmark.chaos.record import Fault, RunRecord, Stream
from benchmark.common.processes import Server

LOSSES = ("kill", "freeze, resume", "freeze, kill")
_KINDS_IN_TURN = (*LOSSES, "drain", "switch")
KINDS = (*_KINDS_IN_TURN, "update")
_SWITCHED_S = 3.0
_DRAIN_LIMIT_S = 30
_FREEZE_S = 4.5  # the peers and the gateway give up after 3
_BUSY_TIMEOUT_S = 10
_BUSY_POLL_S = 0.01
_HANDOFF_GAUGES = {"prefill": "prefill_inflight_queue_reqs", "decode": "decode_transfer_queue_reqs"}


class FaultInjector:
    """Injects one fault after another, restores the worker, and records what each fault hit."""

    def __init__(self, cluster: Cluster, load: StreamingLoad, record: RunRecord, seed: int, update: Path) -> None:
        """`update` is the model that the workers are rolled over to, halfway through."""
        self._update = update
        self._cluster = cluster
        self._load = load
        self._record = record
        self._generator = random.Random(f"{seed}/faults")

    async def run(self, duration_s: float, interval_s: float, min_faults: int) -> None:
        """One worker is down at a time: if a restart outlasts the interval, the next fault waits for it."""
        is_updated = False
        for index, (role, kind) in enumerate(self._fault_order()):
            due_s = (index + 0.5) * interval_s
            if not is_updated and 2 * index >= min_faults and 2 * max(due_s, self._record.now_s()) >= duration_s:
                is_updated = True
                await self._roll()
            if index >= min_faults and max(due_s, self._record.now_s()) >= duration_s:
                break
            await asyncio.sleep(due_s - self._record.now_s())
            await self._inject(self._generator.choice(self._cluster.workers[role]), role, kind)
        await asyncio.sleep(duration_s - self._record.now_s())

    def _fault_order(self) -> Iterator[tuple[str, str]]:
        """Yields shuffled (role, kind) pairs. Each two faults have both roles, and each ten every kind on both."""
        roles = list(self._cluster.workers)
        while True:
            kinds = {role: self._generator.sample(_KINDS_IN_TURN, len(_KINDS_IN_TURN)) for role in roles}
            for _ in _KINDS_IN_TURN:
                yield from ((role, kinds[role].pop()) for role in self._generator.sample(roles, len(roles)))

    async def _roll(self) -> None:
        """Replaces one worker after another. Nothing is killed meanwhile: a stream needs a worker of its version."""
        workers = [(worker, role) for role, own in self._cluster.workers.items() for worker in own]
        for worker, role in self._generator.sample(workers, len(workers)):
            await self._inject(worker, role, "update")

    async def _inject(self, victim: Server, role: str, kind: str) -> None:
        before = await self._cluster.counts()
        handoffs, streams = await self._wait_until_busy(victim, role, 1 if kind == "update" else _BUSY_TIMEOUT_S)
        at_s = self._record.now_s()
        for stream in streams if kind in LOSSES else ():  # one that migrates is held to the limit of any other
            stream.lost_worker_s = at_s
        await self._disturb(victim, role, kind)
        await self._cluster.until_healthy()
        recovered_s, after = self._record.now_s(), await self._cluster.counts()
        counts = (after[name] - before[name] for name in ("resumes", "fallbacks", "migrations"))
        self._record.faults.append(
            fault := Fault(at_s, recovered_s, victim.name, role, kind, handoffs, len(streams), *counts)
        )
        print(
            f"{at_s:6.1f} s  {fault.worker}: {kind}; hit {handoffs} hand-offs and {len(streams)} streams; "
            f"{fault.resumes} resumes, {fault.fallbacks} fallbacks, {fault.migrations} migrations; "
            f"back after {recovered_s - at_s:.1f} s",
            flush=True,
        )

    async def _disturb(self, victim: Server, role: str, kind: str) -> None:
        if kind == "switch":
            await victim.post("/pd_role_switch", {"new_role": "decode" if role == "prefill" else "prefill"})
            await asyncio.sleep(_SWITCHED_S)
            await victim.post("/pd_role_switch", {"new_role": role})
            return
        if kind.startswith("freeze"):
            victim.signal(signal.SIGSTOP)
            await asyncio.sleep(_FREEZE_S)
        if kind == "freeze, resume":
            victim.signal(signal.SIGCONT)
            return
        if kind in LOSSES:
            victim.signal(signal.SIGKILL)
            await asyncio.to_thread(victim.kill)
        else:
            await victim.drain(_DRAIN_LIMIT_S)
        victim.start(*version_flags(self._update) if kind == "update" else ())

    async def _wait_until_busy(self, victim: Server, role: str, timeout_s: float) -> tuple[int, list[Stream]]:
        """Waits until the victim is in a hand-off and, if it decodes, in mid-stream too. Returns what it has."""
        deadline_s = time.monotonic() + timeout_s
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
        return [streams[lane] for lane in lanes_in(loads.get(victim.url, 0))]

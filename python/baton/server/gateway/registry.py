"""The gateway's worker registry."""

import asyncio
import hmac
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import aiohttp
import msgspec

from baton.server import relay
from baton.server.gateway.remote import UNTRIED, RemoteWorker, UnusableWorker, WorkerCheck
from baton.server.text.files import TextFiles
from baton.utils.auth import prove
from baton.utils.errors import RequestError
from baton.utils.modes import Mode

logger = logging.getLogger(__name__)

_LONGEST_ANSWER = 500


@dataclass
class Counts:
    """What a gateway has done for one model."""

    local_prefills: int = 0
    resumed_streams: int = 0
    role_changes: int = 0
    spilled_prompts: int = 0
    overload_refusals: int = 0
    migrations: Counter[str] = field(default_factory=Counter)  # by cause


def for_decode(workers: Iterable[RemoteWorker]) -> list[RemoteWorker]:
    """Those that write replies. While there is no decode worker, the prefill workers that could switch do."""
    able = [worker for worker in workers if worker.can_decode]
    return [worker for worker in able if worker.role is Mode.DECODE] or able


class WorkerRegistry:
    """The workers that a gateway lists. It keeps a connection to each, and checks that they can be used."""

    def __init__(
        self, session: aiohttp.ClientSession, timeout_s: float, secret: str, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.on_decode: WorkerCheck | None = None  # called for each that has passed the registry's checks
        self.workers: dict[str, RemoteWorker] = {}
        self.counts: defaultdict[str, Counts] = defaultdict(Counts)  # by model
        self.clock = clock
        self._session = session
        self._timeout_s = timeout_s
        self._secret = secret
        self._tasks: dict[RemoteWorker, asyncio.Task[None]] = {}
        self._had_prefill: set[str] = set()  # the models of the prefill workers that were removed
        self._complaints: dict[RemoteWorker, str] = {}

    def add(self, url: str, role: Mode, bootstrap_port: int | None = None) -> RemoteWorker:
        try:
            worker = RemoteWorker(url, role, bootstrap_port, self.clock)
        except ValueError as error:
            raise RequestError(f"{url!r} is not a worker's URL: {error}.", param="url") from None
        if any(other.url == worker.url for other in self.workers.values()):
            raise RequestError(f"{worker.url} is listed already.", param="url")
        self.workers[worker.id] = worker
        worker.on_role_change = self._count_role_change
        self._tasks[worker] = asyncio.create_task(worker.run(self._session, self._timeout_s, self._check))
        return worker

    def remove(self, worker: RemoteWorker) -> None:
        """Gives the worker nothing new from now on, and drops it when its requests have ended."""
        self.workers.pop(worker.id, None)
        if worker.role is Mode.PREFILL:
            self._had_prefill.add(worker.model)
        if worker.is_busy:
            asyncio.get_running_loop().call_later(0.1, self.remove, worker)
            return
        self._tasks.pop(worker).cancel()
        self._complaints.pop(worker, None)

    async def close(self) -> None:
        self.workers.clear()
        for task in self._tasks.values():
            task.cancel("the gateway is shutting down")
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    @property
    def has_untried(self) -> bool:
        return any(worker.problem == UNTRIED for worker in self.workers.values())

    def up(self) -> list[RemoteWorker]:
        return [worker for worker in self.workers.values() if worker.problem is None]

    def usable(self, role: Mode, model: str | None = None) -> list[RemoteWorker]:
        """Those of one model, or of all."""
        own = [worker for worker in self.up() if model in (None, worker.model)]
        return for_decode(own) if role is Mode.DECODE else [worker for worker in own if worker.role is role]

    def models(self) -> set[str]:
        """The names that listed workers write replies for, whether they are up or not."""
        return {worker.model for worker in self.workers.values() if worker.can_decode and worker.greeting}

    def may_pair(self, prefill: RemoteWorker, decode: RemoteWorker) -> bool:
        """Two names share prefill workers only if one of them lacks a role, as when workers differ in their paths."""
        return prefill.model == decode.model or not (
            self._lists(Mode.PREFILL, decode.model) and self._lists(Mode.DECODE, prefill.model)
        )

    def hands_off(self, decode: RemoteWorker) -> bool:
        """Whether a prompt that this worker computes itself is a failed hand-off: its model has had prefill workers."""
        named = {worker.model for worker in self.workers.values() if worker.role is Mode.DECODE and worker.greeting}
        for prefill in (worker for worker in self.workers.values() if worker.role is Mode.PREFILL):
            if prefill.model == decode.model or prefill.model not in named or prefill.version == decode.version:
                return True
        return decode.model in self._had_prefill or bool(self._had_prefill and len(self.models()) == 1)

    def connected(self) -> list[RemoteWorker]:
        """The workers that answer, including those that are draining or were removed."""
        return [worker for worker in self._tasks if worker.problem is None or worker.is_draining]

    def replying(self) -> list[RemoteWorker]:
        """The workers that write replies, including those that were removed and still finish theirs."""
        return [worker for worker in self._tasks if worker.open_replies]

    def paused(self, role: Mode) -> list[RemoteWorker]:
        return [worker for worker in self._tasks if worker.role == role and worker.is_paused]

    async def text_files(self, worker: RemoteWorker) -> TextFiles:
        timeout = aiohttp.ClientTimeout(sock_connect=self._timeout_s, sock_read=self._timeout_s)
        async with self._session.get(worker.url + relay.TEXT_ROUTE, raise_for_status=True, timeout=timeout) as response:
            return msgspec.msgpack.decode(await response.read(), type=TextFiles)

    async def flush_cache(self, worker: RemoteWorker) -> bool:
        try:
            async with asyncio.timeout(self._timeout_s), self._session.post(f"{worker.url}/flush_cache") as response:
                return response.ok
        except (aiohttp.ClientError, OSError):
            return False

    async def switch_role(self, worker: RemoteWorker, role: Mode) -> str:
        """Returns why the worker did not switch, or nothing."""
        url, body = f"{worker.url}/pd_role_switch", {"new_role": role.value}
        try:
            async with asyncio.timeout(self._timeout_s), self._session.post(url, json=body) as response:
                return "" if response.ok else repr((await response.text(errors="replace"))[:_LONGEST_ANSWER])
        except (aiohttp.ClientError, OSError, RequestError) as error:
            return str(error) or "it did not answer in time"

    def _lists(self, role: Mode, model: str) -> bool:
        return any(w.role is role and w.greeting and w.model == model for w in self.workers.values())

    def _count_role_change(self, worker: RemoteWorker) -> None:
        self.counts[worker.model].role_changes += 1

    async def _check(self, worker: RemoteWorker, greeting: relay.Greeting) -> None:
        """Raises UnusableWorker unless the worker has the secret and the role that it is listed for."""
        worker.role = worker.role if greeting.peering.can_switch else worker.listed_role
        complaint, may_decode = "", worker.role is Mode.DECODE or greeting.peering.can_switch
        if self._secret and not hmac.compare_digest(
            greeting.proof, prove(self._secret, "worker", worker.nonce.encode())
        ):
            complaint = "it does not know --disaggregation-secret"
        elif greeting.card.is_embedding and worker.role is Mode.PREFILL:
            complaint = "it serves embeddings, which need no hand-off; list it with --worker-urls"
        elif (greeting.mode is Mode.PREFILL) != (worker.role is Mode.PREFILL) and not greeting.peering.can_switch:
            complaint = f"it runs with --disaggregation-mode {greeting.mode.flag}"
        elif may_decode:
            complaint = self._check_model(worker, greeting)
        if complaint and self._complaints.get(worker) != complaint:
            logger.error("Not using %s as a %s worker: %s", worker.url, worker.role, complaint)
        self._complaints[worker] = complaint
        if complaint:
            raise UnusableWorker(complaint)
        if may_decode and self.on_decode is not None:
            await self.on_decode(worker, greeting)

    def _check_model(self, worker: RemoteWorker, greeting: relay.Greeting) -> str:
        """Says why a worker cannot write replies under its model's name, or nothing.

        A trainer changes weights while workers are listed. One that has restarted since must first catch up.
        """
        name = greeting.card.served_model_name
        others = [other for other in self.workers.values() if other.model == name and other.can_decode]
        if any(other.is_embedding != greeting.card.is_embedding for other in others if other.problem is None):
            here, there = ("off", "on") if greeting.card.is_embedding else ("on", "off")
            return f"--is-embedding is {here} here and {there} there, under one name; give it another name"
        newer = next((other for other in others if greeting.weights in other.former_weights), None)
        if newer is not None and all(other.weights != greeting.weights for other in others if other.problem is None):
            return f"its weights are {greeting.weights}, which an update has replaced with {newer.weights}"
        return ""

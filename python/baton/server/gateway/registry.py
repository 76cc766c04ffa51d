"""The gateway's worker registry."""

import asyncio
import hmac
import logging
from collections.abc import Callable

import aiohttp
import msgspec

from baton.core.handoff.protocol import VERSION
from baton.core.messages import Load, total
from baton.server import relay
from baton.server.gateway.remote import UNTRIED, RemoteWorker, UnusableWorker, WorkerCheck
from baton.server.text.files import TextFiles
from baton.utils.auth import prove
from baton.utils.errors import RequestError, differences
from baton.utils.modes import Mode

logger = logging.getLogger(__name__)


class WorkerRegistry:
    """The workers that a gateway lists. It keeps a connection to each, and checks that they fit together."""

    def __init__(self, session: aiohttp.ClientSession, timeout_s: float, secret: str) -> None:
        self.has_had_prefill = False
        self.on_decode: WorkerCheck | None = None  # called for each that has passed the registry's checks
        self.on_role_change: Callable[[], None] = lambda: None
        self.workers: dict[str, RemoteWorker] = {}
        self._session = session
        self._timeout_s = timeout_s
        self._secret = secret
        self._tasks: dict[RemoteWorker, asyncio.Task[None]] = {}
        self._models: dict[RemoteWorker, dict[str, str]] = {}  # the fingerprints of the listed decode workers in use
        self._complaints: dict[RemoteWorker, str] = {}

    def add(self, url: str, role: Mode, bootstrap_port: int | None = None) -> RemoteWorker:
        try:
            worker = RemoteWorker(url, role, bootstrap_port)
        except ValueError as error:
            raise RequestError(f"{url!r} is not a worker's URL: {error}.", param="url") from None
        if any(other.url == worker.url for other in self.workers.values()):
            raise RequestError(f"{worker.url} is listed already.", param="url")
        self.workers[worker.id] = worker
        self.has_had_prefill |= role is Mode.PREFILL
        worker.on_role_change = self._follow_role
        self._tasks[worker] = asyncio.create_task(worker.run(self._session, self._timeout_s, self._check))
        return worker

    def remove(self, worker: RemoteWorker) -> None:
        """Gives the worker nothing new from now on, and drops it when its requests have ended."""
        self.workers.pop(worker.id, None)
        self._models.pop(worker, None)
        if worker.is_busy:
            asyncio.get_running_loop().call_later(0.1, self.remove, worker)
            return
        self._tasks.pop(worker).cancel()
        self._complaints.pop(worker, None)

    async def close(self) -> None:
        self.workers.clear()
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    @property
    def has_untried(self) -> bool:
        return any(worker.problem == UNTRIED for worker in self.workers.values())

    def usable(self, role: Mode) -> list[RemoteWorker]:
        """While there is no decode worker, the prefill workers that could switch write the replies too."""
        up = [worker for worker in self.workers.values() if worker.problem is None]
        own = [worker for worker in up if worker.role == role]
        return own or [worker for worker in up if worker.can_switch and role is Mode.DECODE]

    def connected(self) -> list[RemoteWorker]:
        """The workers that answer, including those that are draining or were removed."""
        return [worker for worker in self._tasks if worker.problem is None or worker.is_draining]

    def replying(self) -> list[RemoteWorker]:
        """The workers that write replies, including those that were removed and still finish theirs."""
        return [worker for worker in self._tasks if worker.open_replies]

    def paused(self, role: Mode) -> list[RemoteWorker]:
        return [worker for worker in self._tasks if worker.role == role and worker.is_paused]

    def load(self) -> Load:
        return total([Load(), *(worker.load for worker in self.workers.values())])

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

    def _follow_role(self, worker: RemoteWorker) -> None:
        self.has_had_prefill |= worker.role is Mode.PREFILL
        self.on_role_change()

    async def _check(self, worker: RemoteWorker, greeting: relay.Greeting) -> None:
        """Raises UnusableWorker unless the worker has the secret, the role and the model that it is listed for."""
        worker.role = worker.role if greeting.peering.can_switch else worker.listed_role
        complaint, may_decode = "", worker.role is Mode.DECODE or greeting.peering.can_switch
        if greeting.protocol != VERSION:
            complaint = "it runs another version of Baton; upgrade a gateway and its workers together"
        elif self._secret and not hmac.compare_digest(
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
        """Says why a decode worker does not fit the others, or nothing. Requests move, so all must run one model.

        A trainer changes weights while workers are listed. One that has restarted since must first catch up.
        """
        fingerprint = greeting.fingerprint | {"--is-embedding": "on" if greeting.card.is_embedding else "off"}
        if different := differences(next(iter(self._models.values()), fingerprint), fingerprint):
            return f"it runs another model: {different}; to change models, remove the workers of the old one"
        known = [other.weights for other in self._models]
        if known and greeting.weights not in known:
            return f"it runs another model: its weights are {greeting.weights}, and the others' {known[0]}"
        if worker.id in self.workers:  # at once, as the next may greet us before this one is ready
            self._models[worker], worker.weights = fingerprint, greeting.weights
        return ""

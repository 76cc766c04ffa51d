"""The gateway's front ends: one for each way in which its decode workers render requests and parse replies."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product

from msgspec.structs import replace

from baton.server.frontend import Frontend, FrontendOptions
from baton.server.gateway.placement import cheapest
from baton.server.gateway.registry import WorkerRegistry
from baton.server.gateway.remote import RemoteWorker, UnusableWorker, WorkerState
from baton.server.gateway.routed import MigrationCause
from baton.server.gateway.router import Router
from baton.server.observe.metrics import Metrics
from baton.server.observe.observer import Observer, ObserverOptions
from baton.server.observe.series import Labels, Table
from baton.server.relay import Greeting, TextFormat, digest
from baton.server.text.defaults import with_parsers
from baton.server.text.files import TextFiles
from baton.utils.errors import StartupError
from baton.utils.modes import Mode

_RETIRE_AFTER_S = 120  # a request that is still being checked may need the subprocesses of an unused front end


class Frontends:
    """The gateway's front ends, by text format.

    Tokenizers and chat templates come from the decode workers, so the gateway's host needs no model files.
    """

    def __init__(
        self, registry: WorkerRegistry, router: Router, observing: ObserverOptions, parsers: dict[str, str]
    ) -> None:
        """`parsers` replace those of the workers' cards."""
        self.flag_error: StartupError | None = None  # in the gateway's own flags
        self._first: Frontend | None = None  # the others share its metrics, its queue and its drain
        self._registry = registry
        self._router = router
        self._observing = observing
        self._parsers = parsers
        self._by_format: dict[TextFormat, Frontend] = {}
        self._latest: Frontend | None = None
        self._one_at_a_time = asyncio.Lock()

    async def learn(self, worker: RemoteWorker, greeting: Greeting) -> None:
        """Makes sure that there is a front end for a decode worker, before that is used."""
        async with self._one_at_a_time:
            if greeting.text_format not in self._by_format:
                text = await self._registry.text_files(worker)
                if digest(text) != greeting.text_format.text:
                    raise UnusableWorker("it has restarted")
                self._by_format[greeting.text_format] = await self._build(greeting, text)
        asyncio.get_running_loop().call_later(_RETIRE_AFTER_S, self._retire_unused)

    def choose(self) -> Frontend:
        """The front end of the least loaded decode worker. Its request goes to a worker of the same text format."""
        if workers := self._registry.usable(Mode.DECODE):
            chosen = (
                cheapest(workers, None, [w for w in workers if w.is_full]) if len(self._by_format) > 1 else workers[0]
            )
            greeting = next(worker.greeting for worker in workers if worker.text_format == chosen.text_format)
            assert greeting is not None
            self._latest = self._by_format[greeting.text_format]
            parsers = {flag: getattr(self._latest.card, flag) for flag in ("tool_call_parser", "reasoning_parser")}
            self._latest.card = replace(greeting.card, **parsers)
        assert self._latest is not None
        return self._latest

    def close(self) -> None:
        for frontend in self._by_format.values():
            frontend.close_subprocesses()
        if self._first is not None:
            self._first.close()

    async def _build(self, greeting: Greeting, text: TextFiles) -> Frontend:
        with self._blaming_flags():
            card = with_parsers(replace(greeting.card, **self._parsers), text)
        if self._first is not None:  # loading a tokenizer takes a while, and streams are running
            return await asyncio.to_thread(
                self._first.for_model, self._router.for_format(greeting.text_format), card, text
            )
        metrics = Metrics(card.served_model_name, Mode.GATEWAY, self._router)
        self._router.on_resume = metrics.series("baton:resumed_streams_total").inc
        self._router.on_local_prefill = metrics.series("baton:local_prefills_total").inc
        self._router.on_migration.update(
            {cause: metrics.series("baton:migrations_total", cause=cause).inc for cause in MigrationCause}
        )
        self._registry.on_role_change = metrics.series("baton:role_changes_total").inc
        metrics.add_gauges(self._count_workers)
        options = FrontendOptions(Mode.GATEWAY, check_workers=self._router.check_room, choose=self.choose)
        with self._blaming_flags():
            observer = Observer(metrics, self._observing)
        self._first = self._latest = Frontend(
            self._router.for_format(greeting.text_format), card, text, observer, options
        )
        return self._first

    def _count_workers(self) -> Iterator[tuple[Labels, Table]]:
        counts = Counter((worker.role, worker.state) for worker in self._registry.workers.values())
        for role, state in product((Mode.PREFILL, Mode.DECODE), WorkerState):
            yield {"role": role, "state": state}, {"baton:workers": ("The gateway's workers", counts[role, state])}

    @contextmanager
    def _blaming_flags(self) -> Iterator[None]:
        try:
            yield
        except StartupError as error:
            self.flag_error = error
            raise

    def _retire_unused(self) -> None:
        in_use = {worker.text_format for worker in self._registry.workers.values()}
        if not self._one_at_a_time.locked():
            for unused in [
                form for form, own in self._by_format.items() if form not in in_use and own is not self._latest
            ]:
                self._by_format.pop(unused).close_subprocesses()

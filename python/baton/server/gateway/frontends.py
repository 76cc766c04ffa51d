"""The gateway's front ends: one for each model, and each way in which its workers render requests and parse replies."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from msgspec.structs import replace

from baton.server.frontend import Frontend, FrontendOptions
from baton.server.gateway.fleet_metrics import fleet_series
from baton.server.gateway.placement import cheapest
from baton.server.gateway.registry import WorkerRegistry, for_decode
from baton.server.gateway.remote import RemoteWorker, UnusableWorker
from baton.server.gateway.router import Router
from baton.server.group import FrontEndGroup
from baton.server.observe.metrics import Metrics
from baton.server.observe.observer import Observer, ObserverOptions
from baton.server.observe.record import clipped
from baton.server.relay import Greeting, TextFormat, digest
from baton.server.text.defaults import with_parsers
from baton.utils.errors import RequestError, StartupError
from baton.utils.modes import Mode

_RETIRE_AFTER_S = 120  # a request that is still being checked may need the subprocesses of an unused front end
_UNNAMED = (None, "", "default")  # the last is what SGLang's clients send for no name


class Frontends:
    """The gateway's front ends, by model and text format.

    Tokenizers and chat templates come from the decode workers, so the gateway's host needs no model files.
    """

    def __init__(
        self,
        registry: WorkerRegistry,
        router: Router,
        observing: ObserverOptions,
        parsers: dict[str, str],
        checks_names: bool,
        group: FrontEndGroup,
    ) -> None:
        """`parsers` replace those of the workers' cards. With `checks_names`, no model serves another name."""
        self.flag_error: StartupError | None = None  # in the gateway's own flags
        self._root: Frontend | None = None
        self._registry = registry
        self._router = router
        self._observing = observing
        self._parsers = parsers
        self._checks_names = checks_names
        self._group = group
        self._order: dict[str, None] = {}  # every model so far
        self._asked_for: set[str] = set()  # the listed models that requests have named
        self._distinct: set[str] = set()  # those that were named side by side, and so are no versions of one model
        self._observers: dict[str, Observer] = {}  # by model, in the order in which they appeared
        self._by_format: dict[tuple[str, TextFormat], Frontend] = {}
        self._latest: dict[str, Frontend] = {}  # by model; it answers for one whose workers are all down
        self._one_at_a_time = asyncio.Lock()

    @property
    def root(self) -> Frontend:
        """The front end over all workers. The others share its queue and its drain, and it renders their metrics."""
        assert self._root is not None
        return self._root

    async def learn(self, worker: RemoteWorker, greeting: Greeting) -> None:
        """Makes sure that there is a front end for a decode worker, before that is used."""
        async with self._one_at_a_time:
            if (key := (greeting.card.served_model_name, greeting.text_format)) not in self._by_format:
                self._by_format[key] = await self._build(worker, greeting)
            self._latest.setdefault(key[0], self._by_format[key])
        asyncio.get_running_loop().call_later(_RETIRE_AFTER_S, self._retire_unused)

    def for_each_model(self) -> list[Frontend]:
        return [self._choose(self._registry.usable(Mode.DECODE, name), name) for name in self._names()]

    def _names(self) -> list[str]:
        """The listed models; or the last one, once no worker is left. A rollout does not change their order."""
        listed = (w.model for w in self._registry.workers.values() if w.can_decode and w.model in self._latest)
        self._order |= (present := dict.fromkeys(listed))
        return [name for name in self._order if name in present] or list(self._latest)[-1:]

    def choose(self, name: object = None) -> Frontend:
        """The front end of the model's least loaded decode worker. Its request goes to one of the same text format."""
        names = self._names()
        if isinstance(name, str) and name in names:
            workers = self._registry.usable(Mode.DECODE, name)
            self._asked_for = self._asked_for.intersection(names) | {name}
            if len(self._asked_for) > 1:
                self._distinct |= self._asked_for
        else:
            workers, name = self._for_other_name(name, names), names[0]
        return self._choose(workers, name)

    def _choose(self, workers: list[RemoteWorker], name: str) -> Frontend:
        if not workers:
            return self._latest[name]
        chosen = cheapest(workers, None, [w for w in workers if w.is_full]) if len(self._by_format) > 1 else workers[0]
        greeting = next(w.greeting for w in workers if (w.model, w.text_format) == (chosen.model, chosen.text_format))
        assert greeting is not None
        frontend = self._latest[chosen.model] = self._by_format[chosen.model, greeting.text_format]
        parsers = {flag: getattr(frontend.card, flag) for flag in ("tool_call_parser", "reasoning_parser")}
        frontend.card = replace(greeting.card, **parsers)
        return frontend

    def close(self) -> None:
        for frontend in self._by_format.values():
            frontend.close_subprocesses()
        for observer in self._observers.values():
            observer.close()

    def _for_other_name(self, name: object, names: list[str]) -> list[RemoteWorker]:
        """The workers for a request that names no listed model. Two names for the same weights are one model."""
        up = [worker for worker in self._registry.up() if worker.can_decode]
        known = (
            [w for w in self._registry.workers.values() if w.model in names and w.can_decode] if self._distinct else up
        )
        is_one_model = len({w.model for w in known}) < 2 or len({w.version.key for w in known}) == 1
        if isinstance(name, str) and name in self._distinct:
            raise RequestError(f"The model {name!r} has no decode worker now.", status=503, param="model")
        if is_one_model and (name in _UNNAMED or not self._checks_names):
            return for_decode(up)
        if name in _UNNAMED:
            return next(filter(None, (self._registry.usable(Mode.DECODE, model) for model in names)), [])
        message = f"The model {clipped(str(name))!r} is not served here; the models are {', '.join(map(repr, names))}."
        raise RequestError(message, status=404, param="model", code="model_not_found")

    async def _build(self, worker: RemoteWorker, greeting: Greeting) -> Frontend:
        text, name = await self._registry.text_files(worker), greeting.card.served_model_name
        if digest(text) != greeting.text_format.text:
            raise UnusableWorker("it has restarted")
        with self._blaming_flags():
            card, observer = with_parsers(replace(greeting.card, **self._parsers), text), self._observer(name)
        if self._root is None:
            everyone = self._router.view(None, greeting.text_format)
            frontend = Frontend(
                everyone, card, text, observer, FrontendOptions(Mode.GATEWAY, models=self, group=self._group)
            )
            self._root = frontend.for_workers(everyone, observer, everyone.check_room)
            observer.metrics.add_gauges(partial(fleet_series, self._registry, self._router.balancer, self._observers))
        else:  # loading a tokenizer takes a while, and streams are running
            frontend = await asyncio.to_thread(self._root.with_text, card, text)
        router = self._router.view(name, greeting.text_format)
        return frontend.for_workers(router, observer, router.check_room)

    def _observer(self, name: str) -> Observer:
        if name not in self._observers:
            metrics = Metrics(name, Mode.GATEWAY, self._router.view(name, None))
            self._observers[name] = Observer(metrics, self._observing)
            if self._root is not None:
                self._root.metrics.include(metrics)
        return self._observers[name]

    @contextmanager
    def _blaming_flags(self) -> Iterator[None]:
        try:
            yield
        except StartupError as error:
            self.flag_error = error
            raise

    def _retire_unused(self) -> None:
        if self._one_at_a_time.locked():
            return
        in_use = {(worker.model, worker.text_format) for worker in self._registry.workers.values()}
        self._latest = {name: self._latest[name] for name in self._names()}
        for key, frontend in list(self._by_format.items()):
            if key not in in_use and frontend is not self._latest.get(key[0]):
                self._by_format.pop(key).close_subprocesses()

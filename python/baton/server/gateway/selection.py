"""Which of a gateway's workers may serve a request, by their models, versions and states, and which of those does."""

from collections.abc import Iterable, Sequence

from baton.core.balancing import Placement
from baton.core.messages import Submit
from baton.server.gateway.balancer import Balancer
from baton.server.gateway.placement import Prompt, cheapest, prefill_loads
from baton.server.gateway.registry import WorkerRegistry, for_decode
from baton.server.gateway.remote import RemoteWorker, Version
from baton.server.gateway.routed import RoutedRequest, RoutedSample
from baton.utils.errors import differences
from baton.utils.modes import Mode


class WorkerSelector:
    """Selects the workers of the router's attempts, and the targets of migrations."""

    def __init__(self, registry: WorkerRegistry, balancer: Balancer | None, local_prefill_tokens: int | None) -> None:
        self.is_draining = False  # the gateway is, and so waits for no paused prefill worker
        self._registry = registry
        self._balancer = balancer
        self._local_prefill_tokens = local_prefill_tokens

    def last_resort(
        self, routed: RoutedRequest, state: RoutedSample, refusers: Sequence[RemoteWorker]
    ) -> RemoteWorker | None:
        """A worker that is leaving, for a stream that has just left it, or a request that only it could still read."""
        if state.tokens:
            left = [state.last_resort] if state.last_resort and state.last_resort not in refusers else []
        elif self._registry.usable(Mode.DECODE, routed.model):  # so these have another tokenizer or template
            left = [w for w in self._registry.connected() if w.is_draining and refusers.count(w) < 2]
        else:
            left = []
        return next((w for w in self._suited(routed, state.version, left) if w in self._registry.connected()), None)

    def balance(self, routed: RoutedRequest) -> Placement[RemoteWorker] | None:
        """Where the balancer would put a new request, if there is one and any worker is free to take it."""
        if self._balancer is None:
            return None
        prompt, suited = routed.prompt, self._suited(routed, None, self._registry.up())
        if not (free := [worker for worker in suited if not (worker.is_paused or worker.is_full)]):
            return None

        def prefills_of(decode: RemoteWorker) -> list[RemoteWorker]:
            prefills = [] if self.is_local(routed.submit, decode, prompt) else self._registry.usable(Mode.PREFILL)
            return [w for w in prefills if not w.is_paused and not self.obstacle(w, decode, len(prompt.tokens))]

        return self._balancer.place(
            routed.submit, prompt, free, prefills_of, lambda some: self._cheapest(some, prompt, ())
        )

    def choose_decode(
        self, routed: RoutedRequest, state: RoutedSample, usable: Sequence[RemoteWorker], prompt: Prompt
    ) -> RemoteWorker:
        """The worker for a sample's reply, where no balancer places it."""
        full = [worker for worker in usable if worker.is_full and not state.tokens]
        foreign = [worker for worker in usable if worker.text_format != routed.text_format]
        return self._cheapest(usable, prompt, [*full, *foreign, *(attempt.decode for attempt in state.failed)])

    def _cheapest(
        self, decodes: Sequence[RemoteWorker], prompt: Prompt, avoided: Sequence[RemoteWorker]
    ) -> RemoteWorker:
        version, prefills = decodes[0].version, self._registry.usable(Mode.PREFILL)
        if not prefills or all(worker.version == version for worker in decodes):
            return cheapest(decodes, prompt, avoided)
        return cheapest(decodes, prompt, avoided, prefill_loads(decodes, prefills).__getitem__)

    def is_local(self, submit: Submit, decode: RemoteWorker, prompt: Prompt) -> bool:
        return decode.is_embedding or submit.scores_prompt or len(prompt.tokens) <= (self._local_prefill_tokens or 0)

    def decodes_for(self, routed: RoutedRequest, version: Version | None) -> list[RemoteWorker]:
        """The workers that may write a request's reply: the rest of it, if some `version` has written its start."""
        suited = self._suited(routed, version, self._registry.up())
        return for_decode([worker for worker in suited if routed.model in (None, worker.model)] or suited)

    def _suited(
        self, routed: RoutedRequest, version: Version | None, workers: Iterable[RemoteWorker]
    ) -> list[RemoteWorker]:
        """A request that has been sent once may change its template and its model's name, if the version stays."""
        is_free, length = version is None, len(routed.submit.prompt)
        version = version or (routed.last_decode.version if routed.last_decode else None)
        return [
            worker
            for worker in workers
            if (is_free and worker.text_format == routed.text_format and routed.model in (None, worker.model))
            or worker.version == version
            if worker.can_decode and worker.fits(length, routed.submit.params.max_new_tokens)
        ]

    def obstacle(self, prefill: RemoteWorker, decode: RemoteWorker, tokens: int) -> str | None:
        """Why a prefill worker cannot hand a prompt off to a decode worker, or None."""
        assert prefill.greeting is not None
        if prefill is decode:
            return "writes the reply itself"
        if prefill.fingerprint != decode.fingerprint:
            return f"runs another model: {differences(decode.fingerprint, prefill.fingerprint)}"
        if prefill.weights != decode.weights:
            return f"has other weights: {prefill.weights}"
        if not self._registry.may_pair(prefill, decode):
            return "serves another model"
        if prefill.is_paused and self.is_draining:
            return "is paused"
        limit = prefill.greeting.card.context_length
        return None if prefill.fits(tokens) else f"takes {limit} at most, not {tokens} tokens"

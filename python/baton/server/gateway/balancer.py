"""The gateway's balancer: it applies the policy of `core/balancing.py` to the workers in its registry.

Every gateway places its own requests, but only one changes a pool's roles. Each claims its workers every second, and a
worker names the smallest claimant that it has heard from lately. So the lead passes on when a gateway is lost.
"""

import asyncio
import logging
import math
import secrets
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from baton.core.balancing import (
    Admission,
    Demand,
    Estimator,
    Option,
    Placement,
    RolePolicy,
    Work,
    place,
    smoothed,
)
from baton.core.config import Targets
from baton.core.messages import Submit
from baton.server.gateway.placement import Prompt
from baton.server.gateway.registry import WorkerRegistry
from baton.server.gateway.remote import RemoteWorker
from baton.utils.errors import Overloaded
from baton.utils.modes import Mode

logger = logging.getLogger(__name__)

PERIOD_S = 1.0
_AFTER_REFUSED_SWITCH_S = 60.0
_LONGEST_RETRY_S = 30


@dataclass
class _Traffic:
    """This gateway's requests for one model: how they are admitted, and the recent rates of that."""

    admission: Admission
    counts: Counter[bool] = field(default_factory=Counter)  # since the last tick, by whether they were admitted
    admitted_per_s: float = 0.0
    refused_per_s: float = 0.0

    @property
    def admitted_share(self) -> float:
        # Less than one refusal in a while says nothing of the load.
        return self.admitted_per_s / (self.admitted_per_s + self.refused_per_s) if self.refused_per_s > 0.1 else 1.0

    def measure(self, elapsed_s: float) -> None:
        self.admitted_per_s = smoothed(self.admitted_per_s, self.counts[True] / elapsed_s, elapsed_s)
        self.refused_per_s = smoothed(self.refused_per_s, self.counts[False] / elapsed_s, elapsed_s)
        self.counts.clear()


class Balancer:
    """Places new requests by their predicted latencies, and lets roles follow the load."""

    def __init__(self, registry: WorkerRegistry, targets: Targets) -> None:
        self.targets = targets
        self._registry = registry
        self._id = 1 + secrets.randbits(62)
        self._estimators: dict[RemoteWorker, Estimator] = {}
        self._policies: dict[object, RolePolicy] = {}  # by model and version
        self._traffic: defaultdict[str, _Traffic] = defaultdict(lambda: _Traffic(Admission(targets.ttft_s)))
        self._kept_until_s: dict[RemoteWorker, float] = {}  # the roles of those that have refused a switch
        self._ticked_s = registry.clock()

    def place(
        self,
        submit: Submit,
        prompt: Prompt,
        candidates: Sequence[RemoteWorker],
        prefills_of: Callable[[RemoteWorker], Sequence[RemoteWorker]],
        prefer: Callable[[Sequence[RemoteWorker]], RemoteWorker],
    ) -> Placement[RemoteWorker]:
        """Places a request, and counts it there. Placing the same prompt again replaces that."""
        key, length, now_s = id(prompt.tokens), len(prompt.tokens), self._registry.clock()
        options, weights = {}, {worker.weights for worker in candidates}
        for worker in (worker for worker in self._registry.up() if worker.weights in weights):
            estimator, cached = self._estimator(worker), prompt.cached_on(worker, or_coming=True)
            estimator.forget(key)
            options[worker] = Option(estimator, length - cached, estimator.cost(cached, length))
        placement = place(options, self.targets, candidates, prefills_of, prefer)
        reply = Work(0.0, options[placement.decode].tokens, submit.n, submit.params.max_new_tokens)
        if placement.prefill is None:
            reply = reply._replace(cost=options[placement.decode].cost)
        else:
            options[placement.prefill].estimator.expect(key, Work(options[placement.prefill].cost), now_s)
        options[placement.decode].estimator.expect(key, reply, now_s)
        return placement

    def admit(self, prompt: Prompt, placement: Placement[RemoteWorker]) -> None:
        """Raises Overloaded for a request that would be late, which then counts nowhere."""
        traffic = self._traffic[model := placement.decode.model]
        late_s = traffic.admission.late_s(placement)
        traffic.counts[late_s <= 0] += 1
        if late_s <= 0:
            return
        for worker in filter(None, (placement.decode, placement.prefill)):
            self._estimators[worker].forget(id(prompt.tokens))
        self._registry.counts[model].overload_refusals += 1
        raise Overloaded(math.ceil(min(late_s, _LONGEST_RETRY_S)))

    def note_first_token(self, model: str, predicted_s: float, actual_s: float) -> None:
        self._traffic[model].admission.observe(predicted_s, actual_s)

    def needed_workers(self, model: str) -> int:
        demands = [estimator.demand for worker, estimator in self._estimators.items() if worker.model == model]
        if not demands:  # an outage says nothing of the load
            return sum(worker.model == model for worker in self._registry.workers.values())
        return Demand.total(demands).needed_workers(len(demands), self._traffic[model].admitted_share)

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(PERIOD_S)
            for worker, role in self.tick():
                if problem := await self._registry.switch_role(worker, role):
                    logger.error("The worker at %s did not become a %s worker: %s", worker.url, role, problem)
                    self._kept_until_s[worker] = self._registry.clock() + _AFTER_REFUSED_SWITCH_S

    def tick(self) -> list[tuple[RemoteWorker, Mode]]:
        """Measures the load, and returns the changes of role that it asks for."""
        now_s, pools = self._registry.clock(), defaultdict(list)
        self._estimators = {worker: self._estimator(worker) for worker in self._registry.up()}
        self._kept_until_s = {worker: until_s for worker, until_s in self._kept_until_s.items() if until_s > now_s}
        for traffic in self._traffic.values():
            traffic.measure(now_s - self._ticked_s)
        self._ticked_s = now_s
        for worker, estimator in self._estimators.items():
            estimator.measure(now_s)
            worker.claim(self._id)
            pools[worker.model, worker.version.key].append(worker)
        self._policies = {key: self._policies.get(key) or RolePolicy() for key in pools}
        return [change for key, pool in pools.items() for change in self._balance(pool, self._policies[key], now_s)]

    def _balance(
        self, pool: Sequence[RemoteWorker], policy: RolePolicy, now_s: float
    ) -> Iterator[tuple[RemoteWorker, Mode]]:
        speeds = sorted(worker.load.cost_per_s for worker in pool if worker.load.cost_per_s)
        for worker in pool:
            self._estimators[worker].peers_cost_per_s = speeds[len(speeds) // 2] if speeds else 0.0
        prefills = sum(worker.role is Mode.PREFILL for worker in pool)
        step = policy.decide(now_s, prefills, len(pool), Demand.total(self._estimators[w].demand for w in pool))
        leads = all(worker.balancer in (0, self._id) for worker in pool)
        if not step or not leads or any(worker.is_paused or worker.is_embedding for worker in pool):
            return
        role = Mode.PREFILL if step > 0 else Mode.DECODE
        free = (w for w in pool if w.can_switch and w.role is not role and w not in self._kept_until_s)
        # The one with the least to finish in its old role, or to move away.
        if chosen := min(free, key=lambda w: w.load.used_tokens + w.load.waiting_tokens, default=None):
            yield chosen, role

    def _estimator(self, worker: RemoteWorker) -> Estimator:
        if (estimator := self._estimators.get(worker)) is None:
            estimator = Estimator(self.targets, worker.peering.attention_tokens, worker.load, self._registry.clock())
            self._estimators[worker] = estimator
        estimator.is_prefill = worker.role is Mode.PREFILL
        estimator.update(worker.load, worker.reported_s)
        return estimator

"""Plays a gateway with --balance-roles: the real policy places requests and changes roles, from the nodes' loads."""

from baton.core.balancing import Demand, Estimator, Option, RolePolicy, Work, place
from baton.core.config import Targets
from baton.core.messages import total

_PERIOD = 2


class Balancing:
    def __init__(self, world, rng):
        self.targets = Targets(rng.choice([5, 20, 80]), rng.choice([1, 3, 8]))
        self._world = world
        self._estimators = {}
        self._policy = RolePolicy()
        world.clock.after(_PERIOD, self._tick)

    def place(self, submit):
        """Returns the nodes that write the reply and compute the prompt, of which either may be None."""
        estimators, length = self._update(), len(submit.prompt)
        candidates = [node for node in estimators if node.config.context_length >= self._world.scenario.context_length]
        if not candidates:
            return None, None
        options = {node: Option(estimator, length, estimator.cost(0, length)) for node, estimator in estimators.items()}
        reply = Work(0, length, submit.n, submit.params.max_new_tokens)

        def prefills_of(decoder):
            return [node for node in estimators if node.is_prefill and node is not decoder]

        placement = place(options, self.targets, candidates, prefills_of, self._world.rng.choice)
        assert min(placement.first_token_s, placement.own_s) >= 0, "a prediction is negative, or NaN"
        estimators[placement.decode].expect(next(self._world.numbers), reply, self._world.clock.now)
        if placement.is_spill:
            self._world.seen[f"spill to {'prefill' if placement.decode.is_prefill else 'decode'}"] += 1
        return placement.decode, placement.prefill

    def _update(self):
        now, before = self._world.clock.now, self._estimators
        self._estimators = {}
        for node in (node for node in self._world.nodes if node.is_alive):
            load = total(node.loads())
            estimator = before.get(node) or Estimator(self.targets, node.config.attention_tokens, load, now)
            estimator.is_prefill = node.is_prefill
            estimator.update(load, now)
            self._estimators[node] = estimator
        return self._estimators

    def _tick(self):
        now, estimators = self._world.clock.now, self._update()
        for estimator in estimators.values():
            estimator.measure(now)
        demand = Demand.total(estimator.demand for estimator in estimators.values())
        assert min(demand) >= 0 and demand.needed_workers(len(estimators), 1) >= 1
        prefills = sum(node.is_prefill for node in estimators)
        if estimators and (step := self._policy.decide(now, prefills, len(estimators), demand)):
            assert 0 <= prefills + step < len(estimators), "the policy leaves no decode worker"
            node = next(node for node in estimators if node.is_prefill == (step < 0))
            self._world.seen[f"the policy wants {'more' if step > 0 else 'less'} prefill"] += 1
            if not node.is_frozen:
                node.switch_role()
        self._world.clock.after(_PERIOD, self._tick)

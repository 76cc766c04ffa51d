"""One replay of a workload on a simulated fleet, and the search for the highest rate at which 95% meet both targets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from baton.core.config import Targets
from baton.core.messages import FinishReason, Output, SamplingParams, Submit
from baton.utils.errors import RequestError
from baton.utils.modes import Mode
from benchmark.balance import cost_model
from benchmark.balance.workloads import Workload
from benchmark.common.fleet import Fleet

ATTAINMENT = 0.95
RATE_STEP = 1.03  # between the rates that are tried
_SAMPLE_S = 2.0


class Setup(NamedTuple):
    """One way to run the workers."""

    prefills: int = 0  # at the start
    balances: bool = False
    refuses: bool = False
    mixed_chunk_tokens: int | None = None  # of unified workers


@dataclass
class Outcome:
    """What became of a workload's requests."""

    met: int = 0
    late: int = 0  # they missed the target for the first token
    slow: int = 0  # they met that, and missed the other
    refused: int = 0
    spilled: int = 0
    role_changes: int = 0
    prefills: list[tuple[float, int]] = field(default_factory=list)  # the prefill workers over time

    @property
    def missed(self) -> int:
        return self.late + self.slow + self.refused


class Experiment:
    """One workload on one size of fleet."""

    def __init__(self, workload: Workload, workers: int, scale: int) -> None:
        self.workload, self.workers = workload, workers
        self._model = cost_model.Model(scale)
        self._allowed = (1 - ATTAINMENT) * len(workload.requests)
        self._outcomes: dict[tuple[Setup, int], Outcome] = {}

    def replay(self, setup: Setup, per_s: float, gives_up: bool = False) -> Outcome:
        requests, arrivals_s, scale = self.workload.requests, self.workload.arrivals_s(per_s), self._model.scale
        targets = Targets(self.workload.targets.ttft_s, self.workload.targets.tpot_s * scale)
        others = Mode.UNIFIED if setup.mixed_chunk_tokens else Mode.DECODE
        modes = [Mode.PREFILL if number < setup.prefills else others for number in range(self.workers)]
        config = self._model.config(setup.mixed_chunk_tokens)
        fleet = Fleet(self._model.hardware(), config, modes, True, targets if setup.balances else None)
        outcome, first_token_s = Outcome(), dict[int, float]()

        def note(output: Output) -> None:
            if output.report is not None:
                first_token_s[output.id] = fleet.now_s
                outcome.late += fleet.now_s - arrivals_s[output.id] > targets.ttft_s
            if output.finish is not None:
                assert output.finish.reason is FinishReason.LENGTH, output.finish
                if (first_s := first_token_s[output.id]) - arrivals_s[output.id] <= targets.ttft_s:
                    is_slow = fleet.now_s - first_s > targets.tpot_s * (requests[output.id].output_tokens - 1)
                    outcome.slow += is_slow
                    outcome.met += not is_slow

        def send(id: int) -> None:
            if id + 1 < len(requests):
                fleet.at(arrivals_s[id + 1], partial(send, id + 1))
            submit = Submit(id, requests[id].prompt(config.vocab_size), SamplingParams(requests[id].output_tokens))
            try:
                fleet.router.check_room(submit if setup.refuses else None)
            except RequestError:
                outcome.refused += 1
            else:
                fleet.router.open(submit, note)

        def sample() -> None:
            if fleet.now_s <= arrivals_s[-1]:
                outcome.prefills.append((fleet.now_s, sum(worker.mode is Mode.PREFILL for worker in fleet.workers)))

        fleet.at(0, partial(send, 0))
        fleet.every(_SAMPLE_S, sample)
        fleet.run(lambda: gives_up and outcome.missed > self._allowed)
        assert outcome.missed > self._allowed or outcome.met + outcome.missed == len(requests), "a request has hung"
        outcome.spilled = fleet.registry.counts[""].spilled_prompts
        outcome.role_changes = sum(worker.remote.role_changes for worker in fleet.workers)
        return outcome

    def best(self, setups: Sequence[Setup], first: int, guess_per_s: float) -> tuple[Setup, float, Outcome]:
        """The best of setups that differ in one number, and its highest rate. It climbs from `setups[first]`."""
        best, step = first, self._highest_step(setups[first], round(math.log(guess_per_s, RATE_STEP)))
        for direction in (1, -1):
            index, worse = best + direction, 0
            while 0 <= index < len(setups) and worse < 2:  # a neighbor may tie
                if self._meets(setups[index], step + 1):
                    best, step, worse = index, self._highest_step(setups[index], step + 1), 0
                else:
                    worse += 1
                index += direction
        return setups[best], RATE_STEP**step, self._outcomes[setups[best], step]

    def ideal(self) -> tuple[int, float]:
        """The split and the rate if nothing ever waited, every step were full, and no prefix were cached."""
        scale, prefill_s, decode_s = self._model.scale, 0.0, 0.0
        for request in self.workload.requests:
            prompt, reply = request.input_tokens * scale, request.output_tokens * scale
            prefill_s += prompt * (cost_model.TOKEN_S + prompt / 2 * cost_model.PAIR_S)
            context_token_s = cost_model.CONTEXT_TOKEN_S + cost_model.STEP_S / cost_model.POOL_TOKENS
            decode_s += reply * (cost_model.TOKEN_S + (prompt + reply / 2) * context_token_s)
        prefills = min(max(1, round(self.workers * prefill_s / (prefill_s + decode_s))), self.workers - 1)
        return prefills, self.workers * len(self.workload.requests) / (prefill_s + decode_s)

    def _highest_step(self, setup: Setup, guess: int) -> int:
        """A rate that passes, next to one that fails. It is far below any other if none near the guess passes."""
        low = high = guess
        stride = 2
        if self._meets(setup, guess):
            while self._meets(setup, high := low + stride) and stride < 64:
                low, stride = high, 2 * stride
        else:
            while not self._meets(setup, low := high - stride) and stride < 64:
                high, stride = low, 2 * stride
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if self._meets(setup, middle) else (low, middle)
        return low

    def _meets(self, setup: Setup, step: int) -> bool:
        if (setup, step) not in self._outcomes:
            self._outcomes[setup, step] = self.replay(setup, RATE_STEP**step, gives_up=True)
        return self._outcomes[setup, step].missed <= self._allowed

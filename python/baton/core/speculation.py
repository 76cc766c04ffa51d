"""Adaptive speculation: how many drafts a step should propose.

It goes by the clock, and so needs no model of the hardware.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

from baton.core.config import SpeculativeConfig
from baton.core.plan import Plan, Span, StepResult

_TRIAL_SHARE = 0.02  # of all time may be lost in trying a worse choice
_TRIAL_STEPS = 5
_FIRST_TRIAL_STEPS = 2  # what it is guessed to lose
_HOPELESS = 0.5  # a trial ends early if it loses this much of a step in one
_MIN_STEPS_BETWEEN_TRIALS = 8
_TIME_MEMORY, _ACCEPTANCE_MEMORY = 0.7, 0.97  # what a step keeps of the averages before it


class DraftPolicy:
    """Chooses the number of drafts with the most tokens a second at this batch size, and at times tries another."""

    def __init__(self, drafting: SpeculativeConfig) -> None:
        self._drafting = drafting
        self._choice = drafting.max_drafts
        # For each size of batch, how long a step takes with each number of drafts; the stalest comes first.
        self._times: defaultdict[int, dict[int, float]] = defaultdict(dict)
        self._accepted, self._judged = 0.5, 1.0
        self._trial: int | None = None
        self._proposed = 0  # in the latest step
        self._steps = 0  # since a trial began or ended
        self._debt_s = 0.0
        self._catch_up_s = 0.0  # what a step that drafts has lately spent on prompts that came without its cache

    def choose(self, decoding: int) -> int:
        if self._trial is not None:
            return self._trial
        if decoding and (times := self._times[_size(decoding)]):
            self._choice = self._best(times)
        return self._choice

    def observe(self, plans: Sequence[Plan], results: Sequence[StepResult], duration_s: float) -> None:
        """Takes one step of the DP ranks that run together."""
        if not self._drafting.adapts:
            return
        spans = [span for plan in plans for span in plan.spans]
        gained = [len(tokens) for result in results for tokens in result.tokens]
        if any(span.drafts for span in spans):
            verified = zip(gained, (span.drafts for span in spans if span.samples), strict=True)
            self._accepted = _ACCEPTANCE_MEMORY * self._accepted + sum(gained) - len(gained)
            self._judged = _ACCEPTANCE_MEMORY * self._judged + sum(map(min, verified))
        self._steps += 1
        if duration_s and all(span.uses_decode_kernels and span.samples for span in spans):
            drafts, times = plans[0].proposes, self._times[_size(max(len(plan.spans) for plan in plans))]
            self._time(times, drafts, spans, duration_s)
            if times:
                self._account(times, drafts, duration_s, sum(gained) / len(gained))
        self._proposed = plans[0].proposes
        if self._trial is not None and self._steps > _TRIAL_STEPS:  # even if prompts have left nothing to time
            self._trial, self._steps = None, 0

    def _time(self, times: dict[int, float], drafts: int, spans: Sequence[Span], duration_s: float) -> None:
        if not times:  # a first trial at this size is paid for in advance, as the load may not last
            self._debt_s = max(self._debt_s, _FIRST_TRIAL_STEPS * duration_s)
        self._catch_up_s *= _ACCEPTANCE_MEMORY
        if any(span.redraft for span in spans):
            if self._trial is None:
                self._catch_up_s += (1 - _ACCEPTANCE_MEMORY) * max(0.0, duration_s - times.get(drafts, duration_s))
        # A step verifies what the one before it has proposed, so the first after a change is no measure of either.
        elif (self._proposed if self._drafting.cuts_drafts else max(span.drafts for span in spans)) == drafts:
            times[drafts] = _TIME_MEMORY * times.pop(drafts, duration_s) + (1 - _TIME_MEMORY) * duration_s

    def _account(self, times: dict[int, float], drafts: int, duration_s: float, tokens: float) -> None:
        best = self._best(times)
        lost_s = 0.0 if drafts == best else duration_s - tokens * times[best] / self._expected_tokens(best)
        self._debt_s = max(0.0, self._debt_s + lost_s - _TRIAL_SHARE * duration_s)
        if self._trial is not None:
            is_hopeless = drafts == self._trial and lost_s > _HOPELESS * times[best]
            if is_hopeless and self._steps > 1:
                self._trial, self._steps = None, 0
        elif 0 not in times:
            self._trial, self._steps = 0, 0  # all else is judged against not drafting
        elif not self._debt_s and self._steps >= _MIN_STEPS_BETWEEN_TRIALS:
            stride = max(1, best // 3)
            others = sorted({0, max(0, best - stride), min(self._drafting.max_drafts, best + stride)} - {best})
            self._trial, self._steps = min(others, key=lambda n: list(times).index(n) if n in times else -1), 0

    def _best(self, times: dict[int, float]) -> int:
        return max(
            times, key=lambda drafts: self._expected_tokens(drafts) / (times[drafts] + self._catch_up_s * bool(drafts))
        )

    def _expected_tokens(self, drafts: int) -> float:
        return sum((self._accepted / self._judged) ** depth for depth in range(drafts + 1))


def _size(decoding: int) -> int:
    return round(2 * math.log2(decoding))

"""A worker's measurements of its own steps. They size the prompt chunks that run beside streams with a target for the
time between tokens, and tell a gateway what more work would cost.

A step's time is taken to be that of its decoding plus that of its prompts. To tell the two apart, a worker that mixes
them leaves the prompts out of one step in `_PROBE_STEPS`.
"""

_PROBE_STEPS = 12
_AIM = 0.95  # of the target, for a step with prompts
_MIN_SLACK = 0.25  # of a step's decoding: prompts go on even if that alone misses the target
_FIRST_BUDGET = 64  # until a chunk has been timed
_LONG_CHUNK = 256  # a shorter one is mostly the fixed cost of its step
_KEPT = 0.8  # of the earlier steps' weight, at each new one


def prompt_slack_s(gap_s: float, tpot_s: float) -> float:
    """The time that prompts may take between two tokens of a stream, if decoding alone takes `gap_s`."""
    return max(_AIM * tpot_s - gap_s, _MIN_SLACK * gap_s)


class StepTimes:
    """Running means and totals of the steps of one group of DP ranks. Costs are those of `prefill_cost`."""

    def __init__(self) -> None:
        self.prefill_busy_s = self.decode_busy_s = 0.0
        self.gap_s = 0.0  # between a stream's tokens, in steps without prompts
        self.least_gap_s = 0.0
        self._decode_step_s = 0.0
        self._cost = self._cost_s = 0.0
        self._steps_to_probe = 0

    @property
    def cost_per_s(self) -> float:
        """The speed of prefill, or 0 while it is unknown."""
        return self._cost / self._cost_s if self._cost_s else 0.0

    def prompt_budget(self, tpot_s: float) -> float:
        """The prefill cost that the next step may take on beside streams that have this target."""
        if self._steps_to_probe <= 0:
            return 0.0
        if not (self._cost_s and self.gap_s):
            return _FIRST_BUDGET
        return prompt_slack_s(self.gap_s, tpot_s) * self._decode_step_s / self.gap_s * self.cost_per_s

    def note_plan(self, has_prompts: bool) -> None:
        self._steps_to_probe = self._steps_to_probe - 1 if has_prompts else _PROBE_STEPS

    def observe_decode(self, seconds: float, tokens_per_step: float) -> None:
        """`tokens_per_step` is for one stream: more than one with drafts, and less in a pipeline."""
        self.decode_busy_s += seconds
        self._decode_step_s = _mean(self._decode_step_s, seconds)
        self.gap_s = _mean(self.gap_s, seconds / tokens_per_step)
        self.least_gap_s = min(self.least_gap_s or self.gap_s, self.gap_s)

    def observe_prefill(self, seconds: float, cost: float, budget: float, has_streams: bool) -> None:
        decode_s = min(seconds, self._decode_step_s) * has_streams
        self.decode_busy_s += decode_s
        self.prefill_busy_s += seconds - decode_s
        if cost >= min(_LONG_CHUNK, 0.9 * budget):
            # A step that noise has made faster than its decoding must not make prompts look free.
            prompts_s = max(seconds - decode_s, 0.1 * seconds)
            self._cost, self._cost_s = _KEPT * self._cost + cost, _KEPT * self._cost_s + prompts_s


def _mean(before: float, newest: float) -> float:
    return _KEPT * before + (1 - _KEPT) * newest if before else newest

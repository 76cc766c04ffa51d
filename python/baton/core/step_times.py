"""A worker's measurements of its own steps, by which it keeps its streams' target for the time between tokens.

They limit how many streams it runs and the prompt chunks beside them, and tell a gateway what more work would cost.
A step's time is taken to be that of its decoding plus that of its prompts. To tell the two apart, a worker that mixes
them leaves the prompts out of one step in `_PROBE_STEPS`.
"""

_PROBE_STEPS = 12
_AIM, _DECODE_AIM = 0.95, 0.88  # of the target: for a step with prompts, and for its decoding alone
_MIN_SLACK = 0.1  # of a step's decoding: prompts go on even if that alone misses the target
_ABOVE_LONE = 1.5  # a target below this many times a lone stream's gap cannot be kept, and is raised
_SPARE_STREAMS = 8  # that may join few, whose steps tell little of what more would cost
_FIRST_BUDGET = 64  # until a chunk has been timed
_MIN_BUDGET = 32  # a smaller chunk would be all overhead, so steps without any save up for one of this size
_OUTLIER = 3  # a step counts as at most this many times slower than those before it
_LONG_CHUNK = 256  # a shorter one is mostly the fixed cost of its step
_KEPT = 0.8  # of the earlier steps' weight, at each new one


def prompt_slack_s(gap_s: float, least_gap_s: float, tpot_s: float) -> float:
    """The time that prompts may take between two tokens of a stream, if decoding alone takes `gap_s`."""
    return max(_AIM * max(tpot_s, _ABOVE_LONE * least_gap_s) - gap_s, _MIN_SLACK * gap_s)


class StepTimes:
    """Running means and totals of the steps of one group of DP ranks. Costs are those of `prefill_cost`."""

    def __init__(self) -> None:
        self.prefill_busy_s = self.decode_busy_s = 0.0
        self.gap_s = 0.0  # between a stream's tokens, in steps without prompts
        self.least_gap_s = 0.0  # that of the latest lone stream, or the least since
        self._decode_step_s = self._streams = 0.0
        self._cost = self._cost_s = 0.0
        self._steps_to_probe = self._plain_steps = 0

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
        budget = (
            prompt_slack_s(self.gap_s, self.least_gap_s, tpot_s) * self._decode_step_s / self.gap_s * self.cost_per_s
        )
        if budget >= _MIN_BUDGET:
            return budget
        saved = budget * (1 + self._plain_steps)
        return min(saved, budget + _MIN_BUDGET) if saved >= _MIN_BUDGET else 0.0

    def max_streams(self, tpot_s: float) -> int:
        """How many streams a step can decode within the target, if each adds as much time as those so far."""
        allowed_s = _DECODE_AIM * max(tpot_s, _ABOVE_LONE * self.least_gap_s) - self.least_gap_s
        usage = max(0.1, (self.gap_s - self.least_gap_s) / allowed_s)
        return max(1, round(self._streams / usage + _SPARE_STREAMS * max(0.0, 1 - usage)))

    def note_plan(self, has_prompts: bool) -> None:
        self._steps_to_probe = self._steps_to_probe - 1 if has_prompts else _PROBE_STEPS
        self._plain_steps = 0 if has_prompts else self._plain_steps + 1

    def observe_decode(self, seconds: float, streams: int, tokens_per_step: float) -> None:
        """`tokens_per_step` is for one stream: more than one with drafts, and less in a pipeline."""
        self.decode_busy_s += seconds
        self._decode_step_s = _mean(self._decode_step_s, seconds)
        self.gap_s = _mean(self.gap_s, seconds / tokens_per_step)
        self._streams = _KEPT * (self._streams or streams) + (1 - _KEPT) * streams
        self.least_gap_s = self.gap_s if streams == 1 else min(self.least_gap_s or self.gap_s, self.gap_s)

    def observe_prefill(self, seconds: float, cost: float, budget: float, has_streams: bool) -> None:
        decode_s = min(seconds, self._decode_step_s) * has_streams
        self.decode_busy_s += decode_s
        self.prefill_busy_s += seconds - decode_s
        if self._cost_s and cost > _OUTLIER * self.cost_per_s * seconds > 0:  # so a stall has spoilt the mean
            self._cost, self._cost_s = cost, seconds
        elif cost >= min(_LONG_CHUNK, 0.9 * budget):
            # A step that noise has made faster than its decoding must not make prompts look free.
            prompts_s = max(seconds - decode_s, 0.1 * seconds)
            if self._cost_s:
                prompts_s = min(prompts_s, _OUTLIER * cost / self.cost_per_s)
            self._cost, self._cost_s = _KEPT * self._cost + cost, _KEPT * self._cost_s + prompts_s


def _mean(before: float, newest: float) -> float:
    return _KEPT * before + (1 - _KEPT) * min(newest, _OUTLIER * before) if before else newest

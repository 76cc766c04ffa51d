"""A DP rank's measurements of its own steps, from which it and its gateways estimate what work will cost."""

_KEPT = 0.9  # of the earlier steps' weight, at each new one
_UNTIMED_S = 1e-3  # for a token, until a step has been timed
_RISE = 1e-4  # at each step, so that one reading that was too short is forgotten


class StepTimes:
    """Running means of the steps with a prompt, and of those without."""

    def __init__(self) -> None:
        self.timed_tokens = self.timed_s = 0.0
        self.prefill_busy_s = 0.0
        self.decode_step_s = self.least_step_s = 0.0

    def observe_prefill(self, tokens: int, seconds: float, has_streams: bool = False) -> None:
        self.timed_tokens, self.timed_s = _KEPT * self.timed_tokens + tokens, _KEPT * self.timed_s + seconds
        self.prefill_busy_s += max(0.0, seconds - self.decode_step_s * has_streams)

    def observe_decode(self, seconds: float) -> None:
        self.decode_step_s = _KEPT * (self.decode_step_s or seconds) + (1 - _KEPT) * seconds
        self.least_step_s = min(self.decode_step_s, self.least_step_s * (1 + _RISE) or seconds)

    def compute_s(self, tokens: int) -> float:
        return tokens * (self.timed_s / self.timed_tokens if self.timed_tokens else _UNTIMED_S)

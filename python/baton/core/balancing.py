"""The policy by which a gateway keeps its latency targets. It does no I/O and reads no clock.

It works on two time scales, from what workers report of their queues and their own measured speed.

- For each request, `place` predicts the time to its first token. It is handed off as usual while that is quick. If not,
  it *spills*: whichever worker can answer it soonest does both phases, in chunks that keep its streams' target. If none
  can meet the target, `Admission` finds the request late, and the gateway refuses it.
- Each second, every worker's `Estimator` measures the *demand* of both phases: how many workers, each kept full, their
  work would take. `RolePolicy` moves a worker when the roles have differed from that ratio for a while.

Spills absorb an error of about a worker in the ratio, which is what lets the roles be slow to change.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from baton.core.config import Targets
from baton.core.cost_model import attention_cost
from baton.core.messages import Load
from baton.core.step_times import prompt_slack_s

W = TypeVar("W", bound=Hashable)

_SMOOTHING_S = 8.0
_REPORT_LAG_S = 0.05  # a report that comes this long after a request was sent counts it
_USABLE_MEMORY = 0.85  # the rest is headroom for growth, and prompts on their way in
_UTILIZATION = 0.8  # at which the needed workers would run
_REPLY_TOKENS = 256  # until one has ended
_ENOUGH_ADMITTED = 0.98

# As shares of the target for the time to first token:
_SPILL_WAIT = 0.15  # a hand-off that waits longer may spill
_LONG_PROMPT_WAIT = 0.3  # allowed to a prompt that takes most of the target, or more, even with no wait
_MIN_MARGIN, _FIRST_MARGIN, _MAX_MARGIN = 0.05, 0.2, 0.5
_MARGIN_STEP = 0.01
_MARGIN_QUANTILE = 0.97

_TOLERANCE = 0.75  # in workers, between the roles and the demand
_MIN_LOAD = 0.1  # of the workers; below it, the ratio is that of a few requests, and roles do not matter
# A move needs this much imbalance beyond the tolerance, in workers times seconds:
_EVIDENCE = 15.0
_TO_GO_ON, _GOING_ON_S = 2.0, 20.0  # this soon after a move in the same direction
_TO_REVERSE, _REVERSING_S = 30.0, 600.0  # and in the other
_BETWEEN_MOVES_S = 2.0


class Demand(NamedTuple):
    """The work of each phase, in workers."""

    prefill: float = 0.0
    decode: float = 0.0

    @classmethod
    def total(cls, parts: Iterable["Demand"]) -> "Demand":
        return cls(*map(sum, zip(*parts, strict=True)))

    def needed_workers(self, workers: int, admitted_share: float) -> int:
        """The workers for all requests, if this is the demand of those that were admitted.

        Workers that refuse many are too few, even if bursts leave them idle in between.
        """
        for_admitted = (self.prefill + self.decode) / _UTILIZATION
        if admitted_share < _ENOUGH_ADMITTED:
            for_admitted = max(for_admitted, workers)
        return max(1, math.ceil(for_admitted / max(admitted_share, 0.1)))


class Work(NamedTuple):
    """What a request gives one worker to do."""

    cost: float = 0.0  # of the prompt that it computes
    tokens: int = 0  # that the replies add to its KV cache at their start
    streams: int = 0
    max_new_tokens: int = 0  # of each


def smoothed(before: float, newest: float, elapsed_s: float) -> float:
    return newest + (before - newest) * math.exp(-elapsed_s / _SMOOTHING_S)


class Estimator:
    """Predicts one worker's latencies, from its latest report and from what has been sent to it since."""

    def __init__(self, targets: Targets, attention_tokens: float, load: Load, now_s: float) -> None:
        self.is_prefill = False
        self.load = load
        self.demand = Demand()
        self.peers_cost_per_s = 0.0  # the median of its pool
        self._targets, self._attention_tokens = targets, attention_tokens
        self._measured, self._measured_s = load, now_s
        self._replies_per_s = self._tokens_per_s = 0.0  # that end, and that are written; the ratio outlasts a lull
        # That of the latest requests, as a geometric mean, since many have no real limit.
        self._max_new_tokens = float(_REPLY_TOKENS)
        self._unreported: dict[Hashable, tuple[float, Work]] = {}  # by request, the oldest first
        self._sent = Work()  # their sum

    def update(self, load: Load, reported_s: float) -> None:
        self.load = load
        while self._unreported:
            request, (sent_s, _) = next(iter(self._unreported.items()))
            if sent_s + _REPORT_LAG_S > reported_s:
                break
            self.forget(request)

    def expect(self, request: Hashable, work: Work, now_s: float) -> None:
        """Counts a request until a report does, so that a burst does not all go to one worker."""
        self.forget(request)
        self._unreported[request] = now_s, work
        if work.streams:
            newest = 2 * max(1, work.max_new_tokens)  # lengths are skewed, so their mean is above the geometric one
            self._max_new_tokens = self._max_new_tokens**0.9 * newest**0.1
        self._sent = Work(
            self._sent.cost + work.cost, self._sent.tokens + work.tokens, self._sent.streams + work.streams
        )

    def forget(self, request: Hashable) -> None:
        if (entry := self._unreported.pop(request, None)) is not None:
            sent, work = self._sent, entry[1]
            self._sent = Work(max(0.0, sent.cost - work.cost), sent.tokens - work.tokens, sent.streams - work.streams)

    def measure(self, now_s: float) -> None:
        """Takes the time since its last call into the demand, and into the mean length of a reply."""
        old, new, elapsed_s = self._measured, self.load, now_s - self._measured_s
        if elapsed_s <= 0 or not new.dp_ranks:
            return
        self._measured, self._measured_s = new, now_s

        def follow(before: float, change: float) -> float:
            return smoothed(before, max(0.0, change) / elapsed_s, elapsed_s)

        self.demand = Demand(
            follow(self.demand.prefill, (new.prefill_busy_s - old.prefill_busy_s) / new.dp_ranks),
            follow(self.demand.decode, (new.decode_busy_s - old.decode_busy_s) / new.dp_ranks * self._efficiency()),
        )
        self._replies_per_s = follow(self._replies_per_s, new.ended_replies - old.ended_replies)
        self._tokens_per_s = follow(self._tokens_per_s, new.reply_tokens - old.reply_tokens)

    def cost(self, cached: int, length: int) -> float:
        return attention_cost(cached, length, self._attention_tokens)

    def own_s(self, cost: float) -> float:
        """How long a prompt takes on one of its DP ranks, with nothing else to do."""
        # One that seems far slower than its peers must still get prompts, or it would never be timed again.
        speed = max(self.load.cost_per_s or self.peers_cost_per_s, self.peers_cost_per_s / 2)
        return cost * self.load.dp_ranks / speed if speed else 0.0

    def paced_s(self, cost: float) -> float:
        """Like `own_s`, but between the tokens of its streams."""
        return self.own_s(cost) * (1 + self._gap_s / self._slack_s)

    def prefill_s(self, cost: float) -> float:
        """When it would have computed a prompt, after those that it has."""
        return self.paced_s(cost + (self.load.backlog + self._sent.cost) / max(1, self.load.dp_ranks))

    def room_s(self, tokens: int) -> float:
        """When it would have a row and memory for one more reply. All its room turns over in the time of a reply."""
        load, streams = self.load, self.load.replies + self._sent.streams + 1
        is_full = load.awaiting_blocks and load.usage > 0.5  # what looks free is then the streams' headroom
        held = (load.total_tokens if is_full else load.used_tokens) + load.waiting_tokens + self._sent.tokens + tokens
        decoding = max(load.total_tokens - load.receiving_tokens, load.total_tokens / 2, 1)
        turnovers = max(0.0, (held - load.total_tokens) / decoding, streams / max(1, load.max_streams) - 1)
        return max(self._reply_s * turnovers, load.room_wait_s / max(1, load.dp_ranks))

    @property
    def _gap_s(self) -> float:
        return self.load.gap_s / self.load.dp_ranks if self.load.gap_s else 0.0

    @property
    def _reply_s(self) -> float:
        """How long a reply takes. The limits of the latest requests tell of short replies before any has ended."""
        load = self.load
        tokens = self._tokens_per_s / self._replies_per_s if self._replies_per_s > 1e-99 else _REPLY_TOKENS
        gap_s = max(load.gap_s, load.least_gap_s) / max(1, load.dp_ranks)
        tokens = min(tokens, self._max_new_tokens)
        if not (load.backlog and load.gap_s):
            return tokens * gap_s
        # Prompts fill the slack of its steps, but only as far as there are any: those it has, and its usual share.
        decoding = max(1 - self.demand.prefill, 1e-3)
        with_prompts_s = self.own_s(load.backlog / max(1, load.dp_ranks)) + tokens * gap_s / decoding
        return min(tokens * (gap_s + self._slack_s), with_prompts_s)

    @property
    def _slack_s(self) -> float:
        return prompt_slack_s(self._gap_s, self.load.least_gap_s / max(1, self.load.dp_ranks), self._targets.tpot_s)

    def _efficiency(self) -> float:
        """Its tokens in a second of decoding, over those that it would make with the largest batch that it can take."""
        load = self.load
        if not load.gap_s:
            return 0.0
        memory = (load.used_tokens - load.receiving_tokens) / (_USABLE_MEMORY * load.total_tokens)
        usage = max(memory, load.running / load.max_streams)
        fixed = min(1.0, load.least_gap_s / load.gap_s)  # the share of a step that a larger batch does not lengthen
        return usage * fixed + 1 - fixed


class Option(NamedTuple):
    """One worker, for one request."""

    estimator: Estimator
    tokens: int  # that it lacks of the prompt
    cost: float  # of computing those


class Placement(NamedTuple, Generic[W]):
    """Where a request goes."""

    decode: W  # it decodes the reply, whatever its role
    prefill: W | None  # None if that worker computes the prompt too
    first_token_s: float  # as predicted
    own_s: float  # what it would take with no other prompt before it
    is_spill: bool = False


class Admission:
    """Says whether a request would be late. It keeps a margin, which it learns from the errors of its predictions."""

    def __init__(self, ttft_s: float) -> None:
        self._ttft_s = ttft_s
        self._margin = _FIRST_MARGIN

    def late_s(self, placement: Placement[W]) -> float:
        allowed_s = max((1 - self._margin) * self._ttft_s, placement.own_s + _LONG_PROMPT_WAIT * self._ttft_s)
        return placement.first_token_s - allowed_s

    def observe(self, predicted_s: float, actual_s: float) -> None:
        """Moves the margin towards a high quantile of the errors."""
        is_beyond = actual_s - predicted_s > self._margin * self._ttft_s
        margin = self._margin + _MARGIN_STEP * (is_beyond - (1 - _MARGIN_QUANTILE))
        self._margin = min(max(margin, _MIN_MARGIN), _MAX_MARGIN)


def place(
    options: Mapping[W, Option],
    targets: Targets,
    candidates: Sequence[W],
    prefills_of: Callable[[W], Sequence[W]],
    prefer: Callable[[Sequence[W]], W],
) -> Placement[W]:
    """Places a request. `candidates` could decode its reply, and `prefer` chooses among decode workers with room."""
    patience_s = _SPILL_WAIT * targets.ttft_s
    prefill_s = {worker: option.estimator.prefill_s(option.cost) for worker, option in options.items()}
    room_s = {w: options[w].estimator.room_s(options[w].tokens) for w in candidates}
    decodes = [worker for worker in candidates if not options[worker].estimator.is_prefill] or candidates
    soonest_s = max(patience_s, min(room_s[worker] for worker in decodes))
    decode = prefer([worker for worker in decodes if room_s[worker] <= soonest_s])
    prefill = min(prefills_of(decode), key=prefill_s.__getitem__, default=None)
    estimator, _, cost = options[decode if prefill is None else prefill]
    if prefill is None:
        usual = Placement(decode, None, room_s[decode] + prefill_s[decode], estimator.paced_s(cost))
    else:
        usual = Placement(decode, prefill, max(room_s[decode], prefill_s[prefill]), estimator.own_s(cost))
    if usual.first_token_s <= usual.own_s + patience_s:
        return usual
    # A prefill worker writes a reply only for lack of room elsewhere, and if few prompts would be slowed by that.
    idle = [w for w in candidates if room_s[decode] > patience_s and options[w].estimator.prefill_s(0) <= patience_s]
    both = min([*decodes, *idle], key=lambda worker: room_s[worker] + prefill_s[worker])
    spill = Placement(both, None, room_s[both] + prefill_s[both], usual.own_s, is_spill=prefill is not None)
    return spill if spill.first_token_s < usual.first_token_s else usual


class RolePolicy:
    """Says when a pool should have one prefill worker more or less.

    It adds up the imbalance over time, so a large one moves workers within seconds, and noise seldom moves any.
    """

    def __init__(self) -> None:
        self._prefills: int | None = None
        self._decided_s = 0.0
        self._moved, self._moved_s = 0, -math.inf  # the latest change, whoever made it
        self._evidence = {1: 0.0, -1: 0.0}

    def decide(self, now_s: float, prefills: int, workers: int, demand: Demand) -> int:
        """Returns 1, -1 or 0. One decode worker always stays, and the last prefill worker may go."""
        elapsed_s = 0.0 if self._prefills is None else now_s - self._decided_s
        if self._prefills is not None and prefills != self._prefills:
            self._moved, self._moved_s = (1 if prefills > self._prefills else -1), now_s
            self._evidence = dict.fromkeys(self._evidence, 0.0)
        self._prefills, self._decided_s = prefills, now_s
        whole, since_s = demand.prefill + demand.decode, now_s - self._moved_s
        # Rounded down a little, since prompts spill more cheaply than replies do.
        ideal = min(workers * demand.prefill / whole - 0.25, workers - 1) if whole >= _MIN_LOAD * workers else prefills
        if prefills == workers:  # perhaps only while an update goes round
            ideal = min(ideal, workers - _TOLERANCE - 0.5)
        for step, before in self._evidence.items():
            evidence = before + (step * (ideal - prefills) - _TOLERANCE) * elapsed_s
            self._evidence[step] = min(max(evidence, 0.0), 2 * _TO_REVERSE)
        if since_s < _BETWEEN_MOVES_S:
            return 0
        return next((step for step, found in self._evidence.items() if found >= self._needed(step, since_s)), 0)

    def _needed(self, step: int, since_s: float) -> float:
        if step == self._moved:
            return _TO_GO_ON if since_s < _GOING_ON_S else _EVIDENCE
        return _TO_REVERSE if since_s < _REVERSING_S else _EVIDENCE

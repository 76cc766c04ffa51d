"""A request as the scheduler tracks it: one sample of one prompt."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum, auto
from operator import attrgetter

from msgspec.structs import replace

from baton.core.config import prefix_of
from baton.core.kv_cache.layout import HOLE
from baton.core.kv_cache.manager import BlockTable
from baton.core.kv_cache.radix_cache import Namespace
from baton.core.messages import Activity, Bootstrap, Hit, Holder, NoPeer, Period, PromptReport, SamplingParams, Source
from baton.core.tokens import Tokens

PRECEDENCE = attrgetter("precedence")


class Status(Enum):
    """Where a request stands. `scheduler.py` has the transitions."""

    NEW = auto()  # not in the scheduler yet: it waits for a peer, or for the sample that computes its prompt
    QUEUED = auto()  # holds nothing
    PREFETCHING = auto()  # holds nothing either, and waits for a prefix that is on its way into the cache
    FETCHING = auto()  # holds blocks for its prompt, which a hand-off fills
    READY = auto()  # holds its prefix, and waits for a row
    RUNNING = auto()
    HELD = auto()  # computed, and kept for a hand-off
    DONE = auto()


NOT_ADMITTED = Status.NEW, Status.QUEUED, Status.PREFETCHING  # they hold no blocks
ADMITTED_WITHOUT_ROW = Status.FETCHING, Status.READY, Status.HELD


class Role(Enum):
    """Where a request's KV cache comes from, and where it goes."""

    LOCAL = auto()
    RECEIVE = auto()  # fetched from a prefill worker
    FALLBACK = auto()  # computed here because that failed
    PRECOPY = auto()  # read from the worker of a stream that is about to move here, and never computed
    SEND = auto()  # computed for a decode worker that wants it, or held for the one that its stream moves to
    OPTIMISTIC = auto()  # computed before any does; it gives way to all others


@dataclass(slots=True, eq=False)
class Request:
    """One sample of one prompt. A client's request with `n` samples is `n` of these, which share its prompt."""

    id: int
    sample: int
    tokens: Tokens  # the prompt, then each committed token
    params: SamplingParams
    salt: str
    table: BlockTable
    role: Role
    arrival: int
    arrived_s: float
    priority: int = 0
    block_tokens: int = 1  # as in the scheduler's settings
    unscored: int | None = None  # where its prompt's logprobs begin, until it has them all
    source: Bootstrap | NoPeer | None = None  # where its cache is to be fetched
    holders: tuple[Holder, ...] = ()
    tpot_s: float = 0.0  # as in `Submit`
    expected_hit: int = 0  # the tokens that a cache had when it arrived
    room: int | None = None  # once it is to be suspended, where its cache will wait

    peer: str = ""  # the link over which it is fetched
    untrusted_peer: tuple[str, int] | None = None  # the address that its cache is from, if that is not trusted
    tail: int = 0  # the end of its prefix that a hand-off leaves out, so that a draft head sees those tokens run here
    status: Status = Status.NEW
    row: int = -1
    computed: int = 0  # tokens whose cache is complete
    scheduled: int = 0  # the same, once the plans in flight are done
    input_length: int = 0  # the tokens that it had when it took its row
    drafts: int = 0  # those that its row holds for its next span, once the plans in flight are done
    draft_tokens: tuple[int, ...] = ()  # the latest that have come back, or a block that is not final yet
    unverified: int = 0  # drafts in flight; `scheduled` counts them as accepted
    passes: int = 0  # in flight, that fill in a block; `scheduled` stays at the block's start until it is final
    # Up to this position its steps differ only in their start, and write these entries. It ends with the page.
    steady_end: int = 0
    steady_pins: tuple[int, ...] = ()
    last_step: int = -1  # the latest that it was planned in
    retractions: int = 0
    failure: str = ""  # why it has ended, if not of itself
    pending_forks: deque["Request"] | None = None  # other samples that wait for this one's prompt
    # What admission found when it last lacked room: the blocks that it needed, and the cache's `shared_blocks`.
    needs_blocks: int = 0
    shared_blocks: int = 0
    has_overtaken: bool = False  # it was admitted ahead of a request that lacked room
    inherited: tuple[bool, int, int] | None = None  # the precedence of the first request that waits for its prompt
    tried: tuple[Hashable, ...] = ()  # the prefix sources that have been read for it since it last ran
    loaded: tuple[tuple[Source, int, int], ...] = ()  # the runs of tokens that they have brought, in that order
    # What its first output will tell.
    report: PromptReport | None = None
    timeline: list[Period] = field(default_factory=list)
    scores: list[bytes] = field(default_factory=list)
    accounted_s: float = 0.0  # the end of its timeline

    length: int = field(init=False)  # of `tokens`
    prompt_length: int = field(init=False)
    resumed_tokens: int = field(init=False)  # those of its reply that another worker wrote
    prefix_length: int = field(init=False)  # what samples share and a hand-off moves: its first `prompt_end`
    # Where its cache ends. The last token is run only in a block, and a request for no tokens computes just its prefix.
    end: int = field(init=False)

    def __post_init__(self) -> None:
        self.prompt_length, self.resumed_tokens = len(self.tokens.prompt), len(self.tokens.reply)
        self.length = len(self.tokens)
        self.prefix_length, block = self.prompt_end, self.block_tokens
        self.end = prefix_of(self.prompt_length + self.params.max_new_tokens, block)
        self.end += block if block > 1 and self.params.max_new_tokens else 0

    @property
    def prompt_end(self) -> int:
        """Up to here its known tokens are computed as a prompt. The rest belong to the step that gives it more."""
        return prefix_of(self.length, self.block_tokens)

    @property
    def precedence(self) -> tuple[bool, int, int]:
        """The sort key of the queues: a lower one is admitted first, and preempted last."""
        return self.role is Role.OPTIMISTIC, -self.priority, self.arrival

    @property
    def chunk_precedence(self) -> tuple[bool, int, int]:
        """The sort key for a step's prompt tokens. A prompt that others wait for is as urgent as they are."""
        return self.precedence if self.inherited is None else min(self.precedence, self.inherited)

    @property
    def urgency(self) -> tuple[bool, int]:
        """The precedence without the order of arrival."""
        return self.role is Role.OPTIMISTIC, -self.priority

    @property
    def namespace(self) -> Namespace:
        """The part of the prefix cache that it may read and write."""
        return Namespace(self.salt, self.untrusted_peer)

    @property
    def hit_limit(self) -> int:
        """The most tokens that it may take from a cache: all but its last, and none that it must score."""
        if (goal := self.goal) is not None:
            return goal
        return self.length - 1 if self.unscored is None else self.unscored

    @property
    def fetched_length(self) -> int:
        """The tokens whose cache it has after a hand-off."""
        return self.prefix_length - self.tail

    @property
    def is_in_tail(self) -> bool:
        return self.tail > 0 and not self.retractions and self.fetched_length <= self.scheduled < self.prefix_length

    @property
    def goal(self) -> int | None:
        """Where it will go on if a hand-off completes it. It then needs no window or state of an earlier position."""
        return self.fetched_length if self.role in (Role.RECEIVE, Role.PRECOPY) else None

    @property
    def setup_tokens(self) -> int:
        """The cost of giving it a row, in tokens sent. A fork only copies the row of another."""
        return 1 + self.length // 4 if self.table.is_fork else self.length

    @property
    def is_preemptible(self) -> bool:
        """Whether it may be preempted: not during a hand-off, when its blocks may be on offer or being filled."""
        return self.role not in (Role.SEND, Role.RECEIVE)

    @property
    def is_migrating(self) -> bool:
        return self.role is Role.RECEIVE and isinstance(self.source, Bootstrap) and self.source.is_migration

    @property
    def is_for_peer(self) -> bool:
        return self.role in (Role.SEND, Role.OPTIMISTIC)

    @property
    def schedulable_length(self) -> int:
        """How far it can be scheduled now: through its known tokens, and then one on the device or an open block."""
        if (block := self.block_tokens) > 1:
            return min(self.length // block * block + block, self.end)
        return min(max(self.length, self.scheduled + 1), self.end)

    @property
    def chunk_end(self) -> int:
        """How far its next span may go. Recurrent state can be copied only between spans."""
        table = self.table
        if (block := self.block_tokens) > 1:
            stop = self.prompt_end if self.scheduled < self.prompt_end else self.scheduled + block
            return min(stop, self.end, table.allocated_length)
        # This repeats `schedulable_length`, to save a call for each request in each step.
        limit = min(max(self.length, self.scheduled + 1), self.end, table.allocated_length)
        if table.state == HOLE:
            return limit
        if self.pending_forks and self.computed < self.prefix_length:
            limit = min(limit, self.prefix_length)
        return min((limit, *(at for at in table.checkpoints if at > self.scheduled)))

    @property
    def lacks_prompt_blocks(self) -> bool:
        """Whether some of its prompt has no blocks yet. Sliding-window groups get theirs a chunk at a time."""
        return self.scheduled < self.prompt_end and self.table.allocated_length < self.schedulable_length

    @property
    def decodes_towards_checkpoint(self) -> bool:
        """Whether it has a recurrent state, and can still decode to the end of the blocks that it has."""
        is_decoding = self.status is Status.RUNNING and 0 < self.input_length <= self.computed
        return is_decoding and self.table.state != HOLE and self.computed < self.table.allocated_length

    @property
    def has_step_in_flight(self) -> bool:
        return self.scheduled > self.computed or self.passes > 0

    def next_fork(self) -> "Request | None":
        while self.pending_forks:
            if (fork := self.pending_forks.popleft()).status is not Status.DONE:
                fork.untrusted_peer = self.untrusted_peer
                return fork
        return None

    def pass_forks_to(self, successor: "Request") -> None:
        successor.pending_forks, self.pending_forks = self.pending_forks, None

    def account(self, activity: Activity, now_s: float) -> None:
        """Adds an activity to its timeline, from the last one's end until now. The first token ends the timeline."""
        if self.length == self.prompt_length + self.resumed_tokens:
            self.timeline.append(Period(activity, self.accounted_s, now_s - self.arrived_s))
            self.accounted_s = now_s - self.arrived_s

    def hits(self, cached: int) -> tuple[Hit, ...]:
        """Says where its cached tokens came from. What the store gave has passed through the host, and counts once."""
        cuts = sorted({cached, *(min(at, cached) for _, *run in self.loaded for at in run)} - {0})
        firsts = (next((s for s, start, end in self.loaded if start < cut <= end), Source.DEVICE) for cut in cuts)
        return tuple(map(Hit, firsts, cuts))

    def add_scores(self, scores: bytes, stop: int) -> None:
        self.scores.append(scores)
        if stop == self.prefix_length:
            self.unscored = None

    def forget_scores(self) -> None:
        """Drops the prompt logprobs that it has not reported. They are computed again, perhaps by other weights."""
        if self.scores:
            self.scores, self.unscored = [], self.params.score_from

    def inherit_from(self, parent: "Request") -> None:
        self.report, self.timeline, self.accounted_s = parent.report, list(parent.timeline), parent.accounted_s
        self.scores, self.unscored, self.has_overtaken = parent.scores, None, parent.has_overtaken

    def take_report(self, weight_version: str) -> PromptReport:
        assert self.report is not None
        timeline = tuple(sorted(self.timeline, key=attrgetter("start_s")))
        scores, self.scores = b"".join(self.scores), []
        return replace(self.report, timeline=timeline, logprobs=scores, weight_version=weight_version)

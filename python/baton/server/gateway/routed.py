"""What the gateway keeps of each request in progress."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from msgspec.structs import replace

from baton.core.messages import Abort, Bootstrap, Finish, FinishReason, PromptReport, Sink, Submit, Suspend
from baton.core.tokens import TokenIds, packed
from baton.server.gateway.placement import Prompt
from baton.server.gateway.remote import RemoteWorker, Version, running_mean
from baton.server.relay import TextFormat

NO_WORKER = Finish(FinishReason.ERROR, message="No decode worker is available.")


@dataclass(eq=False)
class Attempt:
    """One trip of some of a request's samples through a pair of workers."""

    id: int
    decode: RemoteWorker
    prefill: RemoteWorker | None
    samples: set[int]
    refusers: Sequence[RemoteWorker]  # those that have turned it away before
    sent_s: float
    predicted_s: float | None = None  # the time to its first token, if the balancer has placed it
    begun_s: float | None = None  # the time of its first output
    is_first: bool = False  # it has written its samples from their start
    left: RemoteWorker | None = None  # by a stream that migrates; it stays connected, and may take that back

    @property
    def has_begun(self) -> bool:
        return self.begun_s is not None

    def begin(self, now_s: float, is_first: bool) -> None:
        self.begun_s, self.is_first = now_s, is_first
        for worker in filter(None, (self.decode, self.prefill)) if is_first else ():
            worker.ttft_s = running_mean(worker.ttft_s, now_s - self.sent_s)
        self.leave_prefill()

    def time_reply(self, now_s: float, tokens: int) -> None:
        if self.is_first and self.begun_s is not None and tokens > 1:
            self.decode.tpot_s = running_mean(self.decode.tpot_s, (now_s - self.begun_s) / (tokens - 1))

    def abort(self, abort: Abort) -> None:
        self.decode.abort(replace(abort, id=self.id))

    def with_workers(self, report: PromptReport) -> PromptReport:
        """Gives each period of the timeline the URL of the worker that it was spent on."""
        peer = self.prefill or self.decode
        timeline = (replace(p, worker=(peer if p.on_peer else self.decode).url) for p in report.timeline)
        return replace(report, timeline=tuple(timeline))

    def leave_prefill(self) -> None:
        if self.left is not None:
            self.left.awaited_attempts.discard(self.id)
        if self.prefill is not None:
            self.prefill.awaited_attempts.discard(self.id)
            self.prefill.abort(Abort(self.id))


class MigrationCause(StrEnum):
    """Why a stream leaves its worker."""

    DRAIN = "drain"
    ROLE = "role"
    MEMORY = "memory"


@dataclass(eq=False)
class Migration:
    """One stream's move, from its pre-copy until its first token on the target."""

    source: RemoteWorker
    target: RemoteWorker
    cause: MigrationCause
    suspend: Suspend
    tokens: int
    started_s: float
    precopy: int | None = None  # the id of its pre-copy, while that is open
    dp_rank: int | None = None  # of the target, where the pre-copy has put its pages
    has_left: bool = False
    is_held: bool = False  # its KV cache waits on the source

    @property
    def has_link(self) -> bool:
        return bool(self.source.peering.manager_port and self.target.peering.manager_port)

    @property
    def bootstrap(self) -> Bootstrap:
        """Where the target fetches the suspended stream's KV cache."""
        address = self.source.host, self.source.peering.manager_port, self.suspend.room
        return Bootstrap(*address, is_direct=True, is_migration=True)


@dataclass(eq=False)
class RoutedSample:
    """An unfinished sample: its tokens so far, its attempt, and those that have failed since its last token."""

    tokens: TokenIds = field(default_factory=packed)
    attempt: Attempt | None = None  # None while it waits for its next
    failed: tuple[Attempt, ...] = ()
    migration: Migration | None = None
    stays_until_s: float = 0.0  # after a migration that could not be made
    sheds_after_s: float = 0.0  # after one that could, so that no shortage sends it straight back
    version: Version | None = None  # between a worker that wrote some of it and its next token, that worker's
    last_resort: RemoteWorker | None = None  # between its suspension and its next token, the worker that it has left


@dataclass(eq=False)
class RoutedRequest:
    """A request in progress, with its unfinished samples and their attempts."""

    submit: Submit
    sink: Sink
    model: str | None  # None stands for any
    text_format: TextFormat | None  # in which it was rendered, and is parsed
    unfinished: dict[int, RoutedSample]  # by the samples' numbers
    prompt: Prompt
    attempts: set[Attempt] = field(default_factory=set)
    last_decode: RemoteWorker | None = None
    last_error: Finish = NO_WORKER

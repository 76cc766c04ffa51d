"""What the gateway keeps of each request in progress."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from msgspec.structs import replace

from baton.core.messages import Abort, Finish, FinishReason, PromptReport, Sink, Submit, Suspend, Weights
from baton.core.tokens import TokenIds, packed
from baton.server.gateway.placement import Prompt
from baton.server.gateway.remote import RemoteWorker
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
    has_begun: bool = False
    left: RemoteWorker | None = None  # by a stream that migrates; it stays connected, and may take that back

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


@dataclass(eq=False)
class RoutedSample:
    """An unfinished sample: its tokens so far, its attempt, and those that have failed since its last token."""

    tokens: TokenIds = field(default_factory=packed)
    attempt: Attempt | None = None  # None while it waits for its next
    failed: tuple[Attempt, ...] = ()
    migration: Migration | None = None
    stays_until_s: float = 0.0  # after a migration that could not be made
    sheds_after_s: float = 0.0  # after one that could, so that no shortage sends it straight back
    # Between its suspension and its next token: the worker that it has left, and that worker's weights at the time.
    last_resort: RemoteWorker | None = None
    weights: Weights | None = None


@dataclass(eq=False)
class RoutedRequest:
    """A request in progress, with its unfinished samples and their attempts."""

    submit: Submit
    sink: Sink
    text_format: TextFormat | None  # in which it was rendered, and is parsed
    unfinished: dict[int, RoutedSample]  # by the samples' numbers
    prompt: Prompt
    attempts: set[Attempt] = field(default_factory=set)
    last_decode: RemoteWorker | None = None
    last_error: Finish = NO_WORKER

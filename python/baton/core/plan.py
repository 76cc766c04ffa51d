"""The plan of a step, which the scheduler sends to the executor, and the result that comes back."""

from collections.abc import Sequence
from enum import IntEnum
from operator import attrgetter

from msgspec import Struct

from baton.core.messages import SamplingParams
from baton.core.tokens import TokenIds

MAX_SPLIT_BLOCK = 8  # a longer one reads its context once, like a prompt, and not for each of its tokens

_LENGTH, _PROPOSES = attrgetter("length"), attrgetter("proposes")


class NewRequest(Struct, frozen=True, array_like=True):
    """Puts a request in a row of the executor's request table. Later plans name the row, and send only changes."""

    row: int
    tokens: TokenIds  # only those after its prompt, if it has a `prompt_row`
    prompt_length: int
    params: SamplingParams
    sample: int
    blocks: tuple[tuple[int, ...], ...]  # for each group: its entries' blocks, laid end to end
    # The rows of running requests from which it takes what they have in common, so that it is sent once.
    prompt_row: int | None = None
    bulk_row: int | None = None  # for the bulk of its parameters
    # By group, the first pages, which `blocks` leaves out: the `prompt_row`'s in full attention, and a window's holes.
    omitted_pages: tuple[int, ...] = ()

    @property
    def first_token(self) -> int:
        return 0 if self.prompt_row is None else self.prompt_length


class SpanKind(IntEnum):
    """What a span computes. It is fixed when the plan is built."""

    PREFILL = 0  # several tokens of a request's input
    INPUT_TOKEN = 1  # one token of it, such as the last after a hand-off; the model runs it like a decode step
    DECODE = 2  # the token that was sampled last, and the drafts that follow it
    # A pass over a block of tokens that see each other. If it samples, it fills in more of them, and its result is the
    # whole block once that is final. Only a pass that begins with the final tokens leaves their KV cache.
    BLOCK = 3


class Span(Struct, frozen=True, array_like=True, gc=False):
    """A run of one request's tokens in a step: a prompt, a chunk of one, a decode step with its drafts, or a block.

    It carries no tokens. The executor appends each sampled token to its row, so a span may be planned before the host
    knows what it holds.
    """

    kind: SpanKind
    row: int
    start: int
    length: int
    samples: bool
    drafts: int = 0  # how many of its last tokens are only guesses; each is kept if it is what is sampled there
    # Drafts before it are still in flight. It begins after those that are accepted, so `start` is an upper bound.
    follows: bool = False
    proposes: bool = False  # the row gets the plan's number of new drafts
    draft_from: int = 0  # the draft's cache is valid from this position
    redraft: tuple[int, int] | None = None  # tokens whose draft cache is to be computed first, up to the start at most

    @property
    def uses_decode_kernels(self) -> bool:
        """Whether each of its tokens attends as a query of its own."""
        return self.kind is not SpanKind.PREFILL and (self.kind is not SpanKind.BLOCK or self.length <= MAX_SPLIT_BLOCK)

    @property
    def end(self) -> int:
        return self.start + self.length


class DpMetadata(Struct, frozen=True, array_like=True):
    """What the DP ranks of a step know of each other's plans, so that their collectives match."""

    tokens: tuple[int, ...]
    is_decode: bool  # all spans use the decode kernels
    proposing: tuple[int, ...]  # spans

    @classmethod
    def of(cls, plans: "Sequence[Plan]") -> "DpMetadata":
        return cls(
            tuple(sum(map(_LENGTH, plan.spans)) for plan in plans),
            all(plan.spans[-1].uses_decode_kernels for plan in plans if plan.spans),
            tuple(sum(map(_PROPOSES, plan.spans)) for plan in plans),
        )


class Plan(Struct, frozen=True, tag=True):
    """The scheduler's output for one step. The executor applies its fields in this order."""

    new_requests: tuple[NewRequest, ...] = ()
    tokens: tuple[tuple[int, int, int], ...] = ()  # (row, position, token), for the stages that did not sample it
    entries: tuple[tuple[int, int, int, int], ...] = ()  # (group, row, index among the blocks, block)
    copies: tuple[tuple[int, int], ...] = ()  # (source block, target block)
    spans: tuple[Span, ...] = ()  # those of one token come first
    checkpoints: tuple[tuple[int, int], ...] = ()  # like `copies`
    pins: tuple[int, ...] = ()  # the entries that it may write or copy, held until its result is processed
    proposes: int = 0  # the drafts that it makes for the next step
    dp_metadata: DpMetadata | None = None
    scores: tuple[tuple[int, int, int], ...] = ()  # (span, start, stop): positions whose next token gets a logprob


class StepResult(Struct, frozen=True):
    """The executor's output for one step, with an item for each span that samples, in the plan's order."""

    tokens: list[tuple[int, ...]]
    logprobs: list[bytes]
    embeddings: tuple[bytes, ...] = ()  # on an embedding worker, which gives no tokens
    drafts: tuple[tuple[int, ...], ...] = ()  # if any span proposes; for a pipeline, also each block as it stands
    errors: tuple[str | None, ...] = ()  # if a grammar cannot be followed any further
    scores: tuple[bytes, ...] = ()  # one for each of the plan's
    non_finite: tuple[int, ...] = ()  # the plan's spans, sampling or not, in which the model computed NaN or infinity

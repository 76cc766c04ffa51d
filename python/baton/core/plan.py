"""What the scheduler tells the executor, and what it hears back."""

from msgspec import Struct

from baton.core.messages import Logprob, SamplingParams


class Join(Struct, frozen=True, array_like=True):
    """Seats a request in a row of the executor's tables. Later plans name the row, and send only what changes."""

    row: int
    tokens: tuple[int, ...]
    prompt_length: int
    params: SamplingParams
    sample: int
    blocks: tuple[tuple[int, ...], ...]  # for each group: its entries' blocks, laid end to end


class Span(Struct, frozen=True, array_like=True, gc=False):
    """A run of one row's tokens: a prompt, a chunk of one, or a single decode step.

    It carries no tokens. The executor appends each sampled token to its row, so a span may be planned before the
    host knows what it holds.
    """

    row: int
    start: int
    length: int
    samples: bool

    @property
    def end(self) -> int:
        return self.start + self.length


class Together(Struct, frozen=True, array_like=True):
    """What all DP ranks of a step know of each other's plans, so that their collectives match."""

    tokens: tuple[int, ...]
    is_decode: bool  # every span is one token


class Plan(Struct, frozen=True):
    """One step. The executor applies its fields in this order."""

    joins: tuple[Join, ...] = ()
    tokens: tuple[tuple[int, int, int], ...] = ()  # (row, position, token), for the stages that did not sample it
    entries: tuple[tuple[int, int, int, int], ...] = ()  # (group, row, index among the blocks, block)
    copies: tuple[tuple[int, int], ...] = ()  # (source block, target block)
    spans: tuple[Span, ...] = ()  # those of one token come first
    checkpoints: tuple[tuple[int, int], ...] = ()  # like `copies`
    pins: tuple[int, ...] = ()  # the entries that it may write or copy, held until it is retired
    together: Together | None = None


class StepResult(Struct, frozen=True):
    """One item for each span that samples, in the plan's order."""

    tokens: list[tuple[int, ...]]
    logprobs: list[tuple[Logprob, ...]]
    embeddings: tuple[bytes, ...] = ()  # on an embedding worker, which gives no tokens

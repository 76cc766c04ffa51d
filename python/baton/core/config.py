"""The scheduler's settings."""

import sys
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

MAX_BLOCK_TOKENS = 256  # of a diffusion model
SHEDDING_TOKENS = 256  # how far ahead a worker looks at its streams' growth, when it reports a shortage


class Targets(NamedTuple):
    """The latencies that an operator wants."""

    ttft_s: float  # to the first token
    tpot_s: float  # between tokens, as a reply's mean


class WritePolicy(StrEnum):
    """When a cached page is copied to the host tier."""

    THROUGH = "write_through"  # as soon as it is published
    SELECTIVE = "write_through_selective"  # once it has been hit
    BACK = "write_back"  # just before the device would evict it


class PublicHash(StrEnum):
    """What SGLang's hash of a page covers. Outside routers compute it from prompts, and look it up in KV events."""

    TOKENS = "tokens"
    PAIRS = "pairs"  # each token with the next, which needs a draft that reads the next token


class PrefetchPolicy(StrEnum):
    """How long a request waits for a prefix source."""

    TIMEOUT = "timeout"  # about as long as computing the prefix would take
    BEST_EFFORT = "best_effort"  # likewise, but never for the store, which is read while the request is queued
    WAIT_COMPLETE = "wait_complete"  # up to `longest_prefetch_s`, even if computing would be faster


@dataclass(frozen=True)
class SpeculativeConfig:
    """The settings of speculative decoding."""

    max_drafts: int = 0  # drafts for each request in a step
    adapts: bool = True
    reads_next_token: bool = False  # an entry of the draft's cache depends on the token after it
    catches_up: bool = False  # it can compute missing entries from tokens alone, so it may also skip steps
    catch_up_tokens: int = 2048  # the most that it does so for in one step, which every decoding request waits for
    # If it cannot, and a hand-off brings none of its cache, so many of the prompt's last tokens are computed here.
    tail_tokens: int = 0
    block_tokens: int = 0  # if it drafts a block at once, the entries which that writes, however few drafts are wanted
    cuts_drafts: bool = False  # a result may have fewer drafts than were asked for, and only those are verified

    def reach(self, drafts: int) -> int:
        """The positions after a span that are written in making so many drafts."""
        return max(drafts, self.block_tokens) if drafts else 0

    @property
    def is_final(self) -> bool:
        """Whether a published page's draft cache may be copied beside the steps. Catching up would write to it."""
        return not self.catches_up


@dataclass(frozen=True)
class SchedulerConfig:
    """The settings of one DP rank's scheduler."""

    capacity_blocks: int
    vocab_size: int
    context_length: int
    max_running: int = 256
    chunk_tokens: int = 8192  # the prompt tokens in one step, beside one token for each decoding request
    depth: int = 2  # plans in flight: 1 is synchronous, 2 overlaps host and device
    stages: int = 1  # with several, a sampled token comes back to the first through the scheduler
    max_step_tokens: int | None = None  # of decode and prefill together; at least max_running
    dp_ranks: int = 1  # of the worker; every other setting is for one of them
    attention_tokens: float = 8192  # the context at which attention costs a token as much as all else does
    drafting: SpeculativeConfig = SpeculativeConfig()
    # A diffusion model's tokens see each other, and are generated, in blocks of so many. It divides a page.
    block_tokens: int = 1
    reuse_prefixes: bool = True
    headroom_tokens: int = 512  # growth that admission leaves free for each request that holds blocks
    # The tokens of the requests that take a row in one step, beyond which others wait a step.
    setup_tokens: int = 1 << 18
    preempts_above: float = 0  # by how much a priority must exceed another to preempt it

    # Prefix sources
    host_blocks: int = 0  # of the host tier, if there is one
    write_policy: WritePolicy = WritePolicy.THROUGH
    has_store: bool = False
    public_hash: PublicHash | None = None  # None unless KV events are published
    prefetch_policy: PrefetchPolicy = PrefetchPolicy.TIMEOUT
    prefetch_grace_s: float = 1.0  # how much longer than computing a read may take before its request goes on
    longest_prefetch_s: float = 60.0
    source_rest_s: float = 10.0  # how long a source that keeps losing to computing is left alone
    max_prefetches: int = 256  # the requests that may wait for a prefix which they would otherwise compute
    min_shared_tokens: int = 64  # the shortest prefix for which a request waits while another brings it

    # Decode side
    is_decode_worker: bool = False
    fetch_share: float = 0.5  # the most of the pool that requests without a row may reserve
    max_fetches: int = 512  # from one peer at a time
    # Once it has reserved or received this many, a prompt waits for the next turn.
    fetch_tokens_in_a_turn: int = 1 << 16
    fallbacks_in_a_turn: int = 256  # of a lost peer's hand-offs that hold no blocks
    # Replaces chunk_tokens while others decode, for failed hand-offs and for what a decode worker has preempted.
    fallback_chunk_tokens: int = 512
    max_fallback_tokens: int | None = None  # prompt tokens of failed hand-offs that may wait; 0 fails them all

    # Prefill side
    optimistic_hold_s: float = 2.0  # how long a computed prompt that nobody wants keeps its blocks
    tombstone_s: float = 30.0

    @property
    def max_verified_tokens(self) -> int:
        """The most that the decoding requests of a step run, with their drafts."""
        return min(verified_limit(self.max_running), self.max_step_tokens or sys.maxsize)


def verified_limit(max_running: int) -> int:
    """Long drafts do not pay in large batches, and their logits would take gigabytes."""
    return max(1024, 4 * max_running)


def prefix_of(length: int, block_tokens: int) -> int:
    """How many of so many tokens a hand-off moves: all before the last, or before the block that has the last."""
    return (length - 1) // block_tokens * block_tokens

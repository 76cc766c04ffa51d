"""What a seed decides before the run begins."""

from dataclasses import dataclass

from baton.core.config import CoreConfig
from baton.core.layout import CacheGroup, Field
from baton.core.packing import pack

VOCAB_SIZE = 12
PEER_TIMEOUT = 200.0
WINDOWS = (1, 2, 4, 7, 16)
NEVER = 1e6  # a timer that outlasts any run


@dataclass(frozen=True)
class Scenario:
    requests: int
    prefills: int
    decodes: int
    groups: tuple[CacheGroup, ...]
    page_sizes: tuple[int, ...]
    context_length: int
    arrival_gap: float
    abort_rate: float
    audit_every: int  # turns of a worker's loop
    # A calm run has aborts, flushes and odd head starts, but none of these faults.
    is_calm: bool
    outage_gap: float
    message_fault_rate: float
    read_fault_rate: float


def draw_scenario(rng):
    is_calm = rng.random() < 0.3
    page_sizes = [1, 2, 3, 4, 6, 8, 16]
    return Scenario(
        requests=rng.choice([10, 40, 100]),
        prefills=rng.randint(1, 3),
        decodes=rng.randint(1, 3),
        groups=_draw_groups(rng),
        page_sizes=tuple(rng.sample(page_sizes, rng.choice([1, 3]))),
        context_length=rng.choice([8, 12, 16, 24, 40]),
        arrival_gap=rng.choice([0.2, 1, 4, 12]),
        abort_rate=rng.choice([0, 0.1, 0.4]),
        audit_every=rng.choice([1, 5, 20, 20]),
        is_calm=is_calm,
        outage_gap=NEVER if is_calm else rng.choice([20, 100, NEVER]),
        message_fault_rate=0 if is_calm else rng.choice([0, 0.02, 0.1]),
        read_fault_rate=0 if is_calm else rng.choice([0, 0.05, 0.3]),
    )


def _draw_groups(rng):
    """A byte of these layouts is one cell of the fake memory."""
    full = CacheGroup("full", (Field("kv", (0,), (0,), rng.randint(1, 2), 1),))
    window = CacheGroup("window", (Field("kv", (1, 2, 3)[: rng.randint(1, 3)], (0,), 1, 1),), rng.choice(WINDOWS))
    state = CacheGroup("state", (Field("state", (4, 5, 6, 7, 8)[: rng.randint(1, 5)], (0,), 1, 1),), recurrent=True)
    return rng.choice([(full,), (full,), (window,), (full, window), (full, state), (full, window, state)])


def draw_worker(rng, scenario, is_prefill):
    """A layout and settings. A worker that restarts draws again."""
    layout = pack(rng.choice(scenario.page_sizes), scenario.groups, align_bytes=1)
    context_length = scenario.context_length
    if is_prefill and not scenario.is_calm and rng.random() < 0.1:
        context_length = context_length * 2 // 3
    one_request = layout.blocks_for(context_length) + layout.state_blocks
    return layout, CoreConfig(
        capacity_blocks=int(one_request * rng.choice([1, 1, 1.5, 2, 4, 8])),
        vocab_size=VOCAB_SIZE,
        context_length=context_length,
        max_running=rng.choice([1, 2, 4, 16]),
        chunk_tokens=rng.choice([1, 3, 8, 8, 16, 64, 64]),
        depth=rng.randint(1, 4),
        reuse_prefixes=rng.random() < 0.8,
        headroom_tokens=rng.choice([0, 0, 2, 16]),
        fetch_share=rng.choice([0.1, 0.5, 1]),
        fallback_chunk_tokens=rng.choice([1, 4, 32]),
        max_fallback_tokens=rng.choice([0, 30, 10_000, 10_000]),
        head_start_hold_s=NEVER if scenario.is_calm else rng.choice([0.5, 10, 100]),
        tombstone_s=NEVER if scenario.is_calm else rng.choice([1, 300]),
    )

"""What a seed decides before the run begins."""

from dataclasses import dataclass, replace
from itertools import pairwise
from random import Random

from msgspec import structs

from baton.core.config import PrefetchPolicy, PublicHash, SchedulerConfig, SpeculativeConfig, WritePolicy
from baton.core.kv_cache.layout import CacheField, KVCacheGroup, pack, split_stages

VOCAB_SIZE = 12
PEER_TIMEOUT = 200.0
WINDOWS = (1, 2, 4, 7, 16)
NEVER = 1e6  # a timer that outlasts any run
SHARED_ROOMS = 3  # clients reuse these, and any other room only once
_MODELS = ("full", "full", "window", "full window", "full state", "full window state", "pooled window inputs")
_MAX_LAYERS = {"full": 3, "window": 3, "state": 4, "pooled": 3, "inputs": 1}
_RATIOS = (2, 3, 4, 8)


@dataclass(frozen=True)
class Scenario:
    requests: int
    prefills: int
    decodes: int
    groups: tuple[KVCacheGroup, ...]
    page_sizes: tuple[int, ...]
    context_length: int
    arrival_gap: float
    abort_rate: float
    audit_every: int  # turns of a worker's loop
    # A calm run has aborts, flushes and odd optimistic prefills, but none of these faults.
    is_calm: bool
    outage_gap: float
    message_fault_rate: float
    read_fault_rate: float
    # Replies and long prompts fight over a small pool, so that prompts wait for window blocks.
    is_crowded: bool = False
    draft: str | None = None  # the kind that most workers have
    tiers: int = 0  # the most that a worker has behind its device: a host tier, and then a store
    has_holders: bool = False  # requests name the workers that have their prefix
    # Pools and host tiers keep little, and every source is waited for, so that reads meet evictions and faults.
    is_churning: bool = False
    block_tokens: int = 1  # more in a diffusion model
    migration_rate: float = 0  # of the tokens, those after which their stream moves


def draw_scenario(rng):
    scenario = _draw_scenario(rng)
    aside = Random(repr(rng.getstate()))  # so that the other seeds keep their runs
    if scenario.draft or scenario.is_crowded or aside.random() > 0.15:
        return scenario
    block = aside.choice([2, 2, 4, 10])
    sizes = {"context_length": max(2, scenario.context_length // block) * block, "block_tokens": block}
    pages = tuple(block * (1 + size // 4) for size in scenario.page_sizes)
    return replace(scenario, **sizes, page_sizes=pages, groups=_draw_groups(aside, "full"))


def _draw_scenario(rng):
    is_calm = rng.random() < 0.3
    page_sizes = [1, 2, 3, 4, 6, 8, 16]
    scenario = Scenario(
        requests=rng.choice([10, 40, 100]),
        prefills=rng.randint(1, 3),
        decodes=rng.randint(1, 3),
        groups=_draw_groups(rng, rng.choice(_MODELS)),
        page_sizes=tuple(rng.sample(page_sizes, rng.choice([1, 3]))),
        context_length=rng.choice([8, 12, 16, 24, 40]),
        arrival_gap=rng.choice([0.2, 1, 4, 12]),
        abort_rate=rng.choice([0, 0.1, 0.4]),
        audit_every=rng.choice([1, 5, 20, 20]),
        is_calm=is_calm,
        outage_gap=NEVER if is_calm else rng.choice([20, 100, NEVER]),
        message_fault_rate=0 if is_calm else rng.choice([0, 0.02, 0.1]),
        read_fault_rate=0 if is_calm else rng.choice([0, 0.05, 0.3]),
        tiers=rng.choice([0, 1, 2, 2]),
        has_holders=rng.random() < 0.5,
        migration_rate=rng.choice([0, 0.05, 0.3]),
    )
    if rng.random() < 0.12:
        faults = {
            "is_calm": False,
            "outage_gap": 20,
            "message_fault_rate": 0,
            "read_fault_rate": 0.3,
            "abort_rate": 0.1,
        }
        load = {"requests": 100, "prefills": 1, "decodes": 2, "context_length": 16, "arrival_gap": 4}
        scenario = replace(scenario, **faults, **load, page_sizes=rng.choice([(2,), (1, 2, 3)]), audit_every=20)
        return replace(scenario, tiers=rng.choice([1, 2]), has_holders=True, is_churning=True)
    if rng.random() < 0.92:
        return replace(scenario, draft=rng.choice([None] * 5 + ["ngram", "head", "standalone"]))
    crowd = {"requests": 40, "prefills": 1, "decodes": 1, "page_sizes": (1, 2), "context_length": 24, "arrival_gap": 4}
    return replace(scenario, **crowd, groups=_draw_groups(rng, "full window", (1,)), is_crowded=True)


def _draw_groups(rng, model, windows=WINDOWS):
    """A byte of these layouts is one cell of the fake memory."""
    kinds = model.split()
    layers = [kind for kind in kinds for _ in range(rng.randint(1, _MAX_LAYERS[kind]))]
    rng.shuffle(layers)
    groups, parts = [], rng.randint(1, 2) if len(layers) < 3 else 1
    for kind in kinds:
        numbers = tuple(number for number, own in enumerate(layers) if own == kind)
        fields = (CacheField(kind, numbers, (0,), parts, 1),)
        if kind == "pooled":  # as in DeepSeek-V4, layers differ in their ratios
            shares = zip((numbers[::2], numbers[1::2]), rng.sample(_RATIOS, 2), strict=True)
            fields = tuple(
                CacheField(f"1 in {n}", own, (0,), parts, 1, ratio=n, has_own_table=True) for own, n in shares
            )
        window = rng.choice(windows) if kind in ("window", "inputs") else None
        groups.append(KVCacheGroup(kind, fields, window, kind == "state"))
    return tuple(groups)


def draw_worker(rng, scenario, is_prefill):
    """Each stage's layout, the settings, and how many DP ranks are in lockstep. A worker that restarts draws again."""
    layers = sum(len(field.layers) for group in scenario.groups for field in group.fields)
    stages, dp_ranks = min(layers, rng.choice([1, 1, 1, 2, 3])), rng.choice([1, 1, 1, 2, 3])
    groups, drafting = _draw_draft(rng, scenario, layers)
    whole = pack(rng.choice(scenario.page_sizes), groups, align_bytes=1)
    cuts = [stage * layers // stages for stage in range(stages)] + [layers + 1]  # the last stage has the draft
    layouts = split_stages(whole, [range(*own) for own in pairwise(cuts)], align_bytes=1)
    config = replace(_draw_config(rng, scenario, layouts[0], is_prefill), drafting=drafting)
    if scenario.is_crowded and is_prefill:
        room = layouts[0].blocks_for(scenario.context_length)
        tight = {"capacity_blocks": room, "chunk_tokens": 1, "headroom_tokens": 0}
        config = replace(config, **tight, max_running=4, max_step_tokens=None)
        dp_ranks = 1
    config = _draw_sources(rng, scenario, config)
    depth = rng.randint(1, 4) if stages == 1 else stages + rng.randint(0, 1)
    return layouts, replace(config, depth=depth, stages=stages, dp_ranks=dp_ranks), rng.choice([1, dp_ranks, dp_ranks])


def draw_shares(rng, config):
    """The settings, and each scheduler's DP ranks. With twice the ranks, a scheduler may have parts of two groups."""
    if config.dp_ranks == 1 or rng.random() < 0.4:
        return config, [range(config.dp_ranks)]
    ranks = config.dp_ranks * rng.choice([1, 1, 2])
    cuts = sorted(rng.sample(range(1, ranks), rng.randint(1, min(2, ranks - 1))))
    return replace(config, dp_ranks=ranks), [range(*own) for own in pairwise([0, *cuts, ranks])]


def _draw_sources(rng, scenario, config):
    config = replace(config, public_hash=PublicHash.PAIRS if config.drafting.reads_next_token else PublicHash.TOKENS)
    if scenario.is_churning:
        patient = {"prefetch_policy": PrefetchPolicy.WAIT_COMPLETE, "source_rest_s": 0, "longest_prefetch_s": 60}
        tiers = {"host_blocks": config.capacity_blocks * rng.choice([1, 2]), "has_store": scenario.tiers == 2}
        return replace(config, **patient, **tiers, reuse_prefixes=True, min_shared_tokens=4)
    tiers = rng.choice([scenario.tiers, scenario.tiers, rng.randint(0, scenario.tiers)]) * config.reuse_prefixes
    return replace(
        config,
        host_blocks=int(config.capacity_blocks * rng.choice([0.5, 1, 2, 8])) * (tiers > 0),
        write_policy=rng.choice([WritePolicy.THROUGH, *WritePolicy]),
        has_store=tiers == 2,
        prefetch_policy=rng.choice([PrefetchPolicy.WAIT_COMPLETE, *PrefetchPolicy]),
        prefetch_grace_s=rng.choice([0.5, 30, 30]),
        longest_prefetch_s=60,
        source_rest_s=rng.choice([0, 20]),
        max_prefetches=rng.choice([1, 256, 256]),
        min_shared_tokens=rng.choice([1, 4, 1000]),
    )


def _draw_draft(rng, scenario, layers):
    """The groups, with the draft's field if it has one, and its rules."""
    first, *others = scenario.groups
    kind = rng.choice([scenario.draft, scenario.draft, None, "head"]) if scenario.draft else None
    if kind is None:
        return scenario.groups, SpeculativeConfig()
    catches_up = kind == "standalone" and first.window is None
    drafting = SpeculativeConfig(
        rng.randint(1, 4), rng.random() < 0.5, kind == "head", catches_up, rng.choice([2, 100])
    )
    aside = Random(repr(rng.getstate()))
    if kind != "ngram" and not catches_up:
        drafting = replace(drafting, tail_tokens=aside.choice([0, 1, 3, 9]))
    if kind == "head" and aside.random() < 0.4:
        kind, size = "block", drafting.max_drafts + aside.randint(0, 1)
        drafting = replace(drafting, reads_next_token=False, block_tokens=size, cuts_drafts=aside.random() < 0.5)
    if kind != "ngram":
        first = structs.replace(first, fields=(*first.fields, CacheField(kind, (layers,), (0,), 1, 1)))
    return (first, *others), drafting


def _draw_config(rng, scenario, layout, is_prefill):
    context_length, block = scenario.context_length, scenario.block_tokens
    if is_prefill and not scenario.is_calm and rng.random() < 0.1:
        context_length = context_length * 2 // 3 // block * block
    one_request = layout.blocks_for(context_length) + layout.state_blocks
    max_running = rng.choice([1, 2, 4, 16])
    return SchedulerConfig(
        capacity_blocks=int(one_request * (2 if scenario.is_churning else rng.choice([1, 1, 1.5, 2, 4, 8]))),
        vocab_size=VOCAB_SIZE,
        context_length=context_length,
        max_running=max_running,
        chunk_tokens=rng.choice([1, 3, 8, 8, 16, 64, 64]),
        max_step_tokens=rng.choice([None, None, max_running * block, max_running * block + 5]),
        block_tokens=block,
        attention_tokens=rng.choice([2, 16, 8192]),
        reuse_prefixes=rng.random() < 0.8,
        headroom_tokens=rng.choice([0, 0, 2, 16]),
        setup_tokens=rng.choice([1, 20, 1 << 18]),
        preempts_above=rng.choice([0, 0, 1, 5]),
        max_fetches=rng.choice([1, 3, 512, 512]),
        is_decode_worker=not is_prefill,
        fetch_tokens_in_a_turn=rng.choice([1, 1 << 16]),
        fallbacks_in_a_turn=rng.choice([1, 256]),
        fetch_share=rng.choice([0.1, 0.5, 1]),
        fallback_chunk_tokens=rng.choice([1, 4, 32]),
        max_fallback_tokens=rng.choice([0, 30, None, None]),
        optimistic_hold_s=NEVER if scenario.is_calm else rng.choice([0.5, 10, 100]),
        tombstone_s=NEVER if scenario.is_calm else rng.choice([1, 300]),
    )

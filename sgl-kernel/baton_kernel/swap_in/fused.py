"""HiSparse's swap-in in Triton. One program assigns a row's slots, and then many fetch its misses.

A token's keys are in ascending order, so each slot finds its own among them by bisection, and no table is needed
that grows with the context.
"""

import torch
import triton.language as tl
from torch import Tensor

from baton_kernel.cache_access import field_arguments, key_offsets, visible_keys
from baton_kernel.fp8_casts import kernel_view
from baton_kernel.launch import cdiv, jit, next_power_of_2
from baton_kernel.paged_field import Places
from baton_kernel.pdl import await_inputs, pdl_options
from baton_kernel.sparse_attention.reference import KeySet
from baton_kernel.swap_in.reference import EMPTY, EMPTY_AGE, MAX_RUN_TOKENS, HotBuffer

_EMPTY, _EMPTY_AGE, _MAX_RUN_TOKENS = map(tl.constexpr, (EMPTY, EMPTY_AGE, MAX_RUN_TOKENS))
_FETCHED_KEYS, _MAX_FETCHERS = 8, 16  # at a time, and for a token


def swap_in(keys: KeySet, places: Places, buffer: HotBuffer) -> Tensor:
    tokens, limit, (rows, size, dim) = len(places.rows), keys.limit, buffer.keys.shape
    slots, misses = torch.full((2, tokens, limit), -1, dtype=torch.int32, device=places.rows.device).unbind()
    _assign_slots[(tokens,)](
        *(*places, keys.chosen, slots, misses, tokens, buffer.numbers, buffer.ages, buffer.counts, rows),
        RATIO=keys.field.ratio,
        LIMIT=limit,
        HALVINGS=(limit - 1).bit_length(),
        SIZE=size,
        BLOCK=min(2048, max(256, next_power_of_2(size))),
        num_warps=8,
        **pdl_options(),
    )
    _fetch_misses[(tokens, min(_MAX_FETCHERS, cdiv(limit, _FETCHED_KEYS)))](
        *(places.rows, slots, misses, buffer.numbers, kernel_view(buffer.keys), *field_arguments(keys.field)),
        LIMIT=limit,
        DIM=dim,
        BLOCK_KEYS=_FETCHED_KEYS,
        BLOCK_DIM=next_power_of_2(dim),
        **pdl_options(),
    )
    return slots


@jit("rows", "positions", "firsts", "slots", "misses", "tokens", "numbers", "ages", "counts", "buffer_rows")
def _assign_slots(
    rows: tl.tensor,
    positions: tl.tensor,
    firsts: tl.tensor | None,
    chosen: tl.tensor | None,
    slots: tl.tensor,
    misses: tl.tensor,
    tokens: tl.tensor,
    numbers: tl.tensor,
    ages: tl.tensor,
    counts: tl.tensor,
    buffer_rows: tl.tensor,
    RATIO: tl.constexpr,
    LIMIT: tl.constexpr,
    HALVINGS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Fills in `slots`, and lists in `misses` the places among a token's keys of those that were not in the buffer.

    The barriers let each pass read what other threads have written in the one before, and not overwrite what they read.
    """
    await_inputs(PDL)
    leader, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    row = tl.load(rows + leader)
    if (row >= buffer_rows) | (row == tl.load(rows + leader - 1, leader > 0, other=-1)):
        return
    base = (row * SIZE).to(tl.int32)
    numbers, ages, rewritten = numbers + base, ages + base, tl.load(positions + leader) // RATIO
    for start in range(0, SIZE, BLOCK):
        slot = start + lane
        held, age = tl.load(numbers + slot, slot < SIZE, other=_EMPTY), tl.load(ages + slot, slot < SIZE, other=0)
        is_empty = (held == _EMPTY) | (held >= rewritten)
        tl.debug_barrier()
        tl.store(numbers + slot, _EMPTY, (slot < SIZE) & is_empty)
        tl.store(ages + slot, tl.where(is_empty, _EMPTY_AGE, tl.minimum(age + 1, _EMPTY_AGE - 1)), slot < SIZE)

    followers = leader + tl.arange(0, 32)
    in_run = tl.load(rows + followers, followers < tokens, other=-1) == row
    all_keys, all_missed = 0, 0
    for step in range(tl.minimum(tl.sum(in_run.to(tl.int32), 0), _MAX_RUN_TOKENS)):
        token = leader + step
        first, stop = visible_keys(positions, firsts, token, RATIO)
        count = tl.maximum(tl.minimum(stop - first, LIMIT), 0)
        own_slots, own_misses = slots + token * LIMIT, misses + token * LIMIT

        tl.debug_barrier()
        by_age = tl.zeros((_EMPTY_AGE + 1,), tl.int32)
        for start in range(0, SIZE, BLOCK):
            slot = start + lane
            held, age = tl.load(numbers + slot, slot < SIZE, other=_EMPTY), tl.load(ages + slot, slot < SIZE, other=0)
            found = tl.zeros((BLOCK,), tl.int32)
            for halving in tl.static_range(HALVINGS):
                probe = found + (1 << (HALVINGS - 1 - halving))
                found = tl.where(_number_at(chosen, token, probe, count, stop, LIMIT) <= held, probe, found)
            is_hit = _number_at(chosen, token, found, count, stop, LIMIT) == held
            tl.debug_barrier()
            tl.store(own_slots + found, base + slot, is_hit)
            tl.store(ages + slot, 0, is_hit)
            by_age += tl.histogram(tl.where(is_hit, 0, age), _EMPTY_AGE + 1)

        tl.debug_barrier()
        missed = 0
        for start in range(0, count, BLOCK):
            place = start + lane
            is_miss = tl.load(own_slots + place, place < count, other=0) < 0
            tl.store(own_misses + missed + tl.cumsum(is_miss.to(tl.int32), 0) - 1, place, is_miss)
            missed += tl.sum(is_miss.to(tl.int32), 0)

        # All slots above the age `youngest` are taken, and the first `ties` of that age.
        older = tl.sum(by_age, 0) - tl.cumsum(by_age, 0)
        youngest = tl.maximum(tl.sum((older >= missed).to(tl.int32), 0), 1)
        ties, given = missed - tl.sum(tl.where(tl.arange(0, _EMPTY_AGE + 1) == youngest, older, 0), 0), 0
        tl.debug_barrier()
        for start in range(0, SIZE, BLOCK):
            slot = start + lane
            age = tl.load(ages + slot, slot < SIZE, other=0)
            is_tied = age == youngest
            is_taken = (age > youngest) | (is_tied & (tl.cumsum(is_tied.to(tl.int32), 0) <= ties))
            place = tl.load(own_misses + given + tl.cumsum(is_taken.to(tl.int32), 0) - 1, is_taken, other=0)
            tl.debug_barrier()
            tl.store(own_slots + place, base + slot, is_taken)
            tl.store(numbers + slot, _number_at(chosen, token, place, count, stop, LIMIT), is_taken)
            tl.store(ages + slot, 0, is_taken)
            ties, given = ties - tl.sum(is_tied.to(tl.int32), 0), given + tl.sum(is_taken.to(tl.int32), 0)
        all_keys, all_missed = all_keys + count, all_missed + missed
    tl.atomic_add(counts + 2 * row, tl.cast(all_keys - all_missed, tl.int64), sem="relaxed")
    tl.atomic_add(counts + 2 * row + 1, tl.cast(all_missed, tl.int64), sem="relaxed")


@jit()
def _number_at(
    chosen: tl.tensor | None, token: tl.tensor, place: tl.tensor, count: tl.tensor, stop: tl.tensor, LIMIT: tl.constexpr
) -> tl.tensor:
    """The numbers of some of a token's keys. A place past the last has one that is higher than any."""
    number = stop - count + place if chosen is None else tl.load(chosen + token * LIMIT + place, place < count, other=0)
    return tl.where(place < count, number, 0x7FFFFFFF)


@jit("rows", "slots", "misses", "numbers", "table", "table_stride")
def _fetch_misses(
    rows: tl.tensor,
    slots: tl.tensor,
    misses: tl.tensor,
    numbers: tl.tensor,
    hot: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    block_stride: tl.tensor,
    table_stride: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    RATIO: tl.constexpr,
    LIMIT: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token, start, dim = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_KEYS, tl.arange(0, BLOCK_DIM)[None, :]
    blocks, slots, misses = table + tl.load(rows + token) * table_stride, slots + token * LIMIT, misses + token * LIMIT
    while tl.load(misses + start, start < LIMIT, other=-1) >= 0:
        miss = start + tl.arange(0, BLOCK_KEYS)
        place = tl.load(misses + miss, miss < LIMIT, other=-1)
        slot = tl.load(slots + place, place >= 0, other=-1)
        number = tl.load(numbers + slot, slot >= 0, other=0)
        source = cache + key_offsets(blocks, number, slot >= 0, block_stride, PAGE_SIZE, RATIO, DIM)[:, None]
        inside = (slot >= 0)[:, None] & (dim < DIM)
        tl.store(hot + slot.to(tl.int64)[:, None] * DIM + dim, tl.load(source + dim, inside), inside)
        start += tl.num_programs(1) * BLOCK_KEYS

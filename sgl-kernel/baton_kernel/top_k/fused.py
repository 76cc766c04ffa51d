"""The choice of sparse attention's keys, in Triton: a radix select, with a program for each token.

Four passes find the lowest score that is chosen, a byte at a time. A fifth writes the keys that reach it.
"""

import torch
import triton.language as tl
from torch import Tensor

from baton_kernel.cache_access import visible_keys
from baton_kernel.launch import jit
from baton_kernel.paged_field import PagedField, Places
from baton_kernel.pdl import await_inputs, pdl_options

_BINS = tl.constexpr(256)
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


def top_k(scores: Tensor, places: Places, keys: PagedField, count: int) -> Tensor:
    chosen = scores.new_empty((len(scores), count), dtype=torch.int32)
    _top_k[(len(scores),)](
        *(scores, scores.stride(0), places.positions, places.firsts, chosen),
        RATIO=keys.ratio,
        COUNT=count,
        BLOCK=2048,
        num_warps=8,
        **pdl_options(),
    )
    return chosen


@jit("scores_stride", "positions", "firsts")
def _top_k(
    scores: tl.tensor,
    scores_stride: tl.tensor,
    positions: tl.tensor,
    firsts: tl.tensor | None,
    chosen: tl.tensor,
    RATIO: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    first, stop = visible_keys(positions, firsts, token, RATIO)
    source, target, seen = scores + token * scores_stride + first, chosen + token * COUNT, stop - first
    if seen <= COUNT:
        for start in range(0, COUNT, BLOCK):
            place = start + lane
            tl.store(target + place, tl.where(place < seen, first + place, -1), place < COUNT)
        return

    # `wanted` counts the keys that are still to be chosen among those whose rank begins with the bytes found so far.
    bins, lowest, wanted = tl.arange(0, _BINS), 0, COUNT
    for byte in tl.static_range(4):
        base = -_BINS // 2 if byte == 0 else lowest * _BINS
        counts = tl.zeros((_BINS,), tl.int32)
        for start in range(0, seen, BLOCK):
            leading = _ranks(source, start + lane, seen) >> (24 - 8 * byte)
            is_counted = (start + lane < seen) & (leading >= base) & (leading <= base + (_BINS - 1))
            counts += tl.histogram(tl.where(is_counted, leading - base, 0), _BINS, is_counted)
        above = tl.sum(counts, 0) - tl.cumsum(counts, 0)
        found = tl.sum((above >= wanted).to(tl.int32), 0)
        lowest, wanted = base + found, wanted - tl.sum(tl.where(bins == found, above, 0), 0)

    written = 0
    for start in range(0, seen, BLOCK):
        ranks, inside = _ranks(source, start + lane, seen), start + lane < seen
        ties = (inside & (ranks == lowest)).to(tl.int32)
        is_taken = inside & ((ranks > lowest) | ((ranks == lowest) & (tl.cumsum(ties, 0) <= wanted)))
        taken = is_taken.to(tl.int32)
        tl.store(target + written + tl.cumsum(taken, 0) - 1, first + start + lane, is_taken)
        written, wanted = written + tl.sum(taken, 0), wanted - tl.sum(ties, 0)


@jit()
def _ranks(scores: tl.tensor, place: tl.tensor, seen: tl.tensor) -> tl.tensor:
    """Integers in the order of some scores, which are equal for the two zeros."""
    x = tl.load(scores + place, place < seen, other=0.0)
    bits = tl.where(x != x, float("inf"), tl.maximum(x, _LOWEST)).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)

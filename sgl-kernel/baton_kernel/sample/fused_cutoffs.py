"""Top-k, top-p and min-p without sorting: finds by bisection the logit at which a row's filters cut.

Many programs first note the peak of every group of adjacent logits. One program a row then bisects, and each of its
steps reads only the groups whose peak reaches the pivot: for the usual filters, a few dozen.
"""

import torch
import triton.language as tl
from torch import Tensor

from baton_kernel.launch import cdiv, jit, next_power_of_2

_GROUP_SIZE = 128
_GROUP = tl.constexpr(_GROUP_SIZE)
_INF = tl.constexpr(float("inf"))


def cutoffs(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    batch, vocab_size = logits.shape
    groups = cdiv(vocab_size, _GROUP_SIZE)
    all_groups = next_power_of_2(groups)
    tile_groups = min(32, all_groups)
    peaks = logits.new_empty((batch, groups), dtype=torch.float32)
    listed = logits.new_empty((batch, groups), dtype=torch.int32)
    result = peaks.new_empty(batch)
    shape = {"VOCAB": vocab_size, "GROUPS": groups, "TILE_GROUPS": tile_groups}
    _find_peaks[(cdiv(groups, tile_groups), batch)](logits, logits.stride(0), peaks, **shape)
    _find_cutoffs[(batch,)](
        logits,
        logits.stride(0),
        temperature,
        top_k,
        top_p,
        min_p,
        peaks,
        listed,
        result,
        **shape,
        ALL_GROUPS=all_groups,
        num_warps=8,
        num_stages=1,
    )
    return result


@jit()
def without_nan(x: tl.tensor) -> tl.tensor:
    return tl.where(x == x, x, -_INF)


@jit()
def _load_groups(row_logits: tl.tensor, group: tl.tensor, wanted: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    token = group[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
    return without_nan(tl.load(row_logits + token, wanted[:, None] & (token < VOCAB), other=-_INF).to(tl.float32))


@jit()
def _find_peaks(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    peaks: tl.tensor,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
) -> None:
    row = tl.program_id(1).to(tl.int64)
    group = tl.program_id(0) * TILE_GROUPS + tl.arange(0, TILE_GROUPS)
    values = _load_groups(logits + row * logits_stride, group, group < GROUPS, VOCAB)
    tl.store(peaks + row * GROUPS + group, tl.max(values, 1), group < GROUPS)


@jit("temperatures", "top_ks", "top_ps", "min_ps")
def _find_cutoffs(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    all_peaks: tl.tensor,
    all_listed: tl.tensor,
    result: tl.tensor,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    ALL_GROUPS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    temperature, top_k = tl.load(temperatures + row), tl.load(top_ks + row)
    top_p, min_p = tl.load(top_ps + row), tl.load(min_ps + row)
    row_logits, listed = logits + row * logits_stride, all_listed + row * GROUPS
    group = tl.arange(0, ALL_GROUPS)
    peaks = tl.load(all_peaks + row * GROUPS + group, group < GROUPS, other=-_INF)
    top = tl.max(peaks, 0)

    cutoff = tl.full((), -_INF, tl.float32)
    if temperature > 0:
        if (top_k > 0) & (top_k < VOCAB):
            count = top_k.to(tl.float32)
            cutoff = _bisect(row_logits, peaks, listed, cutoff, count, top, temperature, VOCAB, TILE_GROUPS, False)
        if top_p < 1:
            total, _, _ = _measure(row_logits, peaks, listed, cutoff, top, temperature, VOCAB, TILE_GROUPS, True)
            mass = top_p * total
            cutoff = _bisect(row_logits, peaks, listed, cutoff, mass, top, temperature, VOCAB, TILE_GROUPS, True)
        if min_p > 0:
            cutoff = tl.maximum(cutoff, top + temperature * tl.log(min_p))
    tl.store(result + row, tl.minimum(cutoff, top))


@jit()
def _bisect(
    row_logits: tl.tensor,
    peaks: tl.tensor,
    listed: tl.tensor,
    low: tl.tensor,
    target: tl.tensor,
    top: tl.tensor,
    temperature: tl.tensor,
    VOCAB: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    BY_MASS: tl.constexpr,
) -> tl.tensor:
    """Returns the largest logit at which the count or mass of tokens from the top reaches `target`, or else `low`.

    Each step moves a bound to a logit of the row strictly inside the old bounds, so the search is exact and ends on
    any input. Pivots stay near the top, where steps are cheap, until a growing reach takes them down.
    """
    high = top
    reach = tl.full((), 2.0, tl.float32)
    while low < high:
        pivot = tl.maximum(0.5 * low + 0.5 * high, high - reach)
        pivot = tl.where((low < pivot) & (pivot < high), pivot, high)
        amount, above, below = _measure(row_logits, peaks, listed, pivot, top, temperature, VOCAB, TILE_GROUPS, BY_MASS)
        low = tl.where(amount >= target, above, low)
        high = tl.where(amount >= target, high, below)
        reach *= 1.5
    return low


@jit()
def _measure(
    row_logits: tl.tensor,
    peaks: tl.tensor,
    listed: tl.tensor,
    pivot: tl.tensor,
    top: tl.tensor,
    temperature: tl.tensor,
    VOCAB: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    BY_MASS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the count or mass of the logits from `pivot` up, the smallest of them, and the largest of the rest."""
    reached = (peaks >= pivot) & (peaks > -_INF)
    flags = reached.to(tl.int32)
    count = tl.sum(flags, 0)
    # The list passes between this program's threads through memory.
    tl.debug_barrier()
    tl.store(listed + tl.cumsum(flags, 0) - 1, tl.arange(0, peaks.shape[0]), reached)
    tl.debug_barrier()

    amount = tl.zeros((TILE_GROUPS, _GROUP), tl.float32)
    above = tl.full((TILE_GROUPS, _GROUP), _INF, tl.float32)
    below = tl.full((TILE_GROUPS, _GROUP), -_INF, tl.float32)
    for first in range(0, count, TILE_GROUPS):
        entry = first + tl.arange(0, TILE_GROUPS)
        values = _load_groups(row_logits, tl.load(listed + entry, entry < count, other=0), entry < count, VOCAB)
        kept = values >= pivot
        if BY_MASS:
            amount += tl.where(kept, tl.exp((values - top) / temperature), 0.0)
        else:
            amount += kept.to(tl.float32)
        above = tl.minimum(above, tl.where(kept, values, _INF))
        below = tl.maximum(below, tl.where(kept, -_INF, values))
    unread = tl.max(tl.where(reached, -_INF, peaks), 0)
    return tl.sum(amount), tl.min(above), tl.maximum(tl.max(below), unread)

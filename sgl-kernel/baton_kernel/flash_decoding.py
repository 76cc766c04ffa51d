"""Flash-decoding (split-KV): a sequence is cut into splits that run side by side, and a second kernel merges them."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from baton_kernel.launch import cdiv, jit
from baton_kernel.pdl import await_inputs, pdl_options

_SEARCH_BLOCK = tl.constexpr(256)
# The merge takes so many splits at a time, of several heads. Where there are many splits, it takes a slice of one head.
_FEW_SPLITS, _WHOLE_ELEMENTS = tl.constexpr(8), tl.constexpr(512)
_MANY_SPLITS, _SLICE_ELEMENTS = tl.constexpr(64), tl.constexpr(16)
_MAX_MEAN_FEW_SPLITS = 24


class Partials(NamedTuple):
    """The attention results of each split, before they are merged."""

    results: Tensor  # [splits, heads, dim]
    log_totals: Tensor  # [splits, heads]: the base-2 logarithm of each softmax's denominator
    runs: Tensor  # [batch, 2]: each sequence's first split, and how many it has


def empty_partials(out: Tensor, splits: int) -> Partials:
    """Allocates the partial results of `splits` splits, counted over all sequences."""
    batch, heads, dim = out.shape
    return Partials(
        out.new_empty((splits, heads, dim), dtype=torch.float32),
        out.new_empty((splits, heads), dtype=torch.float32),
        out.new_empty((batch, 2), dtype=torch.int32),
    )


def merge_splits(partials: Partials, out: Tensor) -> None:
    batch, heads, dim = out.shape
    in_slices = len(partials.results) > batch * _MAX_MEAN_FEW_SPLITS
    programs = heads * cdiv(dim, _SLICE_ELEMENTS.value) if in_slices else cdiv(heads * dim, _WHOLE_ELEMENTS.value)
    _merge_splits[(programs, batch)](*partials, out, int(in_slices), heads, dim, **pdl_options())


@jit()
def count_visible(
    lengths: tl.tensor, firsts: tl.tensor | None, sequence: tl.tensor, batch: tl.tensor, WINDOW: tl.constexpr
) -> tl.tensor:
    visible = tl.load(lengths + sequence, sequence < batch, other=0).to(tl.int32)
    if firsts is not None:
        visible -= tl.load(firsts + sequence, sequence < batch, other=0).to(tl.int32)
    return visible if WINDOW is None else tl.minimum(visible, WINDOW)


@jit()
def locate_split(
    split: tl.tensor,
    lengths: tl.tensor,
    firsts: tl.tensor | None,
    batch: tl.tensor,
    wave: tl.tensor,
    WINDOW: tl.constexpr,
    MIN_KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns a split's sequence (`batch` for a spare one), that sequence's first split, and how many it has.

    The `wave` of splits that the device runs at once is dealt to the sequences by length, so equal sequences run in one
    wave, and a long one among short ones still spreads over the device. Each gets at least one, so there are at most
    `wave + batch`.
    """
    sequence, first, ratio = 0, 0, 1.0
    if batch == 1:  # a lone stream's step is short enough for the search to show
        ratio = wave / tl.maximum(tl.cdiv(count_visible(lengths, firsts, 0, batch, WINDOW), MIN_KEYS), wave)
    else:
        lane, summed = tl.arange(0, _SEARCH_BLOCK), tl.zeros((_SEARCH_BLOCK,), tl.int32)
        for start in range(0, batch, _SEARCH_BLOCK):
            summed += tl.cdiv(count_visible(lengths, firsts, start + lane, batch, WINDOW), MIN_KEYS)
        ratio, dealt = wave / tl.maximum(tl.sum(summed, 0), wave), 0
        for start in range(0, batch, _SEARCH_BLOCK):
            counts = _share(count_visible(lengths, firsts, start + lane, batch, WINDOW), ratio, MIN_KEYS)
            passed = (start + lane < batch) & (dealt + tl.cumsum(counts, 0) <= split)
            sequence += tl.sum(passed.to(tl.int32), 0)
            first += tl.sum(tl.where(passed, counts, 0), 0)
            dealt += tl.sum(counts, 0)
    splits = _share(count_visible(lengths, firsts, sequence, batch, WINDOW), ratio, MIN_KEYS)
    return tl.where(split - first < splits, sequence, batch).to(tl.int64), first, splits


@jit()
def _share(visible: tl.tensor, ratio: tl.tensor, MIN_KEYS: tl.constexpr) -> tl.tensor:
    return tl.maximum((tl.cdiv(visible, MIN_KEYS) * ratio).to(tl.int32), 1)


@jit()
def split_length(keys: tl.tensor, splits: tl.tensor, BLOCK_KEYS: tl.constexpr) -> tl.tensor:
    """The keys in each split. They are whole tiles, so a short sequence leaves its last splits unused."""
    return tl.maximum(tl.cdiv(keys, splits * BLOCK_KEYS), 1) * BLOCK_KEYS


@jit()
def record_run(runs: tl.tensor, sequence: tl.tensor, first: tl.tensor, used: tl.tensor) -> None:
    tl.store(runs + 2 * sequence, first)
    tl.store(runs + 2 * sequence + 1, used)


@jit("in_slices")
def _merge_splits(
    results: tl.tensor,
    log_totals: tl.tensor,
    runs: tl.tensor,
    out: tl.tensor,
    in_slices: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    sequence = tl.program_id(1).to(tl.int64)
    first, used = tl.load(runs + 2 * sequence).to(tl.int64), tl.load(runs + 2 * sequence + 1)
    if used <= 1:  # An only split wrote the output itself.
        return

    # Both ways are in one kernel, so that no batch size compiles another.
    results, log_totals, out = results + first * HEADS * DIM, log_totals + first * HEADS, out + sequence * HEADS * DIM
    if in_slices != 0:
        _merge_slice(results, log_totals, used, out, HEADS, DIM)
    else:
        _merge_whole(results, log_totals, used, out, HEADS, DIM)


@jit()
def _merge_whole(
    results: tl.tensor, log_totals: tl.tensor, used: tl.tensor, out: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr
) -> None:
    """Each thread folds all splits of its own elements, so threads exchange nothing."""
    element = tl.program_id(0) * _WHOLE_ELEMENTS + tl.arange(0, _WHOLE_ELEMENTS)
    inside = element < HEADS * DIM
    weighted, total = tl.zeros(element.shape, tl.float32), tl.zeros(element.shape, tl.float32)
    peak = tl.full(element.shape, -float("inf"), tl.float32)
    for start in range(0, used, _FEW_SPLITS):
        for step in tl.static_range(_FEW_SPLITS):
            split = start + step
            present = inside & (split < used)
            log_total = tl.load(log_totals + split * HEADS + element // DIM, present, other=-float("inf"))
            result = tl.load(results + split * (HEADS * DIM) + element, present, other=0.0)
            new_peak = tl.where(inside, tl.maximum(peak, log_total), 0.0)
            share, decay = tl.exp2(log_total - new_peak), tl.exp2(peak - new_peak)
            weighted, peak, total = weighted * decay + result * share, new_peak, total * decay + share
    tl.store(out + element, (weighted / tl.where(inside, total, 1.0)).to(out.dtype.element_ty), inside)


@jit()
def _merge_slice(
    results: tl.tensor, log_totals: tl.tensor, used: tl.tensor, out: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr
) -> None:
    slices: tl.constexpr = (DIM + _SLICE_ELEMENTS - 1) // _SLICE_ELEMENTS
    head, dim = tl.program_id(0) // slices, tl.program_id(0) % slices * _SLICE_ELEMENTS + tl.arange(0, _SLICE_ELEMENTS)
    weighted, peak, total = tl.zeros(dim.shape, tl.float32), -float("inf"), 0.0
    for start in range(0, used, _MANY_SPLITS):
        split = start + tl.arange(0, _MANY_SPLITS)
        row = split * HEADS + head
        log_total = tl.load(log_totals + row, split < used, other=-float("inf"))
        result = tl.load(results + row[:, None] * DIM + dim, (split < used)[:, None] & (dim < DIM), other=0.0)
        new_peak = tl.maximum(peak, tl.max(log_total, 0))
        share, decay = tl.exp2(log_total - new_peak), tl.exp2(peak - new_peak)
        weighted = weighted * decay + tl.sum(result * share[:, None], 0)
        peak, total = new_peak, total * decay + tl.sum(share, 0)
    tl.store(out + head * DIM + dim, (weighted / total).to(out.dtype.element_ty), dim < DIM)

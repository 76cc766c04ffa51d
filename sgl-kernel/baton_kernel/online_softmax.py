"""Online softmax: the inner loop that the Triton attention kernels share."""

import math

import triton.language as tl

from baton_kernel.cache_access import load_cached, load_values, tile_blocks, tile_offsets
from baton_kernel.launch import jit

# Scores are kept in base 2, where the GPU has a one-instruction exponential.
LOG2_E = math.log2(math.e)
_LOG2_E = tl.constexpr(LOG2_E)
MIN_DOT_SIZE = 16
# Finite, because a tile may hide all its keys from a query that has seen none yet, and inf - inf is NaN.
_NO_PEAK = tl.constexpr(-1e30)


@jit()
def attend(
    q: tl.tensor,
    weighted: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    k_head: tl.tensor,
    v_head: tl.tensor,
    blocks: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    last_visible: tl.tensor,
    scale_log2: tl.tensor,
    block_stride: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    ALIGNED: tl.constexpr,
    WINDOW: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Folds one KV head's positions [start, stop) into a running softmax, whose result is `weighted / total`.

    When MASKED, a query sees the WINDOW positions (all, if None) up to its `last_visible`, and nothing from `stop` on
    is loaded: a zero weight would not cancel a NaN there. Otherwise the range is whole tiles that every query sees.
    ALIGNED promises that `start` is a multiple of BLOCK_KEYS.
    """
    dim = tl.arange(0, q.shape[1])[None, :]
    # Block ids are loaded a turn ahead. Left to Triton, they would take as many of the loop's stages as the tiles do.
    block = tile_blocks(blocks, start, stop, PAGE_SIZE, BLOCK_KEYS)
    # Counted from 0: after a computed start, Triton 3.8 may forget that rows are aligned, and load single elements.
    for done in range(0, stop - start, BLOCK_KEYS):
        position = start + done + tl.arange(0, BLOCK_KEYS)
        present = (position < stop)[:, None] & (dim < HEAD_DIM) if MASKED else dim < HEAD_DIM
        offset = tile_offsets(block, start + done, block_stride, SLOT_STRIDE, PAGE_SIZE, ALIGNED)
        k = load_cached(k_head + (offset + dim), present, q.dtype)
        v = load_values(v_head + (offset + dim), present, q.dtype)
        block = tile_blocks(blocks, start + done + BLOCK_KEYS, stop, PAGE_SIZE, BLOCK_KEYS)

        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if MASKED:
            visible = position[None, :] <= last_visible
            if WINDOW is not None:
                visible &= position[None, :] > last_visible - WINDOW
            scores = tl.where(visible, scores, -float("inf"))
        weighted, peak, total = fold(scores, v, weighted, peak, total, scale_log2)
    return weighted, peak, total


@jit()
def fold(
    scores: tl.tensor, v: tl.tensor, weighted: tl.tensor, peak: tl.tensor, total: tl.tensor, scale_log2: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale_log2)
    weights = tl.exp2(scores * scale_log2 - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    total = total * decay + tl.sum(weights, 1)
    return tl.dot(weights.to(v.dtype), v, weighted * decay[:, None], input_precision="ieee"), new_peak, total


@jit()
def empty_softmax(QUERIES: tl.constexpr, BLOCK_DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The (weighted, peak, total) that `attend` starts from."""
    weighted = tl.zeros((QUERIES, BLOCK_DIM), tl.float32)
    return weighted, tl.full((QUERIES,), _NO_PEAK, tl.float32), tl.zeros((QUERIES,), tl.float32)


@jit()
def with_sinks(peak: tl.tensor, total: tl.tensor, sinks: tl.tensor, counts: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Starts an empty softmax with each query's sink, a logit that has no value, where that `counts`."""
    logits = tl.load(sinks, counts, other=0.0) * _LOG2_E
    return tl.where(counts, logits, peak), tl.where(counts, 1.0, total)

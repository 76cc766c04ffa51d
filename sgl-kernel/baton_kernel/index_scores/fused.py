"""The scores of sparse attention's indexer, in Triton. A token's programs take its tiles of keys in turn."""

import torch
import triton.language as tl
from torch import Tensor

from baton_kernel.cache_access import cast_for_cache, field_arguments, key_offsets, load_cached, visible_keys
from baton_kernel.fitting import fitted
from baton_kernel.launch import cdiv, jit, next_power_of_2, sm_count
from baton_kernel.online_softmax import MIN_DOT_SIZE
from baton_kernel.paged_field import PagedField, Places
from baton_kernel.pdl import await_inputs, pdl_options

_PROGRAMS_PER_SM = 8


def index_scores(q: Tensor, weights: Tensor, places: Places, keys: PagedField) -> Tensor:
    (tokens, heads, dim), block_keys = q.shape, 128 if q.element_size() == 2 else 32
    scores = q.new_empty((tokens, keys.capacity), dtype=torch.float32)
    splits = min(cdiv(_PROGRAMS_PER_SM * sm_count(q.device), tokens), cdiv(keys.capacity, block_keys))
    _index_scores[(tokens, splits)](
        *(q, *q.stride()[:2], weights, weights.stride(0), *places, scores, scores.stride(0), *field_arguments(keys)),
        HEADS=heads,
        DIM=dim,
        BLOCK_HEADS=max(MIN_DOT_SIZE, next_power_of_2(heads)),
        BLOCK_DIM=max(MIN_DOT_SIZE, next_power_of_2(dim)),
        BLOCK_KEYS=block_keys,
        num_stages=3,
        **pdl_options(),
    )
    return scores


@fitted({"BLOCK_KEYS": 64}, {"num_stages": 1})
@jit("weights", "weights_stride", "rows", "positions", "firsts", "scores_stride", "table", "table_stride")
def _index_scores(
    q: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    weights: tl.tensor,
    weights_stride: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    firsts: tl.tensor | None,
    scores: tl.tensor,
    scores_stride: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    block_stride: tl.tensor,
    table_stride: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    RATIO: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    first, stop = visible_keys(positions, firsts, token, RATIO)
    start, blocks = first + tl.program_id(1) * BLOCK_KEYS, table + tl.load(rows + token) * table_stride
    if start >= stop:
        return
    head, dim = tl.arange(0, BLOCK_HEADS), tl.arange(0, BLOCK_DIM)[None, :]
    inside = (head < HEADS)[:, None] & (dim < DIM)
    queries = tl.load(q + token * q_stride + head[:, None] * q_head_stride + dim, inside, other=0.0)
    queries = cast_for_cache(queries, cache)
    shares = tl.load(weights + token * weights_stride + head, head < HEADS, other=0.0).to(tl.float32)
    for done in range(0, stop - start, tl.num_programs(1) * BLOCK_KEYS):
        number = start + done + tl.arange(0, BLOCK_KEYS)
        offset = key_offsets(blocks, number, number < stop, block_stride, PAGE_SIZE, RATIO, DIM)
        keys = load_cached(cache + offset[:, None] + dim, (number < stop)[:, None] & (dim < DIM), queries.dtype)
        products = tl.maximum(tl.dot(keys, tl.trans(queries), input_precision="ieee"), 0.0, tl.PropagateNan.ALL)
        tl.store(scores + token * scores_stride + number, tl.sum(products * shares[None, :], 1), number < stop)

"""Sparse attention on FlashMLA's prefill kernel, for many tokens of either phase. Baton's own takes all other calls.

That kernel gathers rows of one matrix, which here is the whole KV pool. It loads nothing for the row -1.
"""

from importlib import import_module

import torch
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from baton_kernel import sglang_kernel
from baton_kernel.cache_access import key_offsets, visible_keys
from baton_kernel.launch import cdiv, jit, sm_count
from baton_kernel.limits import limits_of
from baton_kernel.paged_field import Places
from baton_kernel.pdl import await_inputs, pdl_options
from baton_kernel.sparse_attention import fused
from baton_kernel.sparse_attention.reference import KeySet

_VALUE_DIM, _ROPE_DIM = 512, 64
_HEAD_TILE, _MAX_HEADS = 64, 128
_KEY_MULTIPLE = 128
_ALIGNMENT = 8  # elements, in 16 bytes
_WORKSPACE_BYTES = 256 << 20


def suits(device: torch.device) -> bool:
    return device.type == "cuda" and limits_of(device).target in ("sm_90", "sm_100") and not sglang_kernel.obstacle()


def pool_rows(caches: list[Tensor]) -> Tensor | None:
    """A view [rows, 1, dim] of the KV pool in which each key of these caches is a row, if there is one."""
    storage, dim = caches[0].untyped_storage(), caches[0].shape[2]
    start = caches[0].storage_offset() % dim
    if start % _ALIGNMENT or not all(
        cache.dtype == torch.bfloat16
        and cache.untyped_storage() is storage
        and (cache.shape[2], cache.storage_offset() % dim, cache.stride(0) % dim) == (dim, start, 0)
        for cache in caches
    ):
        return None
    return caches[0].as_strided(((storage.nbytes() // 2 - start) // dim, 1, dim), (dim, dim, 1), start)


def sparse_attention(
    q: Tensor,
    q_rope: Tensor | None,
    places: Places,
    scale: float,
    sinks: Tensor | None,
    keys: KeySet,
    more_keys: KeySet | None = None,
) -> Tensor:
    sets = [each for each in (keys, more_keys) if each is not None]
    is_paged = all(each.hot is None for each in sets)
    if not (is_paged and _takes(q, q_rope)) or (pool := pool_rows([each.field.cache for each in sets])) is None:
        return fused.sparse_attention(q, q_rope, places, scale, sinks, keys, more_keys)
    (tokens, heads, _), dim = q.shape, pool.shape[2]
    padded_heads, width = cdiv(heads, _HEAD_TILE) * _HEAD_TILE, sum(each.limit for each in sets)
    width += -width % _KEY_MULTIPLE
    is_ready = q.shape[1:] == (padded_heads, dim) and q.is_contiguous() and q.storage_offset() % _ALIGNMENT == 0
    sinks = sinks if sinks is None or heads == padded_heads else pad(sinks, (0, padded_heads - heads))

    def attend(part: slice) -> Tensor:
        count = len(own := q[part])
        queries = own if is_ready else q.new_empty((count, padded_heads, dim))
        indices, lengths = (q.new_empty(shape, dtype=torch.int32) for shape in ((count, 1, width), (count,)))
        rope = (None, 0, 0) if q_rope is None else (q_rope[part], *q_rope.stride()[:2])
        _prepare_tokens[(count,)](
            *(own, *q.stride()[:2], *rope, None if is_ready else queries, *places.take(part), indices, lengths, width),
            *_set_arguments(keys, part),
            *_set_arguments(more_keys, part),
            HEADS=heads,
            PADDED_HEADS=padded_heads,
            DIM=_VALUE_DIM,
            ROPE_DIM=dim - _VALUE_DIM,
            **pdl_options(),
        )
        forward = import_module("sgl_kernel.flash_mla").flash_mla_sparse_fwd
        attended: Tensor = forward(queries, pool, indices, scale, _VALUE_DIM, sinks, lengths)[0]
        return attended[:, :heads]

    pieces = cdiv(tokens, max(1, _WORKSPACE_BYTES // (2 * padded_heads * (dim + _VALUE_DIM) + 4 * width)))
    if pieces == 1:
        return attend(slice(None)).contiguous()
    out, step = q.new_empty(q.shape), cdiv(tokens, pieces)
    for start in range(0, tokens, step):
        out[start : start + step] = attend(slice(start, start + step))
    return out


def _takes(q: Tensor, q_rope: Tensor | None) -> bool:
    """It gives a token's tile of heads to one SM, and never splits keys, so it must have work for most of the SMs."""
    tokens, heads, dim = q.shape
    has_sizes = dim == _VALUE_DIM and heads <= _MAX_HEADS and (q_rope is None or q_rope.shape[2] == _ROPE_DIM)
    return has_sizes and q.dtype == torch.bfloat16 and 2 * tokens * cdiv(heads, _HEAD_TILE) > sm_count(q.device)


def _set_arguments(keys: KeySet | None, part: slice) -> tuple[Tensor | int | None, ...]:
    """A set as the kernel takes it, with its place in the pool counted in rows."""
    if keys is None:
        return None, 0, 0, 0, None, 0, 1, 1
    (cache, table, page_size, ratio), chosen = keys.field, None if keys.chosen is None else keys.chosen[part]
    first_row, block_rows = cache.storage_offset() // cache.shape[2], cache.stride(0) // cache.shape[2]
    return table, table.stride(0), first_row, block_rows, chosen, keys.limit, page_size, ratio


@jit(
    *("rows", "positions", "firsts", "table", "table_stride", "first_row", "chosen", "limit"),
    *("more_table", "more_table_stride", "more_first_row", "more_chosen", "more_limit"),
)
def _prepare_tokens(
    q: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    q_rope: tl.tensor | None,
    rope_stride: tl.tensor,
    rope_head_stride: tl.tensor,
    queries: tl.tensor | None,
    rows: tl.tensor,
    positions: tl.tensor,
    firsts: tl.tensor | None,
    indices: tl.tensor,
    lengths: tl.tensor,
    width: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    first_row: tl.tensor,
    block_rows: tl.tensor,
    chosen: tl.tensor | None,
    limit: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    RATIO: tl.constexpr,
    more_table: tl.tensor | None,
    more_table_stride: tl.tensor,
    more_first_row: tl.tensor,
    more_block_rows: tl.tensor,
    more_chosen: tl.tensor | None,
    more_limit: tl.tensor,
    MORE_PAGE_SIZE: tl.constexpr,
    MORE_RATIO: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    PDL: tl.constexpr,
    BLOCK_HEADS: tl.constexpr = 16,
    BLOCK_KEYS: tl.constexpr = 1024,
) -> None:
    """Lists the rows of a token's keys, and then -1. It also joins its queries' parts, and pads them with zeros."""
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    row, listed = tl.load(rows + token), indices + token * width
    count = _list_rows(
        listed, token, positions, firsts,
        table + row * table_stride, first_row, block_rows, chosen, limit, PAGE_SIZE, RATIO, BLOCK_KEYS,
    )  # fmt: skip
    if more_table is not None:
        count += _list_rows(
            listed + count, token, positions, firsts, more_table + row * more_table_stride,
            more_first_row, more_block_rows, more_chosen, more_limit, MORE_PAGE_SIZE, MORE_RATIO, BLOCK_KEYS,
        )  # fmt: skip
    tl.store(lengths + token, count)
    # On sm_100 it loads rows past the length too, and a NaN among them would reach the result.
    for done in range(count, width, BLOCK_KEYS):
        place = done + tl.arange(0, BLOCK_KEYS)
        tl.store(listed + place, -1, place < width)

    if queries is not None:
        for first_head in range(0, PADDED_HEADS, BLOCK_HEADS):
            head, dim = (first_head + tl.arange(0, BLOCK_HEADS)[:, None]).to(tl.int64), tl.arange(0, DIM)[None, :]
            target = queries + (token * PADDED_HEADS + head) * (DIM + ROPE_DIM)
            tl.store(target + dim, tl.load(q + token * q_stride + head * q_head_stride + dim, head < HEADS, other=0.0))
            if q_rope is not None:
                rope_dim = tl.arange(0, ROPE_DIM)[None, :]
                source = q_rope + token * rope_stride + head * rope_head_stride + rope_dim
                tl.store(target + DIM + rope_dim, tl.load(source, head < HEADS, other=0.0))


@jit()
def _list_rows(
    listed: tl.tensor,
    token: tl.tensor,
    positions: tl.tensor,
    firsts: tl.tensor | None,
    blocks: tl.tensor,
    first_row: tl.tensor,
    block_rows: tl.tensor,
    chosen: tl.tensor | None,
    limit: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    RATIO: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tl.tensor:
    """Writes the rows of a token's keys in one set, and returns how many they are."""
    first, stop = visible_keys(positions, firsts, token, RATIO)
    count = tl.maximum(tl.minimum(stop - first, limit), 0)
    for done in range(0, count, BLOCK_KEYS):
        place = done + tl.arange(0, BLOCK_KEYS)
        present = place < count
        number = stop - count + place if chosen is None else tl.load(chosen + token * limit + place, present, other=0)
        found = first_row + key_offsets(blocks, number, present, block_rows, PAGE_SIZE, RATIO, 1)
        tl.store(listed + place, found.to(tl.int32), present)
    return count

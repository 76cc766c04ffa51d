"""The compressor of DeepSeek-V4, in Triton. One launch caches every token's inputs, and a second pools them."""

import triton.language as tl
from torch import Tensor

from baton_kernel.cache_access import field_arguments, key_offsets
from baton_kernel.launch import cdiv, jit, next_power_of_2
from baton_kernel.paged_field import PagedField, Places
from baton_kernel.pdl import await_inputs, pdl_options

_TILE_ELEMENTS = 4096


def compress(inputs: Tensor, bias: Tensor, places: Places, own: PagedField, earlier: PagedField | None) -> Tensor:
    (tokens, _, pairs, dim), block_members = inputs.shape, next_power_of_2(len(bias))
    out, block_dim = inputs.new_empty((tokens, dim)), min(next_power_of_2(dim), max(1, _TILE_ELEMENTS // block_members))
    for pools in (False, True):
        _compress[(tokens, cdiv(dim, block_dim))](
            *(inputs, *inputs.stride()[:3], bias, places.rows, places.positions, out),
            *field_arguments(own)[:4],
            *field_arguments(earlier)[:4],
            POOLS=pools,
            PAGE_SIZE=own.page_size,
            RATIO=len(bias),
            PAIRS=pairs,
            DIM=dim,
            BLOCK_MEMBERS=block_members,
            BLOCK_DIM=block_dim,
            **pdl_options(),
        )
    return out


@jit("rows", "positions", "table", "table_stride", "earlier_table", "earlier_table_stride")
def _compress(
    inputs: tl.tensor,
    token_stride: tl.tensor,
    gate_stride: tl.tensor,
    pair_stride: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    block_stride: tl.tensor,
    table_stride: tl.tensor,
    earlier_cache: tl.tensor | None,
    earlier_table: tl.tensor | None,
    earlier_block_stride: tl.tensor,
    earlier_table_stride: tl.tensor,
    POOLS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    RATIO: tl.constexpr,
    PAIRS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_MEMBERS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_DIM + tl.arange(0, BLOCK_DIM)
    row, position = tl.load(rows + token), tl.load(positions + token)
    blocks = table + row * table_stride
    if not POOLS:
        source = inputs + token * token_stride + column
        _keep(
            source + (PAIRS - 1) * pair_stride,
            gate_stride,
            cache,
            blocks,
            block_stride,
            position,
            column,
            PAGE_SIZE,
            DIM,
        )
        if earlier_cache is not None:
            blocks = earlier_table + row * earlier_table_stride
            _keep(source, gate_stride, earlier_cache, blocks, earlier_block_stride, position, column, PAGE_SIZE, DIM)
        return
    if (position + 1) % RATIO != 0:
        tl.store(out + token * DIM + column, 0.0, column < DIM)
        return

    member = tl.arange(0, BLOCK_MEMBERS)[:, None]
    biases, first = bias + member * (PAIRS * DIM) + column[None, :], position + 1 - RATIO
    values, gates = _group(
        cache, blocks, block_stride, first, member, column, biases + (PAIRS - 1) * DIM, PAGE_SIZE, RATIO, DIM
    )
    peak = tl.max(gates, 0)
    if earlier_cache is not None:
        earlier_values, earlier_gates = _group(
            earlier_cache, earlier_table + row * earlier_table_stride, earlier_block_stride, first - RATIO, member,
            column, biases, PAGE_SIZE, RATIO, DIM,
        )  # fmt: skip
        peak = tl.maximum(peak, tl.max(earlier_gates, 0))
    weights = tl.exp(gates - peak[None, :])
    weighted = weights * values
    if earlier_cache is not None:
        earlier_weights = tl.exp(earlier_gates - peak[None, :])
        weights, weighted = weights + earlier_weights, weighted + earlier_weights * earlier_values
    mean = tl.sum(weighted, 0) / tl.sum(weights, 0)
    tl.store(out + token * DIM + column, mean.to(out.dtype.element_ty), column < DIM)


@jit()
def _keep(
    source: tl.tensor,
    gate_stride: tl.tensor,
    cache: tl.tensor,
    blocks: tl.tensor,
    block_stride: tl.tensor,
    position: tl.tensor,
    column: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    target = cache + key_offsets(blocks, position, position >= 0, block_stride, PAGE_SIZE, 1, 2 * DIM) + column
    tl.store(target, tl.load(source, column < DIM), column < DIM)
    tl.store(target + DIM, tl.load(source + gate_stride, column < DIM), column < DIM)


@jit()
def _group(
    cache: tl.tensor,
    blocks: tl.tensor,
    block_stride: tl.tensor,
    first: tl.tensor,
    member: tl.tensor,
    column: tl.tensor,
    biases: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    RATIO: tl.constexpr,
    DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The values and the biased gates of the group that begins at `first`. One before the sequence has no weight."""
    present = (member < RATIO) & (first >= 0)
    source = cache + key_offsets(blocks, first + member, present, block_stride, PAGE_SIZE, 1, 2 * DIM) + column[None, :]
    inside = present & (column < DIM)[None, :]
    gates = tl.load(source + DIM, inside, other=0.0).to(tl.float32) + tl.load(biases, inside, other=0.0)
    return tl.load(source, inside, other=0.0).to(tl.float32), tl.where(present, gates, -float("inf"))

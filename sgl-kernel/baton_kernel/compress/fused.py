"""The compressor of DeepSeek-V4, in Triton. One launch caches every token's inputs, and a second pools them."""

from collections.abc import Sequence

import triton.language as tl
from torch import Tensor

from baton_kernel.cache_access import key_offsets
from baton_kernel.launch import cdiv, jit, next_power_of_2
from baton_kernel.paged_field import PagedField, Places
from baton_kernel.pdl import await_inputs, pdl_options

_TILE_ELEMENTS = 4096


def compress(inputs: Tensor, bias: Tensor, places: Places, fields: Sequence[PagedField]) -> Tensor:
    (tokens, count, dim), block_members = inputs.shape, next_power_of_2(len(bias))
    out, block_dim = inputs.new_empty((tokens, dim)), min(next_power_of_2(dim), max(1, _TILE_ELEMENTS // block_members))
    own, earlier = fields[count // 2 - 1 :: count // 2], fields[::2]  # without overlap, no kernel reads the second
    for pools in (False, True):
        _compress[(tokens, cdiv(dim, block_dim))](
            *(inputs, *inputs.stride()[:2], bias, places.rows, places.positions, out),
            *(tensor for field in (*own, earlier[0], earlier[-1]) for tensor in (field.cache, field.table)),
            *(own[0].cache.stride(0), own[0].table.stride(0)),
            POOLS=pools,
            PAGE_SIZE=own[0].page_size,
            RATIO=len(bias),
            PAIRS=count // 2,
            DIM=dim,
            BLOCK_MEMBERS=block_members,
            BLOCK_DIM=block_dim,
            **pdl_options(),
        )
    return out


@jit("rows", "positions", "value_table", "gate_table", "earlier_value_table", "earlier_gate_table", "table_stride")
def _compress(
    inputs: tl.tensor,
    token_stride: tl.tensor,
    input_stride: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    value_cache: tl.tensor,
    value_table: tl.tensor,
    gate_cache: tl.tensor,
    gate_table: tl.tensor,
    earlier_value_cache: tl.tensor,
    earlier_value_table: tl.tensor,
    earlier_gate_cache: tl.tensor,
    earlier_gate_table: tl.tensor,
    block_stride: tl.tensor,
    table_stride: tl.tensor,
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
    row, position = tl.load(rows + token) * table_stride, tl.load(positions + token)
    if not POOLS:
        values = inputs + token * token_stride + column
        gates, own = values + PAIRS * input_stride, (PAIRS - 1) * input_stride
        _keep(values + own, value_cache, value_table + row, block_stride, position, column, PAGE_SIZE, DIM)
        _keep(gates + own, gate_cache, gate_table + row, block_stride, position, column, PAGE_SIZE, DIM)
        if PAIRS == 2:
            _keep(
                values, earlier_value_cache, earlier_value_table + row, block_stride, position, column, PAGE_SIZE, DIM
            )
            _keep(gates, earlier_gate_cache, earlier_gate_table + row, block_stride, position, column, PAGE_SIZE, DIM)
        return
    if (position + 1) % RATIO != 0:
        tl.store(out + token * DIM + column, 0.0, column < DIM)
        return

    member = tl.arange(0, BLOCK_MEMBERS)[:, None]
    biases, first = bias + member * (PAIRS * DIM) + column[None, :], position + 1 - RATIO
    own_values, own_gates = _group(
        value_cache, value_table + row, gate_cache, gate_table + row, block_stride, first, member, column,
        biases + (PAIRS - 1) * DIM, PAGE_SIZE, RATIO, DIM,
    )  # fmt: skip
    peak = tl.max(own_gates, 0)
    if PAIRS == 2:
        earlier_values, earlier_gates = _group(
            earlier_value_cache, earlier_value_table + row, earlier_gate_cache, earlier_gate_table + row, block_stride,
            first - RATIO, member, column, biases, PAGE_SIZE, RATIO, DIM,
        )  # fmt: skip
        peak = tl.maximum(peak, tl.max(earlier_gates, 0))
    weights = tl.exp(own_gates - peak[None, :])
    weighted = weights * own_values
    if PAIRS == 2:
        earlier_weights = tl.exp(earlier_gates - peak[None, :])
        weights, weighted = weights + earlier_weights, weighted + earlier_weights * earlier_values
    mean = tl.sum(weighted, 0) / tl.sum(weights, 0)
    tl.store(out + token * DIM + column, mean.to(out.dtype.element_ty), column < DIM)


@jit()
def _keep(
    source: tl.tensor,
    cache: tl.tensor,
    blocks: tl.tensor,
    block_stride: tl.tensor,
    position: tl.tensor,
    column: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    target = cache + key_offsets(blocks, position, position >= 0, block_stride, PAGE_SIZE, 1, DIM) + column
    tl.store(target, tl.load(source, column < DIM), column < DIM)


@jit()
def _group(
    value_cache: tl.tensor,
    value_blocks: tl.tensor,
    gate_cache: tl.tensor,
    gate_blocks: tl.tensor,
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
    values = value_cache + key_offsets(value_blocks, first + member, present, block_stride, PAGE_SIZE, 1, DIM)
    gates = gate_cache + key_offsets(gate_blocks, first + member, present, block_stride, PAGE_SIZE, 1, DIM)
    inside = present & (column < DIM)[None, :]
    biased = tl.load(gates + column[None, :], inside, other=0.0).to(tl.float32) + tl.load(biases, inside, other=0.0)
    return tl.load(values + column[None, :], inside, other=0.0).to(tl.float32), tl.where(present, biased, -float("inf"))

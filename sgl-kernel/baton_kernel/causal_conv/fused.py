"""The causal conv1d for prefill, in Triton.

A program takes a tile of one sequence's tokens. The first tile follows on from the tail (the conv state), and also
moves the tail on. So one program alone reads and writes a channel's tail.
"""

import triton.language as tl
from torch import Tensor

from baton_kernel.fused_delta_net import activation, block_of, load_gains, load_tail
from baton_kernel.launch import cdiv, jit
from baton_kernel.pdl import await_inputs, pdl_options
from baton_kernel.query_tiles import count_tiles, locate_tile

_BLOCK_TOKENS = 16
_BLOCK_CHANNELS = 256


def causal_conv(
    x: Tensor, weight: Tensor, pool: Tensor, table: Tensor, offsets: Tensor, rows: Tensor, starts: Tensor
) -> Tensor:
    tokens, batch, (channels, width) = x.shape[0], rows.shape[0], weight.shape
    block_tokens = max(_BLOCK_TOKENS, width - 1)  # so that no tile but the first reaches back to the tail
    out = x.new_empty(x.shape)
    _convolve_tile[(count_tiles(tokens, batch, block_tokens) * cdiv(channels, _BLOCK_CHANNELS),)](
        x, weight, pool, table, offsets, rows, starts, out, batch, x.stride(0), weight.stride(0), table.stride(0),
        CHANNELS=channels, WIDTH=width, BLOCK_ELEMENTS=pool.shape[1], BLOCK_CHANNELS=_BLOCK_CHANNELS,
        BLOCK_TOKENS=block_tokens, num_warps=1, **pdl_options(),
    )  # fmt: skip
    return out


@jit("table", "offsets", "rows", "query_starts", "batch", "table_stride")
def _convolve_tile(
    x: tl.tensor,
    weight: tl.tensor,
    pool: tl.tensor,
    table: tl.tensor,
    offsets: tl.tensor,
    rows: tl.tensor,
    query_starts: tl.tensor,
    out: tl.tensor,
    batch: tl.tensor,
    x_stride: tl.tensor,
    weight_stride: tl.tensor,
    table_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ELEMENTS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    kept: tl.constexpr = WIDTH - 1
    across: tl.constexpr = (CHANNELS + BLOCK_CHANNELS - 1) // BLOCK_CHANNELS
    channel = tl.program_id(0) % across * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    inside = channel < CHANNELS
    sequence, skipped = locate_tile(tl.program_id(0) // across, query_starts, batch, 1, BLOCK_TOKENS)
    first = tl.load(query_starts + sequence).to(tl.int64) + skipped
    left, row = (tl.load(query_starts + sequence + 1) - first).to(tl.int32), tl.load(rows + sequence)
    if left <= 0:
        return

    if skipped == 0:
        offset = tl.load(offsets + channel, inside, other=0)
        inputs, places, live = load_tail(pool, table, table_stride, row, offset, inside, WIDTH, BLOCK_ELEMENTS)
        tl.debug_barrier()  # The thread that stores a value need not be the one that loaded it.
        for age in tl.static_range(kept):
            token = left - kept + age  # if negative, it is in the old tail
            value = tl.load(x + (first + token) * x_stride + channel, live & (token >= 0), other=0.0)
            for old in tl.static_range(age + 1, kept):
                value = tl.where(token == old - kept, inputs[old], value)
            tl.store(places[age], value, live)
    else:
        inputs = []
        for step in tl.static_range(-kept, 0):
            inputs += [tl.load(x + (first + step) * x_stride + channel, inside, other=0.0)]

    # Every load comes before the first store, so that all are in flight together.
    for step in tl.static_range(BLOCK_TOKENS):
        inputs += [tl.load(x + (first + step) * x_stride + channel, inside & (step < left), other=0.0)]
    gains = load_gains(weight, weight_stride, channel, inside, WIDTH)
    is_live = block_of(table, table_stride, row, tl.load(offsets), True, BLOCK_ELEMENTS) >= 0
    for step in tl.static_range(BLOCK_TOKENS):
        result = tl.where(is_live, activation(inputs[step : step + WIDTH], gains, WIDTH), 0.0)
        tl.store(out + (first + step) * CHANNELS + channel, result, inside & (step < left))

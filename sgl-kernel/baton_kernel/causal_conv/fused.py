"""The causal conv1d for prefill, in Triton.

A first pass convolves the batch as if it were one sequence, which is wrong only for the first width - 1 tokens of each.
A second pass does those from the tail (the conv state), and moves the tail on. So one program alone reads and writes a
channel's tail.
"""

import triton.language as tl
from torch import Tensor

from baton_kernel.fused_delta_net import activation, load_gains, load_tail
from baton_kernel.launch import cdiv, jit

_BLOCK_TOKENS = 16
_BLOCK_CHANNELS = 256


def causal_conv(
    x: Tensor, weight: Tensor, pool: Tensor, table: Tensor, offsets: Tensor, rows: Tensor, starts: Tensor, longest: int
) -> Tensor:
    tokens, (channels, width) = x.shape[0], weight.shape
    out = x.new_empty(x.shape)
    tiles_across = cdiv(channels, _BLOCK_CHANNELS)
    sizes = {"CHANNELS": channels, "WIDTH": width, "BLOCK_CHANNELS": _BLOCK_CHANNELS}
    if longest >= width:
        _convolve_batch[(tiles_across, cdiv(tokens, _BLOCK_TOKENS))](
            x, weight, out, tokens, x.stride(0), weight.stride(0), BLOCK_TOKENS=_BLOCK_TOKENS, num_warps=1, **sizes
        )
    _convolve_from_tail[(tiles_across, rows.shape[0])](
        x,
        weight,
        pool,
        table,
        offsets,
        rows,
        starts,
        out,
        x.stride(0),
        weight.stride(0),
        table.stride(0),
        BLOCK_ELEMENTS=pool.shape[1],
        num_warps=_BLOCK_CHANNELS // 32,
        **sizes,
    )
    return out


@jit("tokens")
def _convolve_batch(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    x_stride: tl.tensor,
    weight_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    channel = tl.program_id(0) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    inside = channel < CHANNELS
    first = tl.program_id(1).to(tl.int64) * BLOCK_TOKENS

    # Every load comes before the first store, so that all are in flight together.
    inputs = []
    for step in tl.static_range(1 - WIDTH, BLOCK_TOKENS):
        token = first + step
        inputs += [tl.load(x + token * x_stride + channel, inside & (token >= 0) & (token < tokens), other=0.0)]
    gains = load_gains(weight, weight_stride, channel, inside, WIDTH)
    for step in tl.static_range(BLOCK_TOKENS):
        result = activation(inputs[step : step + WIDTH], gains, WIDTH)
        tl.store(out + (first + step) * CHANNELS + channel, result, inside & (first + step < tokens))


@jit("table", "offsets", "rows", "query_starts", "table_stride")
def _convolve_from_tail(
    x: tl.tensor,
    weight: tl.tensor,
    pool: tl.tensor,
    table: tl.tensor,
    offsets: tl.tensor,
    rows: tl.tensor,
    query_starts: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    weight_stride: tl.tensor,
    table_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_ELEMENTS: tl.constexpr,
) -> None:
    kept: tl.constexpr = WIDTH - 1
    channel = tl.program_id(0) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    inside = channel < CHANNELS
    sequence = tl.program_id(1).to(tl.int64)
    start = tl.load(query_starts + sequence).to(tl.int64)
    length = (tl.load(query_starts + sequence + 1) - start).to(tl.int32)
    inputs, outputs = x + start * x_stride + channel, out + start * CHANNELS + channel
    gains = load_gains(weight, weight_stride, channel, inside, WIDTH)

    row, offset = tl.load(rows + sequence), tl.load(offsets + channel, inside, other=0)
    tail, places, live = load_tail(pool, table, table_stride, row, offset, inside, WIDTH, BLOCK_ELEMENTS)

    for step in range(tl.minimum(length, kept)):
        tail += [tl.load(inputs + step * x_stride, live, other=0.0)]
        tl.store(outputs + step * CHANNELS, activation(tail, gains, WIDTH), inside)
        tail = tail[1:]

    tl.debug_barrier()  # The thread that stores a value need not be the one that loaded it.
    for age in tl.static_range(kept):
        newest = inputs + (length - kept + age) * x_stride.to(tl.int64)
        tl.store(places[age], tl.load(newest, live & (length > kept), other=tail[age]), live)

    is_padding = inside & ~live
    for step in range(kept, length * tl.max(is_padding.to(tl.int32), 0)):
        tl.store(out + (start + step) * CHANNELS + channel, 0.0, is_padding)

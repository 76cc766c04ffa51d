"""The causal conv1d for decode and draft verification, in Triton.

The programs of a run's first token take all of it, so one program alone reads and writes a channel's tail.
"""

import triton.language as tl
from torch import Tensor

from baton_kernel.fused_delta_net import activation, load_gains, load_tail, run_at
from baton_kernel.launch import cdiv, jit
from baton_kernel.pdl import await_inputs, pdl_options

_BLOCK_CHANNELS = 256


def causal_conv_runs(
    x: Tensor, weight: Tensor, pool: Tensor, table: Tensor, offsets: Tensor, rows: Tensor, longest: int, keeps_all: bool
) -> Tensor:
    tokens, (channels, width) = x.shape[0], weight.shape
    out = x.new_empty(x.shape)
    _convolve_run[(cdiv(channels, _BLOCK_CHANNELS), tokens)](
        x,
        weight,
        pool,
        table,
        offsets,
        rows,
        out,
        longest if keeps_all else 1,
        x.stride(0),
        weight.stride(0),
        table.stride(0),
        CHANNELS=channels,
        WIDTH=width,
        LONGEST=longest,
        BLOCK_CHANNELS=_BLOCK_CHANNELS,
        BLOCK_ELEMENTS=pool.shape[1],
        num_warps=_BLOCK_CHANNELS // 32,
        **pdl_options(),
    )
    return out


@jit("table", "offsets", "rows", "max_kept", "table_stride")
def _convolve_run(
    x: tl.tensor,
    weight: tl.tensor,
    pool: tl.tensor,
    table: tl.tensor,
    offsets: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    max_kept: tl.tensor,
    x_stride: tl.tensor,
    weight_stride: tl.tensor,
    table_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    LONGEST: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_ELEMENTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    channel = tl.program_id(0) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    inside = channel < CHANNELS
    first = tl.program_id(1).to(tl.int64)
    gains = load_gains(weight, weight_stride, channel, inside, WIDTH)
    await_inputs(PDL)
    offset = tl.load(offsets + channel, inside, other=0)
    row, length = run_at(rows, first, tl.num_programs(1), LONGEST)
    if length == 0:
        return

    # Each token's input is loaded a step ahead, and the first's while the tail is being found.
    newest = tl.load(x + first * x_stride + channel, inside, other=0.0)
    tail, places, live = load_tail(pool, table, table_stride, row, offset, inside, WIDTH, BLOCK_ELEMENTS)
    tl.debug_barrier()  # The thread that stores a value need not be the one that loaded it.
    for step in range(length):
        token = first + step
        tail += [newest]
        newest = tl.load(x + (token + 1) * x_stride + channel, inside & (step + 1 < length), other=0.0)
        tl.store(out + token * CHANNELS + channel, tl.where(live, activation(tail, gains, WIDTH), 0.0), inside)
        tail = tail[1:]
        if step + 1 == tl.minimum(length, max_kept):
            for age in tl.static_range(WIDTH - 1):
                tl.store(places[age], tail[age], live)

"""Device functions of the causal conv1d kernels. A window, a tail and the gains are lists of channel vectors."""

import triton.language as tl

from baton_kernel.fused_paged_state import block_of
from baton_kernel.launch import jit


@jit()
def load_gains(
    weight: tl.tensor, weight_stride: tl.tensor, channel: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr
) -> list[tl.tensor]:
    gains = []
    for tap in tl.static_range(WIDTH):
        gains += [tl.load(weight + channel * weight_stride + tap, inside, other=0.0).to(tl.float32)]
    return gains


@jit()
def activation(window: list[tl.tensor], gains: list[tl.tensor], WIDTH: tl.constexpr) -> tl.tensor:
    dtype = window[0].dtype
    total = window[0].to(tl.float32) * gains[0]
    for tap in tl.static_range(1, WIDTH):
        total += window[tap].to(tl.float32) * gains[tap]
    rounded = total.to(dtype).to(tl.float32)
    return (rounded / (1.0 + tl.exp(-rounded))).to(dtype)


@jit()
def load_tail(
    pool: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    row: tl.tensor,
    offset: tl.tensor,
    inside: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_ELEMENTS: tl.constexpr,
) -> tuple[list[tl.tensor], list[tl.tensor], tl.tensor]:
    """Returns the tail, oldest value first, its places, and which channels are not padding. The others' are zeros."""
    live = inside
    places = []
    for age in tl.static_range(WIDTH - 1):
        item = offset.to(tl.uint32) + age
        block = block_of(table, table_stride, row, item, inside, BLOCK_ELEMENTS)
        places += [pool + block * BLOCK_ELEMENTS + item % BLOCK_ELEMENTS]
        live &= block >= 0
    tail = []
    for age in tl.static_range(WIDTH - 1):
        tail += [tl.load(places[age], live, other=0.0)]
    return tail, places, live

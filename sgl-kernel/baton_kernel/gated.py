"""The gated activation kernel (SwiGLU and GeGLU) behind `silu_and_mul` and `gelu_and_mul`."""

import math

import triton.language as tl
from torch import Tensor

from baton_kernel.launch import cdiv, jit, next_power_of_2
from baton_kernel.pdl import await_inputs, pdl_options

_TILE_ELEMENTS = 1024
_GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))


def activate_and_mul(x: Tensor, *, gelu: bool) -> Tensor:
    tokens, width = x.shape[0], x.shape[1] // 2
    out = x.new_empty((tokens, width))
    block_width = min(_TILE_ELEMENTS, next_power_of_2(width))
    block_tokens = _TILE_ELEMENTS // block_width
    _activate_and_mul[(cdiv(tokens, block_tokens) * cdiv(width, block_width),)](
        x,
        out,
        tokens,
        x.stride(0),
        GELU=gelu,
        WIDTH=width,
        BLOCK_TOKENS=block_tokens,
        BLOCK_WIDTH=block_width,
        **pdl_options(),
    )
    return out


@jit("tokens")
def _activate_and_mul(
    x: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    x_stride: tl.tensor,
    GELU: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    tiles_across: tl.constexpr = (WIDTH + BLOCK_WIDTH - 1) // BLOCK_WIDTH
    tile = tl.program_id(0)
    token = ((tile // tiles_across).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS))[:, None]
    column = (tile % tiles_across * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH))[None, :]
    inside = (token < tokens) & (column < WIDTH)

    gate = tl.load(x + token * x_stride + column, inside, other=0.0)
    up = tl.load(x + token * x_stride + WIDTH + column, inside, other=0.0)
    tl.store(out + token * WIDTH + column, gate_with(gate, up, GELU), inside)


@jit()
def gate_with(gate: tl.tensor, up: tl.tensor, GELU: tl.constexpr) -> tl.tensor:
    wide = gate.to(tl.float32)
    # As (1 + tanh(z)) / 2 is sigmoid(2 z), both activations are the gate times a sigmoid.
    logit = _GELU_SLOPE * (wide + 0.044715 * wide * wide * wide) if GELU else wide
    activated = (wide / (1.0 + tl.exp(-logit))).to(gate.dtype).to(tl.float32)
    return (activated * up.to(tl.float32)).to(gate.dtype)

"""The mixing of residual streams by hyper-connections, in Triton."""

import triton.language as tl
from torch import Tensor

from baton_kernel.launch import cdiv, jit, next_power_of_2
from baton_kernel.pdl import await_inputs, pdl_options

_TILE_ELEMENTS = 1024


def mix_streams(x: Tensor, weights: Tensor, term: Tensor | None = None, gains: Tensor | None = None) -> Tensor:
    tokens, streams, outputs = weights.shape
    hidden = x.shape[1] // streams
    out, block_hidden = x.new_empty((tokens, outputs * hidden)), min(_TILE_ELEMENTS, next_power_of_2(hidden))
    block_tokens = _TILE_ELEMENTS // block_hidden
    _mix_streams[(cdiv(tokens, block_tokens), cdiv(hidden, block_hidden))](
        *(x, x.stride(0), weights, *weights.stride()[:2], out, tokens),
        *((None, 0, None, 0) if term is None or gains is None else (term, term.stride(0), gains, gains.stride(0))),
        STREAMS=streams,
        OUTPUTS=outputs,
        HIDDEN=hidden,
        BLOCK_OUTPUTS=next_power_of_2(outputs),
        BLOCK_TOKENS=block_tokens,
        BLOCK_HIDDEN=block_hidden,
        **pdl_options(),
    )
    return out


@jit("weights", "weights_stride", "tokens", "gains", "gains_stride")
def _mix_streams(
    x: tl.tensor,
    x_stride: tl.tensor,
    weights: tl.tensor,
    weights_stride: tl.tensor,
    weights_step: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    term: tl.tensor | None,
    term_stride: tl.tensor,
    gains: tl.tensor | None,
    gains_stride: tl.tensor,
    STREAMS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_HIDDEN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token = (tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS))[:, None]
    output = tl.arange(0, BLOCK_OUTPUTS)[None, :]
    column = (tl.program_id(1) * BLOCK_HIDDEN + tl.arange(0, BLOCK_HIDDEN))[None, :]
    has_output, has_column = (token < tokens) & (output < OUTPUTS), (token < tokens) & (column < HIDDEN)
    total = tl.zeros((BLOCK_TOKENS, BLOCK_OUTPUTS, BLOCK_HIDDEN), tl.float32)
    for stream in tl.static_range(STREAMS):
        weight = weights + token * weights_stride + stream * weights_step + output
        total += _outer(weight, has_output, x + token * x_stride + stream * HIDDEN + column, has_column)
    if term is not None:
        total += _outer(
            gains + token * gains_stride + output, has_output, term + token * term_stride + column, has_column
        )
    target = out + (token * OUTPUTS + output)[:, :, None] * HIDDEN + column[:, None, :]
    tl.store(target, total.to(out.dtype.element_ty), has_output[:, :, None] & has_column[:, None, :])


@jit()
def _outer(weights: tl.tensor, has_output: tl.tensor, x: tl.tensor, has_column: tl.tensor) -> tl.tensor:
    """Each token's outer product. Loaded in three dimensions, a weight would be loaded again for each column."""
    return (
        tl.load(weights, has_output, other=0.0)[:, :, None]
        * tl.load(x, has_column, other=0.0).to(tl.float32)[:, None, :]
    )

"""The gated RMSNorm of a gated delta net, in Triton."""

import triton.language as tl
from torch import Tensor

from baton_kernel.add_rms_norm.fused import inverse_root
from baton_kernel.launch import cdiv, jit, next_power_of_2
from baton_kernel.pdl import await_inputs, pdl_options

_TILE_ELEMENTS = 2048


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    tokens, heads, dim = x.shape
    out = x.new_empty((tokens, heads * dim))
    block_dim = next_power_of_2(dim)
    block_heads = cdiv(_TILE_ELEMENTS, block_dim)
    _gated_rms_norm[(cdiv(tokens * heads, block_heads),)](
        x,
        gate,
        weight,
        out,
        tokens,
        *x.stride()[:2],
        gate.stride(0),
        eps,
        HEADS=heads,
        DIM=dim,
        BLOCK_HEADS=block_heads,
        BLOCK_DIM=block_dim,
        **pdl_options(),
    )
    return out


@jit("tokens")
def _gated_rms_norm(
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    x_stride: tl.tensor,
    x_head_stride: tl.tensor,
    gate_stride: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    dtype = out.dtype.element_ty
    index = (tl.program_id(0).to(tl.int64) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    token, head = index // HEADS, index % HEADS
    dim = tl.arange(0, BLOCK_DIM)[None, :]
    inside = (token < tokens) & (dim < DIM)

    gain = tl.load(weight + dim, dim < DIM, other=0.0).to(tl.float32)
    await_inputs(PDL)
    wide = tl.load(x + token * x_stride + head * x_head_stride + dim, inside, other=0.0).to(tl.float32)
    opening = tl.load(gate + token * gate_stride + head * DIM + dim, inside, other=0.0).to(tl.float32)
    inverse_rms = inverse_root(tl.sum(wide * wide, 1) / DIM + eps)[:, None]
    normed = ((wide * inverse_rms).to(dtype).to(tl.float32) * gain).to(dtype).to(tl.float32)
    tl.store(out + index * DIM + dim, (normed * (opening / (1.0 + tl.exp(-opening)))).to(dtype), inside)

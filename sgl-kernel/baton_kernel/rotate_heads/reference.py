"""A norm and RoPE on any part of each head, with an optional cache write, in torch."""

from typing import NamedTuple

import torch
from torch import Tensor

from baton_kernel.add_rms_norm.reference import inverse_root
from baton_kernel.paged_field import PagedField, Places


class Rope(NamedTuple):
    """Which dimensions of a head RoPE rotates, and how."""

    cos_sin: Tensor  # as in `rope_and_cache`
    start: int  # the first of them
    interleaved: bool  # neighbours are paired, and not a dimension of each half
    is_inverse: bool = False


class HeadNorm(NamedTuple):
    """An RMSNorm or, with a bias, a LayerNorm. It covers as many dimensions as its weight has, or without one all."""

    eps: float
    weight: Tensor | None = None
    bias: Tensor | None = None


def rotate_heads(
    x: Tensor, places: Places, rope: Rope, norm: HeadNorm | None = None, target: PagedField | None = None
) -> Tensor:
    """Returns `x` [tokens, heads, dim], normalised and then rotated in fp32.

    With a `target` there is one head, which is also written there. A compressed key is rotated as its first token is.
    """
    wide, positions = x.to(torch.float32, copy=True), places.positions
    if norm is not None:
        covered = wide if norm.weight is None else wide[..., : len(norm.weight)]
        covered -= 0 if norm.bias is None else covered.mean(-1, keepdim=True)
        covered *= inverse_root(covered.square().mean(-1, keepdim=True) + norm.eps)
        covered *= 1 if norm.weight is None else norm.weight
        covered += 0 if norm.bias is None else norm.bias
    cos, sin = rope.cos_sin[positions if target is None else positions - positions % target.ratio, None].chunk(2, -1)
    sin, turned = -sin if rope.is_inverse else sin, wide.narrow(2, rope.start, rope.cos_sin.shape[1])
    first, second = (turned[..., 0::2], turned[..., 1::2]) if rope.interleaved else turned.chunk(2, -1)
    first[:], second[:] = first * cos - second * sin, second * cos + first * sin
    result = wide.to(x.dtype)
    if target is not None:
        target.write(places, result[:, 0])
    return result

"""A GEMM with a packed weight, in torch."""

import torch
from torch import Tensor

from baton_kernel.packed import Packed

_PANELS_AT_ONCE = 64  # the whole weight would take twice its memory


def packed_linear(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    """Returns `x` [tokens, depth] times the transpose of `weight` [rows, depth], plus `bias`, all in fp32."""
    step = _PANELS_AT_ONCE * weight.panel_rows
    parts = (weight[first : first + step].dequantize(x.dtype) for first in range(0, weight.shape[0], step))
    product = torch.cat([x @ part.T for part in parts], dim=1)
    return product if bias is None else product.add_(bias)

"""A GEMM with a weight of 4 or 8 bits, in torch."""

from dataclasses import replace

import torch
from torch import Tensor

from baton_kernel.quantized import Quantized

_ROWS_AT_ONCE = 2048  # whole panels; the whole weight would take eight times its memory


def quantized_linear(x: Tensor, weight: Quantized, bias: Tensor | None) -> Tensor:
    """Returns x @ weight.T + bias in the dtype of `x` [tokens, K], which is not quantized. A GPU takes only 4 bits."""

    def plain_rows(first: int) -> Tensor:
        parts = {name: part[first : first + _ROWS_AT_ONCE] for name, part in weight.tensors.items() if name != "groups"}
        return replace(weight, **parts).dequantize(x.dtype)  # type: ignore[arg-type]

    product = torch.cat([x @ plain_rows(first).T for first in range(0, weight.shape[0], _ROWS_AT_ONCE)], dim=1)
    return product if bias is None else product.add_(bias)

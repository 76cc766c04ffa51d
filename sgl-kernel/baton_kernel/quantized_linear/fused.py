"""The GEMM with a 4-bit weight, in Triton."""

from torch import Tensor

from baton_kernel.dense_gemm import dense_gemm
from baton_kernel.quantized import Quantized
from baton_kernel.tile import Tile
from baton_kernel.tile_gemm import few_tokens_tile

_FEW_TOKENS = 32


def quantized_linear(x: Tensor, weight: Quantized, bias: Tensor | None) -> Tensor:
    # Each tile of tokens widens the weights again, so many tokens take the tallest.
    depth = 128 if weight.groups is None else 64  # with act-order, each element has its scale's address in registers
    tile = few_tokens_tile(depth, stages=4) if len(x) <= _FEW_TOKENS else Tile(128, 128, 64, 8, 3)
    return dense_gemm(x, weight, bias, x.new_empty((len(x), weight.shape[0])), tile)

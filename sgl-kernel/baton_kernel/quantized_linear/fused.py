"""The GEMM with a 4-bit weight, in Triton."""

from torch import Tensor

from baton_kernel.dense_gemm import dense_gemm
from baton_kernel.quantized import Quantized
from baton_kernel.tile import Tile

_FEW_TOKENS = 32


def quantized_linear(x: Tensor, weight: Quantized, bias: Tensor | None) -> Tensor:
    # Each tile of tokens reads and widens the weights again, so a tile takes all tokens where it can.
    tile = Tile(128, 128, 64, 8, 3)
    if len(x) <= _FEW_TOKENS:
        depth = 128 if weight.groups is None else 64  # with act-order, each element's scale takes registers
        tile = Tile(16 if len(x) <= 16 else _FEW_TOKENS, 64, depth, 4, 4)
    return dense_gemm(x, weight, bias, x.new_empty((len(x), weight.shape[0])), tile)

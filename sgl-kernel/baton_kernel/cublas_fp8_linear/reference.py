"""The reference for cuBLAS's block-scaled FP8 GEMM, and the weights that it takes."""

from torch import Tensor

from baton_kernel.fp8 import Fp8
from baton_kernel.fp8_linear.reference import fp8_linear

BLOCK = 128, 128


def suits_cublas(rows: int, depth: int, block: tuple[int, int] | None) -> bool:
    """Whether cuBLAS takes a weight of this shape. It reads the scales of a row of blocks four at a time."""
    return block == BLOCK and rows % 16 == 0 and depth % (4 * BLOCK[1]) == 0


def cublas_fp8_linear(x: Tensor, weight: Fp8, bias: Tensor | None) -> Tensor:
    """`fp8_linear` for many tokens, and a weight that `suits_cublas`."""
    return fp8_linear(x, weight, bias)

"""The device function that the Triton norms share."""

import triton.language as tl

from baton_kernel.launch import jit


@jit()
def inverse_root(squares: tl.tensor) -> tl.tensor:
    """1 / sqrt(squares), or NaN if they have overflowed. Zero would turn the row into zeros, and hide that."""
    return tl.where(squares < float("inf"), tl.rsqrt(squares), float("nan"))

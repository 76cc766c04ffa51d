"""What the fused norms share."""

import triton.language as tl

from baton_kernel.launch import jit


@jit()
def inverse_root(squares: tl.tensor) -> tl.tensor:
    """NaN if the squares have overflowed. Zero would turn the row into zeros, and hide that."""
    return tl.where(squares < float("inf"), tl.rsqrt(squares), float("nan"))

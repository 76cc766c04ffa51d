from torch import Tensor

from baton_kernel.fp8 import Fp8, quantize


def quantize_tokens(x: Tensor, group: int) -> Fp8:
    """Quantizes `x` [tokens, width] with a scale for every `group` columns of a row. `group` is a power of two."""
    return quantize(x, (1, group))

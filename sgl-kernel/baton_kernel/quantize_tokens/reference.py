"""Per-token-group FP8 quantization of activations, in torch."""

from torch import Tensor

from baton_kernel.fp8 import Fp8, quantize
from baton_kernel.limits import limits_of


def quantize_tokens(x: Tensor, group: int) -> Fp8:
    """Quantizes `x` [tokens, width] to its device's FP8 type, with a scale for every `group` columns of a row.

    `group` is a power of two.
    """
    return quantize(x, (1, group), limits_of(x.device).fp8_dtype)

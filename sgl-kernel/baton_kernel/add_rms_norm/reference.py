"""Residual add and RMSNorm, in torch."""

from torch import Tensor


def inverse_root(squares: Tensor) -> Tensor:
    """1 / sqrt(squares), or NaN if they have overflowed. Zero would turn the row into zeros, and hide that."""
    return squares.rsqrt().add_(squares, alpha=0)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalises in fp32, and rounds to the weight's dtype before applying it.

    That is transformers' Llama norm if the weight has the dtype of `x`, and its Gemma norm if the weight is fp32.
    """
    wide = x.float()
    normalised = wide * inverse_root((wide * wide).mean(-1, keepdim=True).add_(eps))
    return normalised.to(weight.dtype).mul_(weight).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Adds `x` [tokens, hidden] to `residual` in place, and returns the sum's norm and the sum.

    Without a residual, the sum is `x` itself.
    """
    residual = x if residual is None else residual.add_(x)
    return rms_norm(residual, weight, eps), residual

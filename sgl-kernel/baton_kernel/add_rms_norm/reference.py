import torch
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalises in fp32, and rounds to the weight's dtype before applying it.

    That is transformers' Llama norm if the weight has the dtype of `x`, and its Gemma norm if the weight is fp32.
    """
    if x.dtype == torch.float32:
        return torch.rms_norm(x, x.shape[-1:], weight, eps)
    return torch.rms_norm(x.float(), x.shape[-1:], None, eps).to(weight.dtype).mul_(weight).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Adds `x` [tokens, hidden] to `residual` in place, and returns the sum's norm and the sum.

    Without a residual, the sum is `x` itself.
    """
    residual = x if residual is None else residual.add_(x)
    return rms_norm(residual, weight, eps), residual

"""The statistics of a softmax, from which any logit's logprob follows, in torch."""

import torch
from torch import Tensor


def softmax_statistics(logits: Tensor, temperature: Tensor, tokens: Tensor) -> Tensor:
    """Returns fp32 [batch, 3] for `logits` [batch, vocab]: the logit of each row's token, its peak and its log total.

    A logit's logprob is (logit - peak) / temperature - log total. Temperatures are above 0.
    """
    peaks = logits.amax(1, keepdim=True).float()
    totals = (logits - peaks).div_(temperature[:, None]).exp_().sum(1, keepdim=True)
    return torch.cat([logits.gather(1, tokens[:, None]).float(), peaks, totals.log_()], dim=1)

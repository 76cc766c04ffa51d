"""The repetition, frequency and presence penalties, in torch."""

import torch
from torch import Tensor


def penalize(
    logits: Tensor,
    history: Tensor,
    rows: Tensor,
    lengths: Tensor,
    prompt_lengths: Tensor,
    frequency: Tensor,
    presence: Tensor,
    repetition: Tensor,
) -> Tensor:
    """Returns fp32 `logits` [batch, vocab], penalized for the first `lengths` tokens of their `rows` of `history`.

    The repetition penalty counts the prompt too, and the other two only what follows it. Tokens are counted afresh, so
    there is no state to hand off, roll back or rebuild.
    """
    out = logits.to(torch.float32, copy=True)
    for index in ((frequency != 0) | (presence != 0) | (repetition != 1)).nonzero().flatten().tolist():
        tokens = history[int(rows[index]), : int(lengths[index])].long()
        counts = torch.bincount(tokens[int(prompt_lengths[index]) :], minlength=logits.shape[1])[tokens]
        values = out[index, tokens]
        values = torch.where(values > 0, values / repetition[index], values * repetition[index])
        out[index, tokens] = values - frequency[index] * counts - presence[index] * (counts > 0)
    return out

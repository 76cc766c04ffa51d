"""Between a draft's own tokens and the target's."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import pad


@dataclass(frozen=True)
class Ends:
    """A head's way from the target's tokens and back to its logits. Either may be the target's own."""

    embed: Callable[[Tensor], Tensor]
    project: Callable[[Tensor], Tensor]


def within(tokens: Tensor, size: int) -> Tensor:
    """A target with more padding may produce a token that the draft lacks. Any other will do in its place."""
    return tokens.clamp(max=size - 1)


def fitted(logits: Tensor, size: int) -> Tensor:
    """Cut, or padded with -inf."""
    return logits if logits.shape[1] == size else pad(logits, (0, size - logits.shape[1]), value=-math.inf)


def spread(logits: Tensor, tokens: Tensor, size: int) -> Tensor:
    """From logits for some `tokens` to logits for all."""
    return logits.new_full((len(logits), size), -math.inf).index_copy_(1, tokens, logits)

"""What prompts cost to compute, and how much of them each DP rank runs in a step that all take together."""

import math
from collections.abc import Sequence

from baton.core.config import CoreConfig

_LEAST_SHARE = 0.5  # of a full step; below it, what every step costs outweighs the waiting that is saved


def cost(start: int, end: int, config: CoreConfig) -> float:
    """In tokens that attend to nothing."""
    return (end - start) * (1 + (start + end) / (2 * config.attention_tokens))


def cost_of_prompts(tokens: int, squared_tokens: int, config: CoreConfig) -> float:
    """Of whole prompts, from the sums of their lengths and of the squares of those."""
    return tokens + squared_tokens / (2 * config.attention_tokens)


def affordable(start: int, allowance: float, config: CoreConfig) -> int:
    """How many tokens from `start` cost the allowance, rounded up."""
    scale = config.attention_tokens
    return math.ceil(math.sqrt((scale + start) ** 2 + 2 * scale * allowance) - scale - start)


def common_allowance(backlogs: Sequence[float], config: CoreConfig) -> float:
    """A step lasts as long as its slowest rank's part, so all are held to what three in four of them can fill."""
    full = cost(0, config.chunk_tokens, config)
    return min(full, max(_LEAST_SHARE * full, sorted(backlogs)[(len(backlogs) - 1) // 4]))

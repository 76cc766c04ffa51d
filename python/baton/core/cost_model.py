"""The cost model of prefill, by which prompts are balanced among DP ranks and workers."""

import math
from collections.abc import Sequence

from baton.core.config import SchedulerConfig

_MIN_SHARE = 0.5  # of a full step; below it, what every step costs outweighs the waiting that is saved


def prefill_cost(start: int, end: int, config: SchedulerConfig) -> float:
    """The estimated cost of a prefill chunk, in units of one token's GEMMs."""
    return attention_cost(start, end, config.attention_tokens)


def attention_cost(start: int, end: int, attention_tokens: float) -> float:
    """The `prefill_cost` for a gateway, which has no scheduler's settings."""
    return (end - start) * (1 + (start + end) / (2 * attention_tokens))


def cost_of_prompts(tokens: int, squared_tokens: int, config: SchedulerConfig) -> float:
    """The `prefill_cost` of whole prompts, from the sums of their lengths and of the squares of those."""
    return tokens + squared_tokens / (2 * config.attention_tokens)


def tokens_within(start: int, cost_budget: float, config: SchedulerConfig) -> int:
    """How many tokens from `start` on cost the budget, rounded up."""
    scale = config.attention_tokens
    return math.ceil(math.sqrt((scale + start) ** 2 + 2 * scale * cost_budget) - scale - start)


def common_cost_budget(backlogs: Sequence[float], config: SchedulerConfig) -> float:
    """The prefill cost that each DP rank may take on in a step.

    The slowest sets the pace, so it is what three in four can fill.
    """
    full = prefill_cost(0, config.chunk_tokens, config)
    return min(full, max(_MIN_SHARE * full, sorted(backlogs)[(len(backlogs) - 1) // 4]))

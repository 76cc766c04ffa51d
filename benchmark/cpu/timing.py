"""What every engine in the comparison reports for one batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

Prompts = list[list[int]]


@dataclass(frozen=True)
class Timing:
    """The times of one batch, and its greedy replies if the engine gives any."""

    total_s: float
    step_s: float | None  # of decoding, while every request does; None if each has one token
    replies: list[list[int]] | None = None


Engine = Callable[[Prompts, int], Timing]  # takes the number of new tokens too


def from_arrivals(arrivals_s: Sequence[Sequence[float]], replies: list[list[int]], new_tokens: int) -> Timing:
    """Takes the time from the start at which each token of each request came."""
    if any(len(each) != new_tokens for each in (*arrivals_s, *replies)):
        raise RuntimeError("A reply does not have the length that was asked for.")
    all_decode_s, first_to_end = max(each[0] for each in arrivals_s), min(arrivals_s, key=lambda each: each[-1])
    steady = [time_s for time_s in first_to_end if time_s >= all_decode_s]
    step_s = (steady[-1] - steady[0]) / (len(steady) - 1) if len(steady) > 1 else None
    return Timing(max(each[-1] for each in arrivals_s), step_s, replies)

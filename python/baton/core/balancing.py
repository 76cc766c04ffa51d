"""The policy by which a gateway lets roles follow the load."""

from typing import NamedTuple


class Targets(NamedTuple):
    """The latencies that an operator wants."""

    ttft_s: float  # to the first token
    tpot_s: float  # between tokens, as a reply's mean

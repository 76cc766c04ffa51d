"""Expert-parallel load balancing (EPLB): which expert each slot of a layer holds."""

import numpy as np
from numpy.typing import NDArray

Placement = tuple[int, ...]
"""The expert in each slot of one layer. Each rank holds an equal, contiguous run of slots."""


def imbalance(load: NDArray[np.int64], placement: Placement, ranks: int) -> float:
    """The busiest rank's load over the mean. An expert's tokens divide equally among its slots."""
    if not load.any():
        return 1.0
    experts = np.array(placement)
    shares = load[experts] / np.bincount(experts)[experts]
    return float(shares.reshape(ranks, -1).sum(axis=1).max() * ranks / load.sum())


def balance(load: NDArray[np.int64], current: Placement, ranks: int) -> Placement:
    """A placement of as many slots that is better balanced, or else `current` itself."""
    replicas = np.ones(len(load), dtype=np.int64)
    for _ in range(len(current) - len(load)):
        replicas[np.argmax(load / replicas)] += 1
    shares = load / replicas
    held: list[list[int]] = [[] for _ in range(ranks)]
    totals = np.zeros(ranks)
    for expert in np.argsort(-shares, kind="stable").tolist():
        for _ in range(replicas[expert]):
            rank = int(totals.argmin())
            held[rank].append(expert)
            totals[rank] += shares[expert] if len(held[rank]) < len(current) // ranks else np.inf
    packed = tuple(expert for experts in held for expert in experts)
    return packed if imbalance(load, packed, ranks) < 0.99 * imbalance(load, current, ranks) else current

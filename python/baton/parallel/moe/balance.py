"""Expert-parallel load balancing (EPLB): which expert each slot of a layer holds.

Each slot that changes costs a copy of an expert's weights, so `balance` edits the current placement and does not pack a
new one. It counts the replicas that each expert should have, turns surplus replicas into the missing ones, and then
swaps experts off the busiest rank while that helps. An expert's *share* is its load over its replicas. Inside this
module a placement is an array of [ranks, slots of a rank].
"""

import heapq

import numpy as np
from numpy.typing import NDArray

Placement = tuple[int, ...]
"""The expert in each slot of one layer. Each rank holds an equal, contiguous run of slots."""

# The busiest rank's load must fall by this factor, so that the noise in a steady load moves nothing.
_MIN_GAIN = 1.02
# Loads within this factor count as equal, and the choice that moves less wins.
_TOLERANCE = 1.005
# Scales a swap's gain for each slot that it is the first to change. It saves a sixth of the copies.
_COPY_DISCOUNT = 0.7


def imbalance(load: NDArray[np.int64], placement: Placement, ranks: int) -> float:
    """The busiest rank's load over the mean. An expert's tokens divide equally among its slots."""
    if not load.any():
        return 1.0
    experts = np.array(placement)
    shares = load[experts] / np.bincount(experts)[experts]
    return float(shares.reshape(ranks, -1).sum(axis=1).max() * ranks / load.sum())


def balance(load: NDArray[np.int64], current: Placement, ranks: int) -> Placement:
    """A better balanced placement that changes few slots, or `current` itself if there is little to gain."""
    before = imbalance(load, current, ranks)
    if before < _MIN_GAIN:
        return current
    old = np.array(current).reshape(ranks, -1)
    replicas = _count_replicas(load, old)
    shares = load / replicas
    placement = _keep_slots(_swap(_replicate(old, replicas, shares), old, shares), old)
    return placement if imbalance(load, placement, ranks) * _MIN_GAIN <= before else current


def _count_replicas(load: NDArray[np.int64], old: NDArray[np.int64]) -> NDArray[np.int64]:
    """Each expert's replicas: every redundant slot in turn goes to the expert with the largest share."""
    ranks, slots_per_rank = old.shape
    tokens, held = load.tolist(), np.bincount(old.ravel()).tolist()

    def claim(expert: int, replicas: int) -> tuple[float, int, int]:
        # Once every rank can have a replica, one more would only double some rank's part.
        share = tokens[expert] / replicas if replicas < ranks else -replicas
        return -share * (_TOLERANCE if replicas < held[expert] else 1), expert, replicas

    claims = [claim(expert, 1) for expert in range(len(load))]
    heapq.heapify(claims)
    granted = []
    for _ in range(old.size - len(load)):
        _, expert, replicas = claims[0]
        heapq.heapreplace(claims, claim(expert, replicas + 1))
        granted.append(expert)
    counts = np.bincount([*range(len(load)), *granted]).astype(np.int64)
    return _count_for_pairs(load, counts, granted) if slots_per_rank == 2 else counts


def _count_for_pairs(load: NDArray[np.int64], counts: NDArray[np.int64], granted: list[int]) -> NDArray[np.int64]:
    """Replica counts for two slots a rank, with the last replicas granted given to the coldest experts if that helps.

    Halving a cold expert makes two light partners for hot ones. Each option is judged exactly, as the best pairing
    is always the largest share with the smallest, and so on inwards.
    """
    options = [counts]
    for hot, cold in zip(reversed(granted), np.argsort(load, kind="stable"), strict=False):
        counts = counts.copy()
        counts[hot] -= 1
        counts[cold] += 1
        options.append(counts)
    shares = np.sort([np.repeat(load / option, option) for option in options])
    return options[_first_near_best((shares + shares[:, ::-1]).max(axis=1).tolist())]


def _replicate(old: NDArray[np.int64], replicas: NDArray[np.int64], shares: NDArray[np.float64]) -> NDArray[np.int64]:
    """A placement with these replica counts. Surplus replicas leave the busiest ranks, and new ones join the idlest."""
    new, totals = old.copy(), shares[old].sum(axis=1)
    surplus = np.bincount(old.ravel()) - replicas

    for expert in np.repeat(np.arange(len(shares)), surplus.clip(0)):
        ranks, slots = np.nonzero(new == expert)
        busiest = totals[ranks].argmax()
        new[ranks[busiest], slots[busiest]] = -1
        totals[ranks[busiest]] -= shares[expert]

    hottest_first = np.argsort(-shares, kind="stable")
    for expert in np.repeat(hottest_first, (-surplus[hottest_first]).clip(0)):
        ranks, slots = np.nonzero(new == -1)
        idlest = totals[ranks].argmin()
        new[ranks[idlest], slots[idlest]] = expert
        totals[ranks[idlest]] += shares[expert]
    return new


def _swap(start: NDArray[np.int64], old: NDArray[np.int64], shares: NDArray[np.float64]) -> NDArray[np.int64]:
    """Local search: swaps an expert of the busiest rank for a lighter one. With two slots a rank it finds the best."""
    new, loads = start.copy(), shares[start]
    discounts = np.where(new == old, _COPY_DISCOUNT, 1.0)
    totals = loads.sum(axis=1)
    mean = totals.mean()
    placements, peaks = [start], [totals.max()]
    for _ in range(new.size):  # bounds the time
        busiest = totals.argmax()
        if totals[busiest] <= mean * _TOLERANCE:
            break
        # Both are [the busiest rank's slot, other rank, its slot]. A gain is the fall in the larger of the two totals.
        shed = loads[busiest][:, None, None] - loads
        gains = np.minimum(shed, (totals[busiest] - totals)[:, None] - shed)
        gains *= discounts[busiest][:, None, None] * discounts
        slot, other, other_slot = best = np.unravel_index(gains.argmax(), gains.shape)
        if gains[best] <= mean * 1e-9:  # rounding is no gain
            break
        here, there = (busiest, slot), (other, other_slot)
        new[here], new[there] = new[there], new[here]
        loads[here], loads[there] = loads[there], loads[here]
        discounts[here] = discounts[there] = 1.0
        totals[busiest] -= shed[best]
        totals[other] += shed[best]
        placements.append(new.copy())
        peaks.append(totals.max())
    # The last swaps often gain next to nothing.
    return placements[_first_near_best(peaks)]


def _keep_slots(new: NDArray[np.int64], old: NDArray[np.int64]) -> Placement:
    """Orders each rank's experts so that one that it held before is in the slot that it had."""
    placement: list[int] = []
    for arriving, held in zip(new.tolist(), old.tolist(), strict=True):
        vacant = []
        for slot, expert in enumerate(held):
            if expert in arriving:
                arriving.remove(expert)
            else:
                vacant.append(slot)
        for slot, expert in zip(vacant, arriving, strict=True):
            held[slot] = expert
        placement += held
    return tuple(placement)


def _first_near_best(peaks: list[float]) -> int:
    enough = min(peaks) * _TOLERANCE
    return next(index for index, peak in enumerate(peaks) if peak <= enough)

"""Properties of the expert balancer, on seeded loads."""

from collections import Counter
from itertools import product

import numpy as np
import pytest

from baton.parallel.moe.balance import balance, imbalance

# Experts, slots and ranks.
WIDE = [(256, 256, 8), (256, 288, 32), (256, 320, 64), (256, 288, 72), (256, 288, 144), (512, 576, 144)]


def trivial(experts, slots):
    return tuple(slot % experts for slot in range(slots))


def skewed(experts, sigma, seed=0):
    return (np.random.default_rng(seed).lognormal(0, sigma, experts) * 100_000).astype(np.int64)


def moved(old, new):
    return sum(before != after for before, after in zip(old, new, strict=True))


def test_imbalance_divides_an_experts_tokens_among_its_slots():
    load = np.array([6, 1, 1])
    assert imbalance(load, (0, 0, 1, 2), 2) == 1.5
    assert imbalance(load, (0, 1, 0, 2), 2) == 1.0
    assert imbalance(load * 0, (0, 0, 1, 2), 2) == 1.0


@pytest.mark.parametrize("seed", range(4))
def test_any_placement_stays_valid_gets_no_worse_and_keeps_experts_in_their_slots(seed):
    generator = np.random.default_rng(seed)
    for _ in range(200):
        ranks, width = generator.integers(1, 9, 2).tolist()
        experts = int(generator.integers(1, ranks * width + 1))
        redundant = generator.integers(0, experts, ranks * width - experts).tolist()
        old = tuple(generator.permutation([*range(experts), *redundant]).tolist())
        load = generator.integers(0, generator.choice([2, 10, 2**50]), experts) * generator.integers(0, 2, experts)
        load.flags.writeable = False

        new = balance(load, old, ranks)
        assert len(new) == len(old) and set(new) == set(old) and {type(expert) for expert in new} == {int}
        assert new is old or imbalance(load, new, ranks) < imbalance(load, old, ranks)
        assert new == balance(load, old, ranks)
        for start in range(0, len(old), width):
            held, holds = old[start : start + width], new[start : start + width]
            assert moved(held, holds) == (Counter(holds) - Counter(held)).total()


@pytest.mark.parametrize("load", [[0, 0, 0, 0], [5, 5, 5, 5], [101, 101, 100, 100], [1000, 2, 1, 1]])
def test_no_load_or_a_negligible_gain_moves_nothing(load):
    current = trivial(4, 4)
    assert balance(np.array(load), current, 2) is current


@pytest.mark.parametrize(("experts", "slots", "ranks"), WIDE)
@pytest.mark.parametrize("sigma", [0.5, 1.0, 1.5])
def test_the_busiest_rank_comes_near_the_mean_or_the_hottest_replica(experts, slots, ranks, sigma):
    load = skewed(experts, sigma)
    replicas = np.ones(experts)
    for _ in range(slots - experts):
        replicas[np.argmax(load / replicas)] += 1
    shares = np.sort(load / replicas)
    hottest_with_the_coldest = (shares[-1] + shares[: slots // ranks - 1].sum()) * ranks / load.sum()

    placement = balance(load, trivial(experts, slots), ranks)
    assert imbalance(load, placement, ranks) <= 1.03 * max(1, hottest_with_the_coldest)


@pytest.mark.parametrize("seed", range(10))
def test_pairs_without_replicas_are_the_best_there_are(seed):
    load = skewed(64, 0.5, seed)
    ordered = np.sort(load)
    best = (ordered + ordered[::-1]).max() * 32 / load.sum()
    assert imbalance(load, balance(load, trivial(64, 64), 32), 32) <= 1.02 * best


def test_a_cold_expert_is_replicated_to_partner_hot_ones():
    load = np.array([10, 10, 2])
    best = min(imbalance(load, slots, 2) for slots in product(range(3), repeat=4) if len(set(slots)) == 3)
    assert imbalance(load, balance(load, (0, 1, 2, 0), 2), 2) == best == 1.0


def test_an_expert_with_all_the_load_gets_one_replica_on_each_rank():
    load = np.array([1000] + [0] * 31)
    assert imbalance(load, balance(load, trivial(32, 40), 8), 8) == 1.0


@pytest.mark.parametrize(("experts", "slots", "ranks"), WIDE)
def test_noise_in_a_steady_load_moves_nothing(experts, slots, ranks):
    load = skewed(experts, 1.0)
    placement = balance(load, trivial(experts, slots), ranks)
    assert balance(np.random.default_rng(1).poisson(load), placement, ranks) is placement


@pytest.mark.parametrize(("experts", "slots", "ranks"), WIDE)
def test_one_expert_that_heats_up_moves_few_slots(experts, slots, ranks):
    load = skewed(experts, 0.5)
    old = balance(load, trivial(experts, slots), ranks)
    load[7] += load.sum() // ranks // 2
    assert 0 < moved(old, balance(load, old, ranks)) <= slots // 8

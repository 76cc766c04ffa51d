"""The expert map on one rank, the copies of a move, and the placement with which a worker starts."""

import asyncio
import json
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from baton.config.server_args import ServerArgs
from baton.engine.experts import ExpertBalancer
from baton.models.architecture import ModelConfig
from baton.models.config import read_config
from baton.models.expert_location import initial_placements
from baton.models.sizing import check_topology
from baton.parallel.groups import Mesh
from baton.parallel.moe import expert_map
from baton.parallel.moe.expert_map import ExpertMap, ExpertMaps, copies_between
from baton.parallel.topology import ParallelRank, Topology
from baton.utils.errors import RequestError, StartupError
from unit.parallel.expert_cases import Layer, move_at_random, random_placement
from unit.parallel.rank_pool import RankPool

CPU = torch.device("cpu")


def map_of(placement, rank=0):
    return ExpertMap(placement, Mesh(ParallelRank(Topology(tp=16, dp=8, ep=2), rank)), True, CPU)


@pytest.mark.parametrize("seed", range(20))
def test_a_choice_goes_to_a_slot_of_its_expert_and_replicas_share_the_tokens(seed):
    chance = random.Random(seed)
    placement = random_placement(chance, experts := chance.randint(1, 9), 2 * chance.randint(5, 9))
    choices = torch.randint(-1, experts, (640, 3), generator=torch.Generator().manual_seed(seed))
    slots = (own := map_of(placement)).slots(choices)
    assert torch.tensor([*placement, -1])[slots].equal(choices) and (slots == -1).equal(choices == -1)
    assert own.counts[1:].equal(choices[choices >= 0].bincount(minlength=experts))
    assert slots.equal(map_of(placement, rank=1).slots(choices)), "ranks of one attention group disagree"
    taken = Counter(own.slots(torch.zeros((640, 1), dtype=torch.int64)).flatten().tolist())
    assert len(taken) == placement.count(0) and max(taken.values()) - min(taken.values()) <= 10


def test_attention_groups_spread_over_the_replicas():
    choices = torch.zeros((1, 1), dtype=torch.int64)
    taken = [map_of((0, 1, 0, 0, 0, 2), rank).slots(choices).unique().item() for rank in range(0, 16, 2)]
    assert Counter(taken) == {0: 2, 2: 2, 3: 2, 4: 2}


@pytest.mark.parametrize("seed", range(20))
def test_only_slots_that_change_are_copied_and_from_their_own_rank_if_it_can(seed):
    old, new = (random_placement(random.Random(2 * seed + side), 7, 12) for side in range(2))
    copies = copies_between(old, new, each=3)
    assert [target for _, target in copies] == [slot for slot in range(12) if old[slot] != new[slot]]
    for source, target in copies:
        is_here = new[target] in old[target // 3 * 3 :][:3]
        assert old[source] == new[target] and (source // 3 == target // 3) == is_here


def test_one_rank_moves_in_pieces(monkeypatch):
    monkeypatch.setattr(expert_map, "_STAGING_BYTES", 40)
    maps = ExpertMaps({3: (0, 1, 2, 0)}, Mesh(), False, CPU)
    layer = Layer(maps, 3, part=0)
    assert maps.move(3, (2, 0, 1, 1)) and maps.move(4, (0, 1, 2, 0))
    layer.assert_holds((2, 0, 1, 1))


def test_ranks_exchange_their_parts_of_experts_unless_their_types_differ():
    with RankPool() as ranks:
        for topology in (Topology(tp=4, ep=4), Topology(tp=4, ep=2), Topology(tp=2, ep=2, pp=2)):
            ranks.run(topology, move_at_random)


@pytest.fixture(scope="module")
def config(checkpoint) -> ModelConfig:
    config = read_config(checkpoint("qwen3_moe"))
    assert (config.num_layers, config.moe.layers, config.moe.experts) == (3, (0, 2), 8)
    return config


ROWS = [[7, 6, 5, 4, 3, 2, 1, 0, 0, 0], [0] * 10, [*range(8), 3, 4]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_map_is_taken_as_it_is(config, tmp_path, encoding):
    (file := tmp_path / "map.json").write_text(json.dumps({"physical_to_logical_map": ROWS}, indent=1), encoding)
    for location in (str(file), json.dumps({"physical_to_logical_map": ROWS[::2]})):
        assert initial_placements(location, config, 2, 2) == {0: tuple(ROWS[0]), 2: tuple(ROWS[2])}
    assert initial_placements("trivial", config, 2, 2)[2] == (*range(8), 0, 1)


def test_counts_for_each_step_are_summed_and_give_the_hot_expert_a_replica_on_each_rank(config):
    steps = [[[100 * (expert == 5) * step + 1 for expert in range(8)]] * 3 for step in range(2)]
    placement = initial_placements(json.dumps({"rank": 0, "logical_count": steps}), config, 2, 2)[0]
    assert 5 in placement[:5] and 5 in placement[5:] and set(placement) == set(range(8))


@pytest.mark.parametrize(
    ("location", "words"),
    [
        ("absent.json", "cannot be read"),
        ("/", "cannot be read"),
        ("~nobody9/map.json", "cannot be read"),
        ("record.pt", "pickle"),
        ('{"logical_count": [', "not JSON"),
        ('{"logical_count": ' + "[" * 100_000, "not JSON"),
        ({"other": 1}, "must be an object with"),
        ({"logical_count": [[1] * 8, [1]]}, "differ in length"),
        ({"logical_count": [[1] * 9] * 3}, r"shape \[3, 9\], but the model has 3 layers of 8 experts"),
        ({"logical_count": 3}, r"shape \[\]"),
        *(({"logical_count": [[bad] * 8] * 3}, "whole numbers") for bad in (-1, 0.6, "1", None, 10**30, float("nan"))),
        ({"physical_to_logical_map": [[*range(8)]] * 3}, "10 slots, with --ep-num-redundant-experts"),
        ({"physical_to_logical_map": [[0.5] * 10] * 3}, "whole numbers"),
        ({"physical_to_logical_map": [ROWS[0], ROWS[1], ROWS[1]]}, "layer 2 has no slot for the expert 1"),
        ({"physical_to_logical_map": [[*range(10)]] * 3}, "layer 0 has a slot for the unknown expert 8"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_location_that_does_not_fit_is_refused_in_one_line(config, location, words):
    with pytest.raises(StartupError, match=f"^--init-expert-location does not fit: .*{words}.*$"):
        initial_placements(location if isinstance(location, str) else json.dumps(location), config, 2, 2)


@pytest.mark.parametrize(("ranks", "redundant"), [(72, 32), (144, 32), (96, 32), (320, 64)])
def test_any_number_of_ranks_works_with_the_replicas_that_the_error_names(config, ranks, redundant):
    deepseek, topology = replace(config, moe=replace(config.moe, experts=256)), Topology(ranks, 1, ranks, ranks)
    with pytest.raises(StartupError, match=f"or --ep-num-redundant-experts {redundant}\\.$"):
        check_topology(deepseek, topology)
    check_topology(deepseek, topology, redundant)


def test_a_layer_that_cannot_move_holds_up_no_other_and_is_told_of_once(caplog):
    moved = []

    async def on_ranks(command):
        if command.layer == 0:
            raise RequestError("the ranks hold them in different formats")
        moved.append(command.layer)

    args = ServerArgs(model_path="m", tp_size=2, ep_size=2, eplb_rebalance_layers_per_chunk=9)
    balancer = ExpertBalancer(args, dict.fromkeys(range(2), (0, 1, 2, 3)), 2, on_ranks)
    for _ in range(2):
        asyncio.run(balancer._rebalance(np.array([[9, 9, 1, 1]] * 2), broker=None))
    assert moved == [1] and caplog.text.count("stay where they are") == 1

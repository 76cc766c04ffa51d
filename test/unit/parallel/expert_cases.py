"""What each rank does in the tests of moving experts."""

import random
from unittest.mock import patch

import torch

from baton.parallel.moe import expert_map
from baton.parallel.moe.expert_map import ExpertMaps


def random_placement(chance, experts, slots):
    return tuple(chance.sample([*range(experts), *chance.choices(range(experts), k=slots - experts)], slots))


class Layer:
    """Its weights tell which expert, which part of it and which element they are."""

    def __init__(self, maps, number, part, device="cpu"):
        self.map, self._part, self._device = maps.open(number, self), part, device
        self.held = self.map.held
        self.expert_tensors = self._weights(self.held)

    def hold(self, experts):
        self.held = experts

    def assert_holds(self, experts):
        assert self.held == self.map.held == experts
        assert all(map(torch.equal, self.expert_tensors, self._weights(experts)))

    def _weights(self, experts):
        values = 1000 * torch.tensor(experts)[:, None, None] + 100 * self._part + torch.arange(21).view(3, 7)
        scales = values[:, : 1 + 2 * self._part] // 37 % 256  # a part may begin in the middle of a block
        return [values.float().to(self._device), scales.to(self._device, torch.uint8)]


def move_at_random(rank):
    chance, info = random.Random(rank.mesh.rank_info.stage), rank.mesh.rank_info
    maps = ExpertMaps({0: random_placement(chance, 7, 12)}, rank.mesh, False, rank.device)
    layer, own = Layer(maps, 0, info.within_expert.index, rank.device), info.experts.of(12)
    for staging_bytes in (100, 1 << 20) * 3:
        with patch.object(expert_map, "_STAGING_BYTES", staging_bytes):
            placement = random_placement(chance, 7, 12)
            assert maps.move(0, placement)
        layer.assert_holds(placement[own.start : own.stop])
    whole = layer.expert_tensors
    layer.expert_tensors = [whole[0].half(), whole[1]] if info.tp_rank else whole
    assert not maps.move(0, random_placement(chance, 7, 12))
    layer.expert_tensors = whole
    layer.assert_holds(placement[own.start : own.stop])

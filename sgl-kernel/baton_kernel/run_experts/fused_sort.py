"""The fused MoE's sort: puts choices, which index the flattened ids, into tiles that each belong to one expert."""

from dataclasses import dataclass

import torch
import triton.language as tl
from torch import Tensor

from baton_kernel.launch import jit, next_power_of_2

_MIN_BINS = 32


@dataclass(frozen=True)
class Sorted:
    """Choices in tiles by expert. There is room for the worst routing, and only the first `used` tiles are written."""

    choices: Tensor  # [tiles, tile size], with -1 after an expert's last
    experts: Tensor  # [tiles]
    used: Tensor  # [1]


def sort_choices(ids: Tensor, experts: int, tile_size: int, few: bool) -> Sorted:
    """Sorts with a program for each expert. With `few` choices, each counts the others' too, which saves a launch."""
    choices = ids.numel()
    tiles = min(choices, (choices + experts * (tile_size - 1)) // tile_size)

    def integers(*shape: int) -> Tensor:
        return ids.new_empty(shape, dtype=torch.int32)

    result = Sorted(integers(tiles, tile_size), integers(tiles), integers(1))
    scan = {"BLOCK": 256, "num_warps": 4} if few else {"BLOCK": 4096, "num_warps": 16}
    counts = None if few else integers(experts)
    if counts is not None:
        _count_choices[(experts,)](ids, counts, choices, **scan)
    bins = max(_MIN_BINS, next_power_of_2(experts))
    _place_choices[(experts,)](
        ids, counts, result.choices, result.experts, result.used, choices, TILE=tile_size, BINS=bins, **scan
    )
    return result


@jit()
def _load_ids(ids: tl.tensor, choice: tl.tensor, choices: tl.tensor) -> tl.tensor:
    return tl.load(ids + choice, choice < choices, other=-1).to(tl.int32)


@jit("ids", "choices")
def _count_choices(ids: tl.tensor, counts: tl.tensor, choices: tl.tensor, BLOCK: tl.constexpr) -> None:
    expert = tl.program_id(0)
    hits = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, choices, BLOCK):
        hits += (_load_ids(ids, start + tl.arange(0, BLOCK), choices) == expert).to(tl.int32)
    tl.store(counts + expert, tl.sum(hits, 0))


@jit("ids", "choices")
def _place_choices(
    ids: tl.tensor,
    counts: tl.tensor | None,
    tile_choices: tl.tensor,
    tile_experts: tl.tensor,
    tiles_used: tl.tensor,
    choices: tl.tensor,
    TILE: tl.constexpr,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    expert, other = tl.program_id(0), tl.arange(0, BINS)
    if counts is None:
        count = tl.zeros((BINS,), tl.int32)
        for start in range(0, choices, BLOCK):
            found = _load_ids(ids, start + tl.arange(0, BLOCK), choices)
            count += tl.histogram(found, BINS, found >= 0)
    else:
        count = tl.load(counts + other, other < tl.num_programs(0), other=0)
    tiles = (count + TILE - 1) // TILE
    if expert == 0:
        tl.store(tiles_used, tl.sum(tiles, 0))

    end = tl.sum(tl.where(other < expert, tiles, 0), 0) * TILE
    for start in range(0, choices, BLOCK):
        choice = start + tl.arange(0, BLOCK)
        mine = _load_ids(ids, choice, choices) == expert
        slot = end + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(tile_choices + slot, choice, mine)
        tl.store(tile_experts + slot // TILE, expert, mine & (slot % TILE == 0))
        end += tl.sum(mine.to(tl.int32), 0)
    spare = tl.arange(0, TILE)
    tl.store(tile_choices + end + spare, -1, spare < (TILE - end % TILE) % TILE)

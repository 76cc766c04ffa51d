"""The counting sort that groups an MoE layer's choices by expert, in time that is linear in the choices.

A choice is a pair of a token and one of its experts, and indexes the flattened ids. The first pass counts each expert's
choices with atomics, whose old values number them. The second gives each choice its row. The order within an expert is
left to chance, and no result depends on it: a GEMM computes each row by itself.
"""

from dataclasses import dataclass

import torch
import triton.language as tl
from torch import Tensor

from baton_kernel.launch import cdiv, jit, next_power_of_2
from baton_kernel.pdl import await_inputs, pdl_options

BLOCK_CHOICES = 4096
_WARPS = 16
_MIN_BINS = 32
TILE_FIELDS = tl.constexpr(3)  # its expert, its first row, and the end of that expert's rows


@dataclass(frozen=True)
class Sorted:
    """Choices in rows by expert, and those rows in tiles. There is room for the worst routing."""

    rows: Tensor  # of each choice, or -1 if it has no expert
    tokens: Tensor  # of each row that has a choice
    ends: Tensor  # of each expert's rows
    tiles: Tensor  # [tiles, TILE_FIELDS], of which only the first `used` are written
    used: Tensor  # [1]


def sort_choices(ids: Tensor, experts: int, tile_size: int, alignment: int = 1) -> Sorted:
    """Sorts contiguous `ids` [tokens, top_k]. Each expert's first row is a multiple of `alignment`."""
    choices = ids.numel()

    def most(size: int) -> int:
        return min(choices, (choices + experts * (size - 1)) // size)

    def integers(*shape: int) -> Tensor:
        return ids.new_empty(shape, dtype=torch.int32)

    tiles = integers(most(tile_size), TILE_FIELDS.value)
    result = Sorted(integers(choices), integers(most(alignment) * alignment), integers(experts), tiles, integers(1))
    programs = cdiv(choices, BLOCK_CHOICES)
    # A decode step's choices fit one program, which needs only barriers between the passes.
    counts = integers(experts) if programs == 1 else ids.new_zeros(experts, dtype=torch.int32)
    for passes in ((1, 1),) if programs == 1 else ((1, 0), (0, 1)):
        _sort[(programs,)](
            *(ids, counts, result.rows, result.tokens, result.ends, result.tiles, result.used),
            *(choices, tile_size, alignment, *passes),
            EXPERTS=experts,
            TOP_K=ids.shape[1],
            BINS=max(_MIN_BINS, next_power_of_2(experts)),
            BLOCK=BLOCK_CHOICES,
            num_warps=_WARPS,
            **pdl_options(),
        )
    return result


@jit("ids", "choices", "tile_size", "alignment", "is_counting", "is_placing")
def _sort(
    ids: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    ends: tl.tensor,
    tiles: tl.tensor,
    tiles_used: tl.tensor,
    choices: tl.tensor,
    tile_size: tl.tensor,
    alignment: tl.tensor,
    is_counting: tl.tensor,
    is_placing: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    every, choice = tl.arange(0, BINS), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    chosen = tl.load(ids + choice, choice < choices, other=-1).to(tl.int32)
    is_routed, expert = chosen >= 0, tl.maximum(chosen, 0)
    if is_counting != 0:
        tl.store(counts + every, 0, (every < EXPERTS) & (is_placing != 0))
        tl.debug_barrier()
        place = tl.atomic_add(counts + expert, 1, is_routed, sem="relaxed")
        tl.debug_barrier()
    else:
        place = tl.load(rows + choice, is_routed, other=0)
    row = place  # which the first pass leaves for the second
    if is_placing != 0:
        count = tl.load(counts + every, every < EXPERTS, other=0, cache_modifier=".cg")
        room, own_tiles = tl.cdiv(count, alignment) * alignment, tl.cdiv(count, tile_size)
        starts, first_tiles = tl.cumsum(room, 0) - room, tl.cumsum(own_tiles, 0) - own_tiles
        if tl.program_id(0) == 0:
            tl.store(ends + every, starts + count, every < EXPERTS)
            tl.store(tiles_used, tl.sum(own_tiles, 0))
        row = tl.gather(starts, expert, 0) + place
        tl.store(tokens + row, choice // TOP_K, is_routed)
        tile = tiles + (tl.gather(first_tiles, expert, 0) + place // tile_size) * TILE_FIELDS
        opens_tile = is_routed & (place % tile_size == 0)
        tl.store(tile, expert, opens_tile)
        tl.store(tile + 1, row, opens_tile)
        tl.store(tile + 2, tl.gather(starts + count, expert, 0), opens_tile)
    tl.store(rows + choice, tl.where(is_routed, row, -1), choice < choices)

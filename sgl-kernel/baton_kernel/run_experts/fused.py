"""The fused MoE, in Triton.

A choice is a pair of a token and one of its experts, and indexes the flattened ids. Choices are sorted into tiles that
each belong to one expert, two grouped GEMMs give each choice a row, and a token's rows are added in order.
"""

from dataclasses import dataclass

import torch
import triton.language as tl
from torch import Tensor

from baton_kernel.fitting import fitted
from baton_kernel.fp8 import Fp8
from baton_kernel.fp8_casts import is_native_fp8
from baton_kernel.launch import cdiv, jit, next_power_of_2, sm_count
from baton_kernel.quantize_tokens.fused import quantize_routed
from baton_kernel.run_experts.reference import result_dtype
from baton_kernel.tile import Tile
from baton_kernel.tile_gemm import few_tokens_tile, gemm_tile, many_tokens_tile, tile_options, values_of

# The mean numbers of choices for an expert above which tiles grow.
FEW_CHOICES = 8
SOME_CHOICES = 64
# Whole waves, whether an SM holds 1, 2, 3, 4 or 6. Programs loop, so that a mostly unused grid is never launched.
_PROGRAMS_PER_SM = 12
_SHORT_ROW_BYTES = 512
_SUMMED_COLUMNS = 1024
_MIN_BINS = 32


@dataclass(frozen=True)
class Sorted:
    """Choices in tiles by expert. There is room for the worst routing, and only the first `used` tiles are written."""

    choices: Tensor  # [tiles, tile size], with -1 after an expert's last
    experts: Tensor  # [tiles]
    used: Tensor  # [1]


def run_experts(
    x: Tensor | Fp8, ids: Tensor, weights: Tensor, gate_up: Tensor | Fp8, down: Tensor | Fp8, zero_unrouted: bool = True
) -> Tensor:
    (tokens, top_k), (experts, hidden, inner) = ids.shape, down.shape
    dtype = result_dtype(x, gate_up)
    if tokens == 0:
        return ids.new_empty((0, hidden), dtype=dtype)
    ids, weights = ids.contiguous(), weights.contiguous()
    load = tokens * top_k / experts
    scaled = isinstance(x, Fp8) or isinstance(gate_up, Fp8)
    first, second = (_choose_tile(matrices, load, scaled) for matrices in (gate_up, down))
    order = sort_choices(ids, experts, first.tokens, few=load <= FEW_CHOICES)

    activated = ids.new_empty((tokens * top_k, inner), dtype=dtype)
    _launch_gemm(_operand(x, gate_up, ids), gate_up, None, activated, order, first)
    # With one choice, a row is a token's result already.
    allocate = ids.new_zeros if top_k == 1 and zero_unrouted else ids.new_empty
    rows = allocate((tokens * top_k, hidden), dtype=dtype)
    _launch_gemm(_operand(activated, down, ids.view(-1, 1)), down, weights, rows, order, second)
    return rows if top_k == 1 else _sum_rows(rows, ids)


def _choose_tile(matrices: Tensor | Fp8, load: float, scaled: bool) -> Tile:
    """A grouped GEMM's tile. Its tokens do not depend on the shape of `matrices`, so one sort serves both GEMMs."""
    values = values_of(matrices)
    element_bytes = values.element_size()
    quantized_depth = matrices.block[1] if isinstance(matrices, Fp8) else None
    if load <= FEW_CHOICES:
        depth = quantized_depth or 256 // element_bytes
        if matrices.shape[2] * element_bytes <= _SHORT_ROW_BYTES:  # Its loop is too short to keep many loads going.
            return few_tokens_tile(depth, rows=128, stages=3)
        return few_tokens_tile(depth, stages=6 if quantized_depth else 4)
    depth = quantized_depth or 128 // element_bytes
    # The largest tile has no registers left for applying scales.
    if load <= SOME_CHOICES or scaled or element_bytes != 2:
        return many_tokens_tile(depth, values.device)
    return Tile(128, 256, depth, 8, 4)


def _operand(x: Tensor | Fp8, matrices: Tensor | Fp8, ids: Tensor) -> Tensor | Fp8:
    if isinstance(x, Tensor) and isinstance(matrices, Fp8) and is_native_fp8(matrices.values):
        return quantize_routed(x, matrices.block[1], ids)
    return x


def _launch_gemm(
    x: Tensor | Fp8, w: Tensor | Fp8, weights: Tensor | None, out: Tensor, order: Sorted, tile: Tile
) -> None:
    """Writes each choice's row of `out`: its GEMM times its weight, or without `weights` silu(gate) * up."""
    max_work = len(order.experts) * cdiv(w.shape[1], tile.rows)
    _grouped_gemm[(min(max_work, _PROGRAMS_PER_SM * sm_count(out.device)),)](
        values_of(x),
        values_of(x).stride(0),
        *((x.scales, *x.scales.stride()) if isinstance(x, Fp8) else (None, 0, 0)),
        values_of(w),
        *values_of(w).stride()[:2],
        *((w.scales, *w.scales.stride()[:2]) if isinstance(w, Fp8) else (None, 0, 0)),
        weights,
        out,
        order.choices,
        order.experts,
        order.used,
        CHOICES_PER_ROW=len(out) // x.shape[0],
        OUTPUTS=out.shape[1],
        DEPTH=w.shape[2],
        X_GROUP=x.block[1] if isinstance(x, Fp8) else None,
        W_BLOCK=w.block[0] if isinstance(w, Fp8) else None,
        **tile_options(tile, out.device),
    )


def _sum_rows(rows: Tensor, ids: Tensor) -> Tensor:
    (tokens, top_k), hidden = ids.shape, rows.shape[1]
    out = rows.new_empty((tokens, hidden))
    block = min(_SUMMED_COLUMNS, next_power_of_2(hidden))
    _sum_choices[(tokens, cdiv(hidden, block))](rows, ids, out, TOP_K=top_k, HIDDEN=hidden, BLOCK=block)
    return out


# The tokens of a tile are those that the sort gave it. Programs loop over the work, so any grid serves fewer rows.
@fitted({"STAGES": 3}, {"BLOCK_ROWS": 128, "STAGES": 2}, {"BLOCK_ROWS": 64, "STAGES": 1})
@jit("x_scales", "x_scale_stride", "x_scale_step", "w_scales", "weights")
def _grouped_gemm(
    x: tl.tensor,
    x_stride: tl.tensor,
    x_scales: tl.tensor | None,
    x_scale_stride: tl.tensor,
    x_scale_step: tl.tensor,
    w: tl.tensor,
    w_expert_stride: tl.tensor,
    w_stride: tl.tensor,
    w_scales: tl.tensor | None,
    w_scale_expert_stride: tl.tensor,
    w_scale_stride: tl.tensor,
    weights: tl.tensor | None,
    out: tl.tensor,
    tile_choices: tl.tensor,
    tile_experts: tl.tensor,
    tiles_used: tl.tensor,
    CHOICES_PER_ROW: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    X_GROUP: tl.constexpr,
    W_BLOCK: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    gated: tl.constexpr = weights is None
    block_outputs: tl.constexpr = BLOCK_ROWS // 2 if gated else BLOCK_ROWS
    tiles_across: tl.constexpr = (OUTPUTS + block_outputs - 1) // block_outputs
    steps: tl.constexpr = (DEPTH + BLOCK_DEPTH - 1) // BLOCK_DEPTH
    for work in range(tl.program_id(0), tl.load(tiles_used) * tiles_across, tl.num_programs(0)):
        tile, first_output = work // tiles_across, work % tiles_across * block_outputs
        expert = tl.load(tile_experts + tile).to(tl.int64)
        choice = tl.load(tile_choices + tile * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS))
        present, row = choice >= 0, (choice // CHOICES_PER_ROW).to(tl.int64)
        row_scales = None if x_scales is None else x_scales + row * x_scale_stride
        expert_scales = None if w_scales is None else w_scales + expert * w_scale_expert_stride
        total = gemm_tile(
            x + row * x_stride, row_scales, x_scale_step, present,
            w + expert * w_expert_stride, w_stride, expert_scales, w_scale_stride, first_output, 0, steps,
            OUTPUTS, DEPTH, X_GROUP, W_BLOCK, gated, BLOCK_ROWS, BLOCK_DEPTH, STAGES,
        )  # fmt: skip

        if weights is None:
            gate, up = total.reshape(BLOCK_TOKENS, block_outputs, 2).split()
            result = gate / (1.0 + tl.exp(-gate)) * up
        else:
            result = total * tl.load(weights + choice, present, other=0.0).to(tl.float32)[:, None]
        output = (first_output + tl.arange(0, block_outputs))[None, :]
        places = out + choice.to(tl.int64)[:, None] * OUTPUTS + output
        tl.store(places, result.to(out.dtype.element_ty), present[:, None] & (output < OUTPUTS))


@jit("ids")
def _sum_choices(
    rows: tl.tensor, ids: tl.tensor, out: tl.tensor, TOP_K: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for rank in tl.static_range(TOP_K):
        choice = token * TOP_K + rank
        written = (column < HIDDEN) & (tl.load(ids + choice) >= 0)
        total += tl.load(rows + choice * HIDDEN + column, written, other=0.0).to(tl.float32)
    tl.store(out + token * HIDDEN + column, total.to(out.dtype.element_ty), column < HIDDEN)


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

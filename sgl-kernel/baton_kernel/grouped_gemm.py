"""The experts' two grouped GEMMs, in Triton, over rows that are sorted by expert or lie in a mostly empty stack."""

import torch
import triton.language as tl
from torch import Tensor

from baton_kernel.expert_sort import TILE_FIELDS, Sorted
from baton_kernel.fitting import fitted
from baton_kernel.fp8 import Fp8
from baton_kernel.fp8_casts import is_native_fp8
from baton_kernel.launch import cdiv, jit, sm_count
from baton_kernel.pdl import await_inputs, pdl_options
from baton_kernel.prologue_epilogue import ClampedSwiglu
from baton_kernel.quantize_tokens.fused import empty_operand, quantize_into
from baton_kernel.quantized import Quantized
from baton_kernel.quantized_tile import quantized_arguments, scales_of
from baton_kernel.tile import Tile
from baton_kernel.tile_gemm import few_tokens_tile, gemm_tile, many_tokens_tile, tile_options, tile_rows, values_of

# The mean numbers of tokens for an expert above which tiles grow.
FEW_TOKENS = 8
SOME_TOKENS = 64
# Whole waves, whether an SM holds 1, 2, 3, 4 or 6. Programs loop, so that a mostly unused grid is never launched.
_PROGRAMS_PER_SM = 12
_SHORT_ROW_BYTES = 512

Stack = Tensor | Fp8 | Quantized


def choose_tiles(x: Tensor | Fp8, gate_up: Stack, down: Stack, load: float) -> tuple[Tile, Tile]:
    """The tiles of both GEMMs. They have as many tokens, so one sort serves both."""
    scaled = not all(isinstance(operand, Tensor) for operand in (x, gate_up, down))
    return _choose_tile(gate_up, load, scaled), _choose_tile(down, load, scaled)


def _choose_tile(matrices: Stack, load: float, scaled: bool) -> Tile:
    element_bytes = values_of(matrices).element_size()
    if isinstance(matrices, Quantized):  # once it is widened. With act-order, each element also has a scale.
        element_bytes = 2 if matrices.groups is None else 4
    quantized_depth = matrices.block[1] if isinstance(matrices, Fp8) else None
    if load <= FEW_TOKENS:
        depth = quantized_depth or 256 // element_bytes
        if matrices.shape[2] * element_bytes <= _SHORT_ROW_BYTES:  # Its loop is too short to keep many loads going.
            return few_tokens_tile(depth, rows=128, stages=3)
        return few_tokens_tile(depth, stages=6 if quantized_depth else 4)
    depth = quantized_depth or 128 // element_bytes
    # The largest tile has no registers left for applying scales.
    if load <= SOME_TOKENS or scaled or element_bytes != 2:
        return many_tokens_tile(depth, matrices)
    return Tile(128, 256, depth, 8, 4)


def operand_for(w: Stack, x: Tensor | Fp8, counts: Tensor | None) -> Tensor | Fp8:
    """`x`, quantized if the GEMM with `w` can run in FP8. `counts` are as for `quantize_into`."""
    if isinstance(x, Fp8) and isinstance(w, Quantized):  # an MTP layer shares the dispatcher of an FP8 model
        return x.dequantize(torch.bfloat16)
    if isinstance(x, Tensor) and isinstance(w, Fp8) and is_native_fp8(w.values):
        return quantize_into(empty_operand(x, x.shape, w.block[1]), x, counts)
    return x


def grouped_gemm(
    x: Tensor | Fp8,
    w: Stack,
    out: Tensor,
    rows: Sorted | Tensor,
    tile: Tile,
    gated: bool,
    bias: Tensor | None = None,
    swiglu: ClampedSwiglu | None = None,
) -> None:
    """Writes the rows of `out` that have an expert. The `gated` GEMM is the first, and gives silu(gate) * up.

    `rows` is the sort, by which that first GEMM also finds each row's token in `x`. Or it is each expert's count, and
    `x` and `out` are stacks [experts, room, width].
    """
    values, experts, programs = values_of(x), w.shape[0], _PROGRAMS_PER_SM * sm_count(out.device)
    work: tuple[Tensor | None, Tensor | None, Tensor, int]
    if isinstance(rows, Sorted):
        programs = min(programs, len(rows.tiles) * cdiv(w.shape[1], tile.rows))
        work = rows.tokens if gated else None, rows.tiles, rows.used, 0
    else:
        work = None, None, rows, out.shape[1]
    _grouped_gemm[(programs,)](
        values,
        values.stride(-2),
        *((x.scales, x.scales.stride(0), *x.scales.stride()[-2:]) if isinstance(x, Fp8) else (None, 0, 0, 0)),
        values_of(w),
        *values_of(w).stride()[:2],
        *((None, 0, 0) if isinstance(w, Tensor) else (scales_of(w), *w.scales.stride()[:2])),
        bias,
        out,
        *work,
        w.groups.stride(0) if isinstance(w, Quantized) and w.groups is not None else 0,
        **quantized_arguments(w),
        **dict(zip(("LIMIT", "ALPHA", "UP_OFFSET"), swiglu or (None,) * 3, strict=True)),
        EXPERTS=experts,
        GATED=gated,
        OUTPUTS=out.shape[-1],
        DEPTH=w.shape[2],
        X_GROUP=x.block[1] if isinstance(x, Fp8) else None,
        W_BLOCK=w.block[0] if isinstance(w, Fp8) else None,
        **tile_options(tile, out.device),
        **pdl_options(),
    )


# The tokens of a tile are those that the sort gave it. Programs loop over the work, so any grid serves fewer rows.
@fitted({"STAGES": 3}, {"BLOCK_ROWS": 128, "STAGES": 2}, {"BLOCK_ROWS": 64, "STAGES": 1})
@jit("x_scales", "x_scale_expert_stride", "x_scale_stride", "x_scale_step", "w_scales", "counts", "room")
def _grouped_gemm(
    x: tl.tensor,
    x_stride: tl.tensor,
    x_scales: tl.tensor | None,
    x_scale_expert_stride: tl.tensor,
    x_scale_stride: tl.tensor,
    x_scale_step: tl.tensor,
    w: tl.tensor,
    w_expert_stride: tl.tensor,
    w_stride: tl.tensor,
    w_scales: tl.tensor | None,
    w_scale_expert_stride: tl.tensor,
    w_scale_stride: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    row_tokens: tl.tensor | None,
    tiles: tl.tensor | None,
    counts: tl.tensor,  # of the sort's tiles, or else of each expert's rows
    room: tl.tensor,
    w_group_expert_stride: tl.tensor,
    w_zeros: tl.tensor | None,
    w_factors: tl.tensor | None,
    w_groups: tl.tensor | None,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    EXPERTS: tl.constexpr,
    GATED: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    X_GROUP: tl.constexpr,
    W_BLOCK: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    halves: tl.constexpr = 2 if GATED else 1
    block_outputs: tl.constexpr = BLOCK_ROWS // halves
    tiles_across: tl.constexpr = (OUTPUTS + block_outputs - 1) // block_outputs
    steps: tl.constexpr = (DEPTH + BLOCK_DEPTH - 1) // BLOCK_DEPTH
    # The counts are walked one by one: what a reduction gives takes vector registers, and none can be spared.
    used, reached, first_tile, next_tile = 0, -1, 0, 0
    if tiles is None:
        for other in range(EXPERTS):
            used += tl.cdiv(tl.load(counts + other), BLOCK_TOKENS)
    else:
        used = tl.load(counts)
    for work in range(tl.program_id(0), used * tiles_across, tl.num_programs(0)):
        tile, first_output = work // tiles_across, work % tiles_across * block_outputs
        if tiles is None:
            while next_tile <= tile:
                reached += 1
                first_tile = next_tile
                next_tile += tl.cdiv(tl.load(counts + reached), BLOCK_TOKENS)
            expert, first, end = reached, (tile - first_tile) * BLOCK_TOKENS, tl.load(counts + reached)
        else:
            fields = tiles + tile * TILE_FIELDS
            expert, first, end = tl.load(fields), tl.load(fields + 1), tl.load(fields + 2)
        expert = tl.cast(expert, tl.int64)
        source = tl.minimum(first + tl.arange(0, BLOCK_TOKENS), end - 1)
        if row_tokens is not None:
            source = tl.load(row_tokens + source)
        source = source.to(tl.int64)
        row_scales = None if x_scales is None else x_scales + source * x_scale_stride
        if x_scales is not None and tiles is None:
            row_scales += expert * x_scale_expert_stride
        expert_scales = None if w_scales is None else w_scales + expert * w_scale_expert_stride
        total = gemm_tile(
            x + (expert * room + source) * x_stride, row_scales, x_scale_step,
            w + expert * w_expert_stride, w_stride, expert_scales, w_scale_stride, first_output, 0, steps,
            OUTPUTS, DEPTH, X_GROUP, W_BLOCK, GATED, BLOCK_ROWS, BLOCK_DEPTH, STAGES,
            None if w_zeros is None else w_zeros + expert * w_scale_expert_stride,
            None if w_factors is None else w_factors + expert * (halves * OUTPUTS),
            None if w_groups is None else w_groups + expert * w_group_expert_stride, CODE, GROUP,
        )  # fmt: skip

        if bias is not None:
            biases = bias + expert * (halves * OUTPUTS) + tile_rows(first_output, OUTPUTS, halves, BLOCK_ROWS)
            total += tl.load(biases).to(tl.float32)[None, :]
        if GATED:
            gate, up = total.reshape(BLOCK_TOKENS, block_outputs, 2).split()
            if LIMIT is None:
                total = gate / (1.0 + tl.exp(-gate)) * up
            else:
                gate = tl.where(gate > LIMIT, LIMIT, gate)
                up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
                total = gate / (1.0 + tl.exp(-ALPHA * gate)) * (up + UP_OFFSET)
        row = (first + tl.arange(0, BLOCK_TOKENS))[:, None]
        output = (first_output + tl.arange(0, block_outputs))[None, :]
        places = out + (expert * room + row) * OUTPUTS + output
        tl.store(places, total.to(out.dtype.element_ty), (row < end) & (output < OUTPUTS))

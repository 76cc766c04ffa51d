"""Memory-bound GEMMs for a few tokens, with a fused norm prologue and activation epilogue, in Triton.

A program owns some rows of the weights, and runs down their whole depth. One token (a GEMV) needs no tensor cores, and
every program normalises it for itself. For more tokens that would read more than the weights do, so their norm stays a
kernel of its own.
"""

import triton.language as tl
from torch import Tensor

from baton_kernel.add_rms_norm.fused import add_rms_norm, apply_gain, inverse_root
from baton_kernel.fp8 import Fp8
from baton_kernel.fp8_casts import widen
from baton_kernel.gated import gate_with
from baton_kernel.launch import cdiv, jit, next_power_of_2
from baton_kernel.pdl import await_inputs, pdl_options
from baton_kernel.prologue_epilogue import Activation, RmsNorm
from baton_kernel.tile import Tile
from baton_kernel.tile_gemm import gemm_tile, prefetch_rows, tile_options, tile_rows, values_of

_THREAD_COLUMNS = tl.constexpr(8)


def project(
    x: Tensor,
    residual: Tensor | None,
    norm: RmsNorm | None,
    weight: Tensor | Fp8,
    bias: Tensor | None,
    activation: Activation | None,
    tile: Tile,
) -> tuple[Tensor, Tensor | None]:
    tokens, (rows, depth), values = x.shape[0], weight.shape, values_of(weight)
    assert 0 < tokens <= tile.tokens
    out = x.new_empty((tokens, rows if activation is None else rows // 2))
    scales, block = (weight.scales, weight.block) if isinstance(weight, Fp8) else (None, (None, None))
    shared = values, values.stride(0), scales, 0 if scales is None else scales.stride(0), bias, out
    options = {"OUTPUTS": out.shape[1], "DEPTH": depth, "W_BLOCK": block[0], "ACTIVATION": activation}
    options |= pdl_options()
    grid = (cdiv(rows, tile.rows),)
    if tile.tokens > 1:
        if norm is not None:
            x, residual = add_rms_norm(x, residual, *norm)
        _project_few[grid](x, x.stride(0), tokens, *shared, **tile_options(tile, x.device), **options)
        return out, residual
    gain, eps = norm or (None, 0.0)
    addend = None if norm is None else residual
    # Not in place: other programs read the residual while the first writes the sum.
    summed = None if addend is None else x.new_empty(x.shape)
    options |= {"BLOCK_ROWS": tile.rows, "BLOCK_DEPTH": tile.depth, "num_warps": tile.warps}
    _project_one[grid](x, addend, summed, gain, eps, *shared, W_GROUP=block[1], WHOLE=next_power_of_2(depth), **options)
    return out, residual if norm is None else x if summed is None else summed


@jit("w_scales", "w_scale_stride")
def _project_one(
    x: tl.tensor,
    residual: tl.tensor | None,
    summed: tl.tensor | None,
    gain: tl.tensor | None,
    eps: tl.tensor,
    w: tl.tensor,
    w_stride: tl.tensor,
    w_scales: tl.tensor | None,
    w_scale_stride: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    W_BLOCK: tl.constexpr,
    W_GROUP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    WHOLE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    halves: tl.constexpr = 1 if ACTIVATION is None else 2
    lanes: tl.constexpr = BLOCK_DEPTH // _THREAD_COLUMNS
    first_output = tl.program_id(0) * (BLOCK_ROWS // halves)
    row = tile_rows(first_output, OUTPUTS, halves, BLOCK_ROWS)[:, None]
    # FP8 could be loaded 16 to a thread, but would then not line up with the input.
    column = tl.max_contiguous(tl.arange(0, BLOCK_DEPTH), _THREAD_COLUMNS)[None, :]
    w_tile = w + row.to(tl.int64) * w_stride + column
    ws = tl.load(w_tile, column < DEPTH, other=0.0, eviction_policy="evict_first")
    if gain is not None:
        gains = tl.load(gain + column, column < DEPTH, other=0.0)

    await_inputs(PDL)
    if gain is not None:
        inverse_rms = _inverse_rms(x, residual, summed, eps, DEPTH, WHOLE)
    total = tl.zeros((BLOCK_ROWS, lanes), tl.float32)
    for start in tl.range(0, DEPTH, BLOCK_DEPTH, num_stages=1):
        ahead = start + BLOCK_DEPTH
        xs = _load_sum(x, residual, start + column, DEPTH)
        next_ws = tl.load(w_tile + ahead, ahead + column < DEPTH, other=0.0, eviction_policy="evict_first")
        if gain is not None:
            xs = apply_gain(xs.to(tl.float32) * inverse_rms, gains, xs.dtype)
            gains = tl.load(gain + ahead + column, ahead + column < DEPTH, other=0.0)
        products = (ws.to(tl.float32) if w_scales is None else widen(ws)) * xs.to(tl.float32)
        sums = tl.sum(products.reshape(BLOCK_ROWS, lanes, _THREAD_COLUMNS), 2)  # within each thread
        if w_scales is not None:
            group = tl.minimum(start + tl.arange(0, lanes) * _THREAD_COLUMNS, DEPTH - 1) // W_GROUP
            scales = w_scales + group
            sums *= _lane_scales(scales, w_scale_stride, row, first_output, OUTPUTS, W_BLOCK, halves, BLOCK_ROWS)
        total += sums
        ws = next_ws
    _finish(tl.sum(total, 1)[None, :], bias, out, 1, first_output, OUTPUTS, ACTIVATION)


@jit()
def _lane_scales(
    scales: tl.tensor,
    stride: tl.tensor,
    row: tl.tensor,
    first_output: tl.tensor,
    OUTPUTS: tl.constexpr,
    W_BLOCK: tl.constexpr,
    HALVES: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """Where each half of the tile lies in one block, a thread loads its own scales and needs no other thread's."""
    outputs: tl.constexpr = ROWS // HALVES
    if W_BLOCK % outputs == 0 and (HALVES - 1) * OUTPUTS % outputs == 0:
        first = tl.load(scales + first_output // W_BLOCK * stride)[None, :]
        second = tl.load(scales + (first_output + (HALVES - 1) * OUTPUTS) // W_BLOCK * stride)[None, :]
        found = tl.where(tl.arange(0, ROWS)[:, None] % HALVES == 0, first, second)
    else:
        found = tl.load(scales[None, :] + row // W_BLOCK * stride)
    return found


@jit()
def _load_sum(x: tl.tensor, residual: tl.tensor | None, column: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    xs = tl.load(x + column, column < DEPTH, other=0.0)
    if residual is not None:
        xs = (xs.to(tl.float32) + tl.load(residual + column, column < DEPTH, other=0.0).to(tl.float32)).to(xs.dtype)
    return xs


@jit()
def _inverse_rms(
    x: tl.tensor,
    residual: tl.tensor | None,
    summed: tl.tensor | None,
    eps: tl.tensor,
    DEPTH: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    """The inverse RMS of `x` plus the residual. The first program also stores that sum."""
    column = tl.arange(0, WHOLE)
    xs = _load_sum(x, residual, column, DEPTH)
    if summed is not None:
        tl.store(summed + column, xs, (column < DEPTH) & (tl.program_id(0) == 0))
    wide = xs.to(tl.float32)
    return inverse_root(tl.sum(wide * wide, 0) / DEPTH + eps)


@jit("tokens", "w_scales", "w_scale_stride")
def _project_few(
    x: tl.tensor,
    x_stride: tl.tensor,
    tokens: tl.tensor,
    w: tl.tensor,
    w_stride: tl.tensor,
    w_scales: tl.tensor | None,
    w_scale_stride: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    W_BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    halves: tl.constexpr = 1 if ACTIVATION is None else 2
    steps: tl.constexpr = (DEPTH + BLOCK_DEPTH - 1) // BLOCK_DEPTH
    first_output = tl.program_id(0) * (BLOCK_ROWS // halves)
    if PDL:
        prefetch_rows(w, w_stride, tile_rows(first_output, OUTPUTS, halves, BLOCK_ROWS), 0, DEPTH)

    await_inputs(PDL)
    token = tl.minimum(tl.arange(0, BLOCK_TOKENS), tokens - 1).to(tl.int64)
    total = gemm_tile(
        x + token * x_stride, None, 0, w, w_stride, w_scales, w_scale_stride, first_output, 0, steps,
        OUTPUTS, DEPTH, None, W_BLOCK, halves == 2, BLOCK_ROWS, BLOCK_DEPTH, STAGES,
    )  # fmt: skip
    _finish(total, bias, out, tokens, first_output, OUTPUTS, ACTIVATION)


@jit()
def _finish(
    total: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    tokens: tl.tensor,
    first_output: tl.tensor,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """The epilogue: adds the bias, activates and stores. `total` has a column for each of the `tile_rows`."""
    halves: tl.constexpr = 1 if ACTIVATION is None else 2
    block_tokens: tl.constexpr = total.shape[0]
    block_outputs: tl.constexpr = total.shape[1] // halves
    if bias is not None:
        total += tl.load(bias + tile_rows(first_output, OUTPUTS, halves, total.shape[1])).to(tl.float32)[None, :]
    result = total.to(out.dtype.element_ty)
    if ACTIVATION is not None:
        gate, up = result.reshape(block_tokens, block_outputs, 2).split()
        result = gate_with(gate, up, ACTIVATION == "gelu")
    token = tl.arange(0, block_tokens).to(tl.int64)[:, None]
    output = (first_output + tl.arange(0, block_outputs))[None, :]
    tl.store(out + token * OUTPUTS + output, result, (token < tokens) & (output < OUTPUTS))

"""The weights of hyper-connections, in Triton: a thin GEMM that is split along its depth, and then all the rest."""

import torch
import triton.language as tl
from torch import Tensor

from baton_kernel.add_rms_norm.fused import inverse_root
from baton_kernel.launch import cdiv, jit, next_power_of_2
from baton_kernel.online_softmax import MIN_DOT_SIZE
from baton_kernel.pdl import await_inputs, pdl_options
from baton_kernel.stream_weights.reference import HyperConnection

_BLOCK_TOKENS, _BLOCK_DEPTH, _SPLIT_DEPTH = tl.constexpr(16), tl.constexpr(64), tl.constexpr(512)


def stream_weights(x: Tensor, connection: HyperConnection) -> Tensor:
    (tokens, depth), outputs = x.shape, len(connection.weight)
    tiles, splits = cdiv(tokens, _BLOCK_TOKENS.value), cdiv(depth, _SPLIT_DEPTH.value)
    # A part's last column is its sum of squares.
    parts, out = (x.new_empty(s, dtype=torch.float32) for s in ((tokens, splits, outputs + 1), (tokens, outputs)))
    sizes = {"DEPTH": depth, "OUTPUTS": outputs, "SPLITS": splits, **pdl_options()}
    block_outputs = max(MIN_DOT_SIZE, next_power_of_2(outputs))
    _project_streams[(tiles, splits)](x, x.stride(0), connection.weight, parts, tokens, block_outputs, **sizes)
    _weigh_streams[(tiles,)](parts, out, tokens, *connection[1:], next_power_of_2(connection.streams), **sizes)
    return out


@jit("tokens")
def _project_streams(
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    parts: tl.tensor,
    tokens: tl.tensor,
    BLOCK_OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token, split = tl.program_id(0).to(tl.int64) * _BLOCK_TOKENS + tl.arange(0, _BLOCK_TOKENS), tl.program_id(1)
    output = tl.arange(0, BLOCK_OUTPUTS)
    total, squares = tl.zeros((_BLOCK_TOKENS, BLOCK_OUTPUTS), tl.float32), tl.zeros((_BLOCK_TOKENS,), tl.float32)
    for done in range(0, min(_SPLIT_DEPTH, DEPTH), _BLOCK_DEPTH):
        column = (split * _SPLIT_DEPTH + done + tl.arange(0, _BLOCK_DEPTH))[None, :]
        xs = tl.load(x + token[:, None] * x_stride + column, (token < tokens)[:, None] & (column < DEPTH), other=0.0)
        ws = tl.load(
            weight + output[:, None] * DEPTH + column, (output < OUTPUTS)[:, None] & (column < DEPTH), other=0.0
        )
        wide = xs.to(tl.float32)
        total, squares = tl.dot(wide, tl.trans(ws), total, input_precision="ieee"), squares + tl.sum(wide * wide, 1)
    target = parts + (token * SPLITS + split) * (OUTPUTS + 1)
    tl.store(target[:, None] + output[None, :], total, (token < tokens)[:, None] & (output < OUTPUTS)[None, :])
    tl.store(target + OUTPUTS, squares, token < tokens)


@jit("tokens")
def _weigh_streams(
    parts: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    STREAMS: tl.constexpr,
    norm_eps: tl.tensor,
    eps: tl.tensor,
    ITERATIONS: tl.constexpr,
    BLOCK_STREAMS: tl.constexpr,
    DEPTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token = (tl.program_id(0).to(tl.int64) * _BLOCK_TOKENS + tl.arange(0, _BLOCK_TOKENS))[:, None, None]
    token = tl.minimum(token, tokens - 1)  # spare rows repeat the last, and write what it does
    source, target = parts + token * (SPLITS * (OUTPUTS + 1)), out + token * OUTPUTS
    row, column = tl.arange(0, BLOCK_STREAMS)[None, :, None], tl.arange(0, BLOCK_STREAMS)[None, None, :]
    scale = inverse_root(_summed(source + OUTPUTS, token >= 0, OUTPUTS, SPLITS) / DEPTH + norm_eps)

    inside = (token >= 0) & (column < STREAMS)
    shares = _logits(source, column, inside, scale * tl.load(scales), bias, OUTPUTS, SPLITS)
    tl.store(target + column, tl.sigmoid(shares) + eps, inside)
    if OUTPUTS > STREAMS:
        gains = _logits(source, STREAMS + column, inside, scale * tl.load(scales + 1), bias, OUTPUTS, SPLITS)
        tl.store(target + STREAMS + column, 2 * tl.sigmoid(gains), inside)

        cell, inside = (2 + row) * STREAMS + column, inside & (row < STREAMS)
        logits = _logits(source, cell, inside, scale * tl.load(scales + 2), bias, OUTPUTS, SPLITS)
        logits = tl.where(column < STREAMS, logits, -float("inf"))
        mixing = tl.exp(logits - tl.max(logits, 2, keep_dims=True))
        mixing = tl.where(inside, mixing / tl.sum(mixing, 2, keep_dims=True) + eps, 0.0)
        mixing /= tl.sum(mixing, 1, keep_dims=True) + eps
        for _ in range(ITERATIONS - 1):
            mixing /= tl.sum(mixing, 2, keep_dims=True) + eps
            mixing /= tl.sum(mixing, 1, keep_dims=True) + eps
        tl.store(target + cell, mixing, inside)


@jit()
def _logits(
    source: tl.tensor,
    output: tl.tensor,
    inside: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    OUTPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    return _summed(source + output, inside, OUTPUTS, SPLITS) * scale + tl.load(
        bias + output, output < OUTPUTS, other=0.0
    )


@jit()
def _summed(source: tl.tensor, inside: tl.tensor, OUTPUTS: tl.constexpr, SPLITS: tl.constexpr) -> tl.tensor:
    total = tl.zeros(source.shape, tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(source + split * (OUTPUTS + 1), inside, other=0.0)
    return total

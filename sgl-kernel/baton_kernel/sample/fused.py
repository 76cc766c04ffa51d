"""Gumbel-max sampling, in Triton, with the keyed noise of `noise.py`.

Two steps spread even one row over many SMs: the best token of each chunk, and then the best chunk.
"""

import torch
import triton.language as tl
from torch import Tensor

from baton_kernel.launch import cdiv, jit, next_power_of_2
from baton_kernel.sample import noise
from baton_kernel.sample.fused_cutoffs import cutoffs, without_nan

_CHUNK_TOKENS = 2048
_POSITION_STEP = tl.constexpr(noise.POSITION_STEP % 2**64)
_MIX64_FIRST = tl.constexpr(noise.MIX64_FIRST % 2**64)
_MIX64_SECOND = tl.constexpr(noise.MIX64_SECOND % 2**64)
_MIX32_FIRST = tl.constexpr(noise.MIX32_FIRST % 2**32)
_MIX32_SECOND = tl.constexpr(noise.MIX32_SECOND % 2**32)
_UNIFORM_STEP = tl.constexpr(noise.UNIFORM_STEP)


def sample(
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    min_p: Tensor,
    keys: Tensor,
    positions: Tensor,
    truncate: bool,
) -> Tensor:
    batch, vocab_size = logits.shape
    chunks = cdiv(vocab_size, _CHUNK_TOKENS)
    best_scores = logits.new_empty((batch, chunks), dtype=torch.float32)
    best_tokens = logits.new_empty((batch, chunks), dtype=torch.int32)
    tokens = logits.new_empty(batch, dtype=torch.int64)
    _best_of_chunk[(chunks, batch)](
        logits,
        logits.stride(0),
        temperature,
        cutoffs(logits, temperature, top_k, top_p, min_p) if truncate else None,
        keys,
        positions,
        best_scores,
        best_tokens,
        VOCAB=vocab_size,
        CHUNK=_CHUNK_TOKENS,
    )
    _best_of_row[(batch,)](best_scores, best_tokens, tokens, CHUNKS=chunks, BLOCK=next_power_of_2(chunks), num_warps=1)
    return tokens


@jit()
def _best(scores: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The best score and its token. The lowest id wins a tie, so padding, at -inf under a higher id, never does."""
    best = tl.max(scores, 0)
    return best, tl.min(tl.where(scores == best, tokens, 0x7FFFFFFF), 0)


@jit("temperatures", "keys", "positions")
def _best_of_chunk(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    temperatures: tl.tensor,
    row_cutoffs: tl.tensor,
    keys: tl.tensor,
    positions: tl.tensor,
    best_scores: tl.tensor,
    best_tokens: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    chunk, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    scores = tl.load(logits + row * logits_stride + token, token < VOCAB, other=-float("inf")).to(tl.float32)
    if row_cutoffs is not None:
        scores = tl.where(scores >= tl.load(row_cutoffs + row), scores, -float("inf"))
    temperature = tl.load(temperatures + row)
    if temperature > 0:
        scores += temperature * gumbel(noise_bits(tl.load(keys + row), tl.load(positions + row), token))
    best_score, best_token = _best(without_nan(scores), token)
    tl.store(best_scores + row * tl.num_programs(0) + chunk, best_score)
    tl.store(best_tokens + row * tl.num_programs(0) + chunk, best_token)


@jit()
def _best_of_row(
    best_scores: tl.tensor, best_tokens: tl.tensor, tokens: tl.tensor, CHUNKS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0)
    chunk = tl.arange(0, BLOCK)
    scores = tl.load(best_scores + row * CHUNKS + chunk, chunk < CHUNKS, other=-float("inf"))
    _, token = _best(scores, tl.load(best_tokens + row * CHUNKS + chunk, chunk < CHUNKS, other=0x7FFFFFFF))
    tl.store(tokens + row, token.to(tl.int64))


@jit()
def noise_bits(key: tl.tensor, position: tl.tensor, token: tl.tensor) -> tl.tensor:
    state = _mix64(_mix64(key.to(tl.uint64)) + (position + 1).to(tl.uint64) * _POSITION_STEP)
    keyed = (_mix32(token.to(tl.uint32)) ^ state.to(tl.uint32)) * ((state >> 32).to(tl.uint32) | 1)
    return (_mix32(keyed) & 0x7FFFFFFF).to(tl.int32)


@jit()
def gumbel(bits: tl.tensor) -> tl.tensor:
    uniform = (bits.to(tl.float32) + 0.5) * _UNIFORM_STEP
    # Triton has no portable log1p, so its series stands in where 1 - uniform would lose the low bits.
    series = uniform * (1.0 + uniform * (0.5 + uniform * (1.0 / 3.0)))
    return -tl.log(tl.where(uniform < 1.0 / 64.0, series, -tl.log(1.0 - uniform)))


@jit()
def _mix64(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 30)) * _MIX64_FIRST
    x = (x ^ (x >> 27)) * _MIX64_SECOND
    return x ^ (x >> 31)


@jit()
def _mix32(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * _MIX32_FIRST
    x = (x ^ (x >> 13)) * _MIX32_SECOND
    return x ^ (x >> 16)

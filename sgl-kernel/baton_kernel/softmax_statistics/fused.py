"""The statistics of a softmax, in Triton. A program reads its row twice, and writes no distribution."""

import torch
import triton.language as tl
from torch import Tensor

from baton_kernel.launch import jit, next_power_of_2

_BLOCK = 16_384


def softmax_statistics(logits: Tensor, temperature: Tensor, tokens: Tensor) -> Tensor:
    batch, vocab_size = logits.shape
    out, block = logits.new_empty((batch, 3), dtype=torch.float32), min(_BLOCK, next_power_of_2(vocab_size))
    _softmax_statistics[(batch,)](
        logits, logits.stride(0), temperature, tokens, out, VOCAB=vocab_size, BLOCK=block, num_warps=16
    )
    return out


@jit("temperatures", "tokens")
def _softmax_statistics(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    temperatures: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    logits += row * logits_stride
    peaks = tl.full((BLOCK,), -float("inf"), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        found = tl.load(logits + start + column, start + column < VOCAB, other=-float("inf"))
        peaks = tl.maximum(peaks, found.to(tl.float32))
    peak, temperature, totals = tl.max(peaks, 0), tl.load(temperatures + row), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        found = tl.load(logits + start + column, start + column < VOCAB, other=-float("inf"))
        totals += tl.exp((found.to(tl.float32) - peak) / temperature)
    tl.store(out + 3 * row, tl.load(logits + tl.load(tokens + row)).to(tl.float32))
    tl.store(out + 3 * row + 1, peak)
    tl.store(out + 3 * row + 2, tl.log(tl.sum(totals, 0)))

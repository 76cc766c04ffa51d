"""The repetition, frequency and presence penalties, in Triton.

One kernel tallies each row's tokens, and a second overwrites each tally with its penalized logit. Lengths are read on
the device, so a CUDA graph can hold both.
"""

import torch
import triton.language as tl
from torch import Tensor

from baton_kernel.launch import cdiv, jit

_PROGRAMS_PER_ROW, _BLOCK = 8, 2048
# A tally's lowest bit is set by the prompt, and the others count the reply's occurrences.
_IN_PROMPT, _IN_REPLY = tl.constexpr(1), tl.constexpr(2)


def penalize(
    logits: Tensor,
    history: Tensor,
    rows: Tensor,
    lengths: Tensor,
    prompt_lengths: Tensor,
    frequency: Tensor,
    presence: Tensor,
    repetition: Tensor,
) -> Tensor:
    (batch, vocab_size), penalties = logits.shape, (frequency, presence, repetition)
    tallies, shape = logits.new_zeros(logits.shape, dtype=torch.int32), {"VOCAB": vocab_size, "BLOCK": _BLOCK}
    _tally[(_PROGRAMS_PER_ROW, batch)](
        tallies, history, history.stride(0), rows, lengths, prompt_lengths, *penalties, **shape
    )
    _penalize[(cdiv(vocab_size, _BLOCK), batch)](tallies, logits, logits.stride(0), *penalties, **shape)
    return tallies.view(torch.float32)


@jit("history_stride", "rows", "lengths", "prompt_lengths", "frequencies", "presences", "repetitions")
def _tally(
    tallies: tl.tensor,
    history: tl.tensor,
    history_stride: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    prompt_lengths: tl.tensor,
    frequencies: tl.tensor,
    presences: tl.tensor,
    repetitions: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(1).to(tl.int64)
    counts_prompt, prompt_length = tl.load(repetitions + index) != 1, tl.load(prompt_lengths + index).to(tl.int32)
    counts_reply = counts_prompt | (tl.load(frequencies + index) != 0) | (tl.load(presences + index) != 0)
    first, end = tl.where(counts_prompt, 0, prompt_length), tl.where(counts_reply, tl.load(lengths + index), 0)
    tokens = history + tl.load(rows + index) * history_stride
    for start in range(first + tl.program_id(0) * BLOCK, end.to(tl.int32), tl.num_programs(0) * BLOCK):
        position = start + tl.arange(0, BLOCK)
        cells = tallies + index * VOCAB + tl.load(tokens + position, position < end, other=0)
        tl.atomic_or(cells, _IN_PROMPT, (position < end) & (position < prompt_length), sem="relaxed")
        tl.atomic_add(cells, _IN_REPLY, (position < end) & (position >= prompt_length), sem="relaxed")


@jit("frequencies", "presences", "repetitions")
def _penalize(
    tallies: tl.tensor,
    logits: tl.tensor,
    logits_stride: tl.tensor,
    frequencies: tl.tensor,
    presences: tl.tensor,
    repetitions: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index, token = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    cells, repetition = tallies + index * VOCAB + token, tl.load(repetitions + index)
    tally = tl.load(cells, token < VOCAB, other=0)
    value = tl.load(logits + index * logits_stride + token, token < VOCAB, other=0.0).to(tl.float32)
    count = (tally // _IN_REPLY).to(tl.float32)
    penalized = tl.where(value > 0, tl.div_rn(value, repetition), value * repetition)
    penalized = penalized - tl.load(frequencies + index) * count - tl.where(count > 0, tl.load(presences + index), 0.0)
    tl.store(cells, tl.where(tally != 0, penalized, value).to(tl.int32, bitcast=True), token < VOCAB)

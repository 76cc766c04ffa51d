"""The causal conv1d of a gated delta net for prefill, in torch."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from baton_kernel.paged_state import locate


def causal_conv(
    x: Tensor, weight: Tensor, pool: Tensor, table: Tensor, offsets: Tensor, rows: Tensor, starts: Tensor
) -> Tensor:
    """SiLU of the causal convolution of each channel of `x` [tokens, channels] with `weight` [channels, width].

    Sequence b is `x[starts[b]:starts[b + 1]]`, and the sequences cover `x`.
    A sequence follows on from its tail, the width - 1 inputs before it, which is then moved on. Channel c's tail
    starts, oldest value first, at element `offsets[c]` of the state (see `paged_state`). `pool` has the type of `x`.
    """
    starts = starts.long()
    return convolve_sequences(x, weight, pool, table, offsets, rows, starts, starts[1:])


def convolve_sequences(
    x: Tensor, weight: Tensor, pool: Tensor, table: Tensor, offsets: Tensor, rows: Tensor, starts: Tensor, ends: Tensor
) -> Tensor:
    """Convolves the sequences that begin at `starts`. Sequence b keeps the tail that precedes token `ends[b]`."""
    (tokens, channels), batch, kept = x.shape, len(rows), weight.shape[1] - 1
    ages = torch.arange(kept, device=x.device)
    live, places = locate(table, rows, (ages[:, None] + offsets).flatten(), pool.shape[1])
    places = places.view(-1, kept, channels)

    # With each tail put in front of its sequence, one convolution serves the whole batch.
    sequence_of_token = torch.repeat_interleave(starts.diff())
    window_starts = torch.arange(tokens, device=x.device) + sequence_of_token * kept
    tail_rows = live[:, None] * kept + ages
    joined = x.new_zeros((tokens + batch * kept, channels))
    joined[window_starts + kept] = x
    joined[starts[live, None] + tail_rows] = pool.take(places)
    pool.view(-1)[places] = joined[ends[live, None] + tail_rows]

    total = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
    for tap, gains in enumerate(weight.T.contiguous().float()):
        total.addcmul_(joined.index_select(0, window_starts + tap), gains)
    total[torch.isin(sequence_of_token, live, invert=True)] = 0
    return silu(total.to(x.dtype))

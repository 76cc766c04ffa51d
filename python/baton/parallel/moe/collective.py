"""MoE dispatchers on torch's all-gather and all-to-all, the same for NCCL and gloo.

The `GlobalTokenCounts` that they are given has an entry for each rank of their group.
"""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from baton.parallel.groups import GroupCoordinator
from baton.parallel.moe.base import (
    FP8_BLOCK,
    Combine,
    Dispatched,
    Dispatcher,
    DispatchOptions,
    GlobalTokenCounts,
    Overlap,
    local_expert_ids,
)
from baton_kernel.fp8 import Fp8
from baton_kernel.limits import limits_of

# A row of these words has no expert.
BLANK = -1
# The experts read tokens where they arrive, and vectorise their loads only if the rows are aligned.
_ALIGNMENT_WORDS = 16
# A graph gathers every rank's tokens, padding too. Above so many, that should cost more than the launches it saves.
_GATHERED_ROWS = 2048


class PackedTokens:
    """The packed dispatch buffer: each token's activations, scales, expert ids and weights in one row of int32."""

    def __init__(self, options: DispatchOptions, held: range) -> None:
        self._options, self._held = options, held

    def pack(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        sent = self._options.for_sending(x)
        parts = [sent.values, sent.scales] if isinstance(sent, Fp8) else [sent]
        words = [part.view(torch.int32) for part in (*parts, experts.int(), weights.float())]
        spare = -sum(part.shape[1] for part in words) % _ALIGNMENT_WORDS
        return torch.cat([*words, words[0].new_empty((len(x), spare))], dim=1)

    def unpack(self, rows: Tensor, combine: Combine) -> Dispatched:
        options = self._options
        dtype = limits_of(options.device).fp8_dtype if options.sends_fp8 else options.dtype
        scale_words = options.hidden_size // FP8_BLOCK[1] if options.sends_fp8 else 0
        widths = [options.hidden_size * dtype.itemsize // 4, scale_words, options.top_k, options.top_k]
        values, scales, experts, weights = rows[:, : sum(widths)].split_with_sizes(widths, dim=1)
        x = values.view(dtype)
        arrived = Fp8(x, scales.view(torch.float32), FP8_BLOCK) if options.sends_fp8 else x
        return Dispatched(arrived, local_expert_ids(experts, self._held), weights.view(torch.float32), combine)


class AllGather(Dispatcher):
    """Dispatch by all-gather. Shapes follow from the token counts alone, so the host never waits for the device."""

    def __init__(self, group: GroupCoordinator, options: DispatchOptions, held: range) -> None:
        self._group = group
        self._packed = PackedTokens(options, held)
        self.max_graph_tokens = max(_GATHERED_ROWS // group.size, options.decode_tokens)

    def dispatch(self, x: Tensor, experts: Tensor, weights: Tensor, token_counts: GlobalTokenCounts) -> Dispatched:
        tokens, max_tokens = len(x), max(token_counts.tokens)
        rows = self._packed.pack(x, experts, weights)
        if tokens < max_tokens:
            rows = pad(rows, (0, 0, 0, max_tokens - tokens), value=BLANK)

        def combine(y: Tensor, overlap: Overlap | None = None) -> Tensor:
            # A reduce-scatter that rounds once, and that every back end and version of torch has under one name.
            counts = [max_tokens] * self._group.size
            shares = _all_to_all(self._group, y, counts, counts, overlap)
            return shares.view(self._group.size, max_tokens, y.shape[1])[:, :tokens].sum(dim=0)

        return self._packed.unpack(self._group.all_gather(rows).flatten(0, 1), combine)


class AllToAll(Dispatcher):
    """Dispatch by all-to-all: a token goes once to each rank with any of its experts. Rank r has the r-th range."""

    def __init__(self, group: GroupCoordinator, options: DispatchOptions, held: range) -> None:
        self._group = group
        self._packed = PackedTokens(options, held)
        self._experts_per_rank = len(held)
        self._ranks = torch.arange(group.size, device=options.device)
        # With fixed shapes, each rank must keep room for all tokens of the others, and that is a gather.
        self._in_graph = AllGather(group, options, held)
        self.max_graph_tokens = self._in_graph.max_graph_tokens

    def dispatch(self, x: Tensor, experts: Tensor, weights: Tensor, token_counts: GlobalTokenCounts) -> Dispatched:
        if token_counts.live is not None:
            return self._in_graph.dispatch(x, experts, weights, token_counts)
        rows = self._packed.pack(x, experts, weights)
        needed = (experts // self._experts_per_rank == self._ranks[:, None, None]).any(dim=2)  # [ranks, tokens]
        sent, received = self._swap_counts(needed.sum(dim=1))
        tokens = needed.nonzero()[:, 1]

        def combine(y: Tensor, overlap: Overlap | None = None) -> Tensor:
            return _sum_by_token(_all_to_all(self._group, y, received, sent, overlap), tokens, needed.sum(dim=0))

        return self._packed.unpack(_all_to_all(self._group, rows.index_select(0, tokens), sent, received), combine)

    def _swap_counts(self, counts: Tensor) -> tuple[list[int], list[int]]:
        ones = [1] * self._group.size
        sent, received = torch.stack([counts, _all_to_all(self._group, counts, ones, ones)]).tolist()
        return sent, received


def _all_to_all(
    group: GroupCoordinator, rows: Tensor, sent: list[int], received: list[int], overlap: Overlap | None = None
) -> Tensor:
    arrived, leaving = rows.new_empty((sum(received), *rows.shape[1:])), rows.contiguous()
    work = dist.all_to_all_single(arrived, leaving, received, sent, group.handle, async_op=overlap is not None)
    if overlap is not None:
        overlap()
        work.wait()
    return arrived


def _sum_by_token(rows: Tensor, tokens: Tensor, rows_per_token: Tensor) -> Tensor:
    """Sums each token's rows in a fixed order, which the atomics of `index_add_` would not give."""
    if not len(rows):
        return rows.new_zeros((len(rows_per_token), rows.shape[1]))
    starts = rows_per_token.cumsum(dim=0) - rows_per_token
    return embedding_bag(tokens.argsort(stable=True), rows, starts, mode="sum")

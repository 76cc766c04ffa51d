"""A token with its choices as one row of 32-bit words, so that one collective moves them, whatever their dtypes."""

from collections.abc import Callable

import torch
from torch import Tensor

from baton.parallel.dispatch import Dispatched, among
from baton.parallel.dispatchers.options import FP8_BLOCK, DispatchOptions
from baton_kernel.fp8 import Fp8
from baton_kernel.limits import limits_of

# A row of these words has no expert.
BLANK = -1
# The experts read tokens where they arrive, and vectorise their loads only if the rows are aligned.
_ALIGNMENT_WORDS = 16


class Parcels:
    def __init__(self, options: DispatchOptions, held: range) -> None:
        self._options, self._held = options, held

    def pack(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        sent = self._options.for_sending(x)
        parts = [sent.values, sent.scales] if isinstance(sent, Fp8) else [sent]
        words = [part.view(torch.int32) for part in (*parts, experts.int(), weights.float())]
        spare = -sum(part.shape[1] for part in words) % _ALIGNMENT_WORDS
        return torch.cat([*words, words[0].new_empty((len(x), spare))], dim=1)

    def unpack(self, rows: Tensor, combine: Callable[[Tensor], Tensor]) -> Dispatched:
        options = self._options
        dtype = limits_of(options.device).fp8_dtype if options.sends_fp8 else options.dtype
        scale_words = options.hidden_size // FP8_BLOCK[1] if options.sends_fp8 else 0
        widths = [options.hidden_size * dtype.itemsize // 4, scale_words, options.top_k, options.top_k]
        values, scales, experts, weights = rows[:, : sum(widths)].split_with_sizes(widths, dim=1)
        x = values.view(dtype)
        arrived = Fp8(x, scales.view(torch.float32), FP8_BLOCK) if options.sends_fp8 else x
        return Dispatched(arrived, among(experts, self._held), weights.view(torch.float32), combine)

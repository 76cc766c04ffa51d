"""The check for NaN and infinity in a step's outputs, which does not wait for the device."""

import numpy as np
import torch
from torch import Tensor

from baton.core.plan import StepResult
from baton.device.tensors import Indices, download
from baton.executor.batch_layout import BatchLayout


class NanCheck:
    """One step's check. It looks at the last stage only, since what is not finite stays so in the residual stream."""

    def __init__(self, layout: BatchLayout) -> None:
        self._layout = layout
        self._sums: list[tuple[Tensor, Indices]] = []

    def add(self, values: Tensor, tokens: Indices) -> Tensor:
        """Takes a row for each of these tokens of the step, before any mask or bias, and returns the rows."""
        self._sums.append((download(values.sum(1, dtype=torch.float32)), tokens))
        return values

    def failed(self, result: StepResult) -> tuple[int, ...]:
        """The spans that have failed, once the device has run the step. A rejected draft does not count."""
        found = [tokens[~np.isfinite(sums.numpy())] for sums, tokens in self._sums]
        if not any(map(len, found)):
            return ()
        layout, tokens = self._layout, np.concatenate(found)
        ends = layout.lengths.cumsum()
        kept_ends = ends - layout.drafts
        kept_ends[layout.samples > 0] += np.array([len(drawn[1:]) for drawn in result.tokens], np.int64)
        owners = ends.searchsorted(tokens, side="right")
        return tuple(np.unique(owners[tokens < kept_ends[owners]]).tolist())

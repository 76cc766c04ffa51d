"""Weights in the layout that the CPU's GEMMs read."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(eq=False)
class Packed:
    """A matrix [rows, depth] of bf16, fp16 or fp32, or a stack of them, with its rows packed in panels.

    Each whole panel of `panel_rows` is transposed where it lies, so the shape and size stay. A column of a bf16 panel
    alternates between the rows of its two halves. The rows after the last whole panel are plain.
    """

    values: Tensor
    panel_rows: int

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def __getitem__(self, part: int | slice) -> "Packed":
        """A matrix of a stack, or the rows of a matrix from the start of a panel to the end of one."""
        return Packed(self.values[part], self.panel_rows)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """One matrix as a plain tensor."""
        rows, depth = self.shape
        whole, halves = rows - rows % self.panel_rows, 2 if self.values.dtype == torch.bfloat16 else 1
        shape = whole // self.panel_rows, depth, self.panel_rows // halves, halves
        panels = self.values[:whole].view(shape).permute(0, 3, 2, 1)
        plain = self.values.new_empty(self.shape, dtype=dtype)
        plain[:whole].view(panels.shape).copy_(panels)
        plain[whole:] = self.values[whole:]
        return plain

"""Weights of 4 or 8 bits that a GEMM widens as it multiplies, whatever format they were published in."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from baton_kernel.packed import Packed

Code = Literal["int4", "e2m1", "e4m3"]

INT4_ZERO = 8  # the zero point of symmetric weights
_E2M1 = 0, 0.5, 1, 1.5, 2, 3, 4, 6


@dataclass(frozen=True)
class Quantized:
    """A matrix, or a stack of them. An element is (its code's value - a zero point) * a scale * its row's factor.

    Each `group_size` columns of a row share a scale and a zero point. The last group may be ragged. On a CPU, the
    codes (as words of 32 bits), the scales and the zero points are each laid out as a `Packed` matrix is.
    """

    values: Tensor  # uint8 [..., N, K], or [..., N, K / 2] with the even columns in the low four bits
    scales: Tensor  # [..., N, groups] in any float type; uint8 is e8m0, a power of two
    zeros: Tensor | None  # like `scales`, but only for int4, whose zero point is otherwise INT4_ZERO
    factors: Tensor | None  # fp32 [..., N, 1]
    # int32 [..., pieces, K]: each column's group, if groups are scattered (act-order). Every piece of rows has a copy.
    groups: Tensor | None
    code: Code
    group_size: int
    panel_rows: int = 0  # 0 unless it is packed for a CPU
    takes_fp4_tokens: bool = False  # it is NVFP4, and was calibrated for activations in NVFP4 too (W4A4)

    @property
    def shape(self) -> torch.Size:
        *others, size_bytes = self.values.shape
        return torch.Size((*others, size_bytes if self.code == "e4m3" else 2 * size_bytes))

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    @property
    def panels(self) -> list[Packed]:
        """The parts that are laid out in panels."""
        parts = (self.values.view(torch.float32), self.scales, self.zeros) if self.panel_rows else ()
        return [Packed(part, self.panel_rows) for part in parts if part is not None]

    def __getitem__(self, index: int) -> "Quantized":
        """One matrix of a stack."""
        return replace(self, **{name: tensor[index] for name, tensor in self.tensors.items()})  # type: ignore[arg-type]

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """One matrix as a plain tensor."""
        values, scales, zeros = self.values, self.scales, self.zeros
        if self.panel_rows:
            words, scales, zeros, *_ = *(part.dequantize(torch.float32) for part in self.panels), None
            values = words.view(torch.uint8)
        if self.groups is None:
            groups = torch.arange(self.shape[1], device=values.device) // self.group_size
        else:
            groups = self.groups[0]
        if self.code == "e4m3":
            plain = values.view(torch.float8_e4m3fn).float()
        elif self.code == "e2m1":
            plain = scales.new_tensor([*_E2M1, *(-size for size in _E2M1)], dtype=torch.float32)[nibbles(values).int()]
        else:
            plain = nibbles(values).float() - (INT4_ZERO if zeros is None else zeros.index_select(1, groups))
        plain *= as_floats(scales).index_select(1, groups)
        return (plain if self.factors is None else plain.mul_(self.factors)).to(dtype)


def nibbles(packed: Tensor) -> Tensor:
    """The halves of each byte of an integer tensor as uint8, lowest first, along its last dimension."""
    as_bytes = packed.contiguous().view(torch.uint8)
    return torch.stack((as_bytes & 15, as_bytes >> 4), dim=-1).flatten(-2)


def as_floats(scales: Tensor) -> Tensor:
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()

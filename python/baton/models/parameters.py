"""Allocates a rank's parameters, and records which regions of which checkpoint tensors fill each."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

from baton.layers.linear import Fp8Linear, Linear
from baton.models.loader.source import FP8_DTYPE, StoredTensor
from baton.utils.errors import StartupError
from baton_kernel import Kernels
from baton_kernel.fp8 import Fp8
from baton_kernel.limits import limits_of

SCALE_SUFFIX = "_scale_inv"


@dataclass(frozen=True)
class SlotPart:
    """A region of a stored tensor, and the view of a parameter that it fills."""

    target: Tensor | Fp8
    rows: range
    columns: range | None = None  # None for all
    matrix: int | None = None  # its number, if the tensor is a stack

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.target.values, self.target.scales) if isinstance(self.target, Fp8) else (self.target,)


@dataclass
class WeightSlot:
    shape: tuple[int, ...]  # as stored
    parts: list[SlotPart] = field(default_factory=list)  # none, if only other ranks use the tensor
    quantizes: bool = False  # it is rounded to FP8 on the way, even if its target is wider
    offset: float = 0.0  # added to each element


Projection = Linear | Fp8Linear

_FP8_BLOCK = 128
_MIN_FP8_COLUMNS = 32  # the narrowest product that tensor cores take


@dataclass(frozen=True)
class WeightShard:
    """Some of the rows of a stored matrix."""

    name: str
    total: int
    taken: range
    stack: tuple[int, int] | None = None  # (which, of how many), if the tensor holds a matrix for each expert


def shard_of(module: str, items: int, size: int = 1, taken: range | None = None) -> WeightShard:
    """A projection to `items` heads or channels of `size` rows each, of which this rank has those `taken`."""
    return WeightShard(f"{module}.weight", items * size, scaled(range(items) if taken is None else taken, size))


def scaled(items: range, size: int, start: int = 0) -> range:
    return range(start + items.start * size, start + items.stop * size)


@dataclass(frozen=True)
class Fp8Policy:
    block: tuple[int, int] = _FP8_BLOCK, _FP8_BLOCK
    quantizes: bool = False  # projections that are stored wider become FP8 as they load
    kernels: Kernels | None = None  # those that multiply in FP8; without them weights are widened as they load


@dataclass
class Parameters:
    device: torch.device
    dtype: torch.dtype
    stored: Mapping[str, StoredTensor] = field(default_factory=dict)  # empty for dummy weights
    fp8: Fp8Policy = field(default_factory=Fp8Policy)
    slots: dict[str, WeightSlot] = field(default_factory=dict)
    elsewhere: list[str] = field(default_factory=list)  # not this rank's to account for: tensors, or "module."
    _linears: list[tuple[Linear, bool]] = field(default_factory=list)  # and whether it alone uses its weight

    def tensor(
        self, name: str, *shape: int, taken: Sequence[range] | None = None, wide: bool = False, offset: float = 0.0
    ) -> Tensor:
        """Holds the `taken` rows, or all. A `wide` one is fp32, as is one with an offset, which 16 bits would round."""
        taken = [range(shape[0])] if taken is None else taken
        dtype = torch.float32 if wide or offset else self.dtype
        tensor = torch.empty((sum(map(len, taken)), *shape[1:]), device=self.device, dtype=dtype)
        parts = map(SlotPart, tensor.split_with_sizes([len(rows) for rows in taken]), taken)
        self.slots[name] = WeightSlot(shape, list(parts), offset=offset)
        return tensor

    def linear(
        self,
        inputs: int,
        outputs: Sequence[WeightShard],
        *,
        columns: range | None = None,
        bias: bool = False,
        quantizable: bool = True,
    ) -> Projection:
        """One product for several projections of an input; their outputs lie side by side.

        With `columns` it takes that part of the input, and gives a term of a sum over ranks.
        """
        weight = self._matrices(inputs, [outputs], columns, quantizable)[0]
        biases = self._biases(outputs, is_added=columns is None or columns.start == 0) if bias else None
        if isinstance(weight, Fp8):
            assert self.fp8.kernels is not None
            return Fp8Linear(weight, biases, self.fp8.kernels)
        return self.linear_over(weight, biases, is_shared=False)

    def linear_over(self, weight: Tensor, bias: Tensor | None = None, *, is_shared: bool = True) -> Projection:
        self._linears.append((linear := Linear(weight, bias), not is_shared))
        return linear

    def experts(
        self, inputs: int, outputs: Sequence[Sequence[WeightShard]], columns: range | None = None
    ) -> Tensor | Fp8:
        """Like the weight of `linear`, with a matrix for each expert."""
        return self._matrices(inputs, outputs, columns, quantizable=True)

    def seal(self) -> None:
        """Call it after loading. A packed weight's plain form is freed, but the views of it stay."""
        for linear, is_alone in self._linears:
            linear.pack()
            if linear.packed is not None and is_alone:
                linear.weight.untyped_storage().resize_(0)

    def unseal(self) -> None:
        """Makes the slots' targets whole again, to be written to."""
        for linear, is_alone in self._linears:
            if linear.packed is not None and is_alone:
                linear.weight.untyped_storage().resize_(linear.weight.nbytes)
                linear.weight.copy_(linear.packed.to_dense())
            linear.packed = None

    @property
    def size_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())

    def tensors(self) -> Iterator[Tensor]:
        """Views that between them cover every weight."""
        return (tensor for slot in self.slots.values() for part in slot.parts for tensor in part.tensors)

    def _matrices(
        self, inputs: int, matrices: Sequence[Sequence[WeightShard]], columns: range | None, quantizable: bool
    ) -> Tensor | Fp8:
        starts = [0, *accumulate(len(rows.taken) for rows in matrices[0])]
        shape = len(matrices), starts[-1], inputs if columns is None else len(columns)
        quantizes = quantizable and self.fp8.quantizes
        stack: Tensor | Fp8
        if self.fp8.kernels and all(quantizes or self._is_fp8(rows.name) for matrix in matrices for rows in matrix):
            cuts = [*starts[:-1], *(rows.taken.start for rows in matrices[0])]
            stack = self._empty_fp8(shape, cuts, columns or range(inputs), matrices[0][0].name)
        else:
            stack = torch.empty(shape, device=self.device, dtype=self.dtype)
        for number, matrix in enumerate(matrices):
            for rows, start in zip(matrix, starts, strict=False):
                which, count = rows.stack or (None, None)
                stored_shape = (rows.total, inputs) if count is None else (count, rows.total, inputs)
                slot = self.slots.setdefault(rows.name, WeightSlot(stored_shape, quantizes=quantizes))
                slot.parts.append(SlotPart(_rows(stack[number], start, len(rows.taken)), rows.taken, columns, which))
        return stack

    def _is_fp8(self, name: str) -> bool:
        return name in self.stored and self.stored[name].dtype == FP8_DTYPE

    def _empty_fp8(self, shape: tuple[int, int, int], row_cuts: Iterable[int], columns: range, name: str) -> Fp8:
        """Its blocks are small enough that each lies within one block of a stored tensor."""
        down = math.gcd(_FP8_BLOCK, self.fp8.block[0], *row_cuts)
        across = math.gcd(_FP8_BLOCK, self.fp8.block[1], columns.start)
        if self.fp8.block[1] % _MIN_FP8_COLUMNS:
            raise StartupError(
                f"weight_block_size in config.json is {self.fp8.block[1]} columns wide, and the FP8 kernels need a "
                f"multiple of {_MIN_FP8_COLUMNS}; quantize the model again in blocks of {_FP8_BLOCK}."
            )
        if across < _MIN_FP8_COLUMNS:
            raise StartupError(
                f"A rank's part of {name} would have {across} columns under one FP8 scale, and needs "
                f"{_MIN_FP8_COLUMNS}; lower --tp, or spread the experts with --ep."
            )
        scales = torch.empty(
            (shape[0], -(-shape[1] // down), -(-shape[2] // across)), device=self.device, dtype=torch.float32
        )
        values = torch.empty(shape, device=self.device, dtype=limits_of(self.device).fp8_dtype)
        return Fp8(values, scales, (down, across))

    def _biases(self, outputs: Sequence[WeightShard], is_added: bool) -> Tensor:
        sizes = [len(rows.taken) for rows in outputs]
        biases = torch.zeros(sum(sizes), device=self.device, dtype=self.dtype)
        for rows, target in zip(outputs, biases.split_with_sizes(sizes), strict=True):
            slot = self.slots.setdefault(rows.name.removesuffix("weight") + "bias", WeightSlot((rows.total,)))
            if is_added:
                slot.parts.append(SlotPart(target, rows.taken))
        return biases


def _rows(matrix: Tensor | Fp8, start: int, count: int) -> Tensor | Fp8:
    if isinstance(matrix, Tensor):
        return matrix[start : start + count]
    down = matrix.block[0]
    scales = matrix.scales[start // down : -(-(start + count) // down)]
    return Fp8(matrix.values[start : start + count], scales, matrix.block)

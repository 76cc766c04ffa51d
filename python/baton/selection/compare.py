"""The numerical comparison of what a kernel returns and writes with what its reference does."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

# Tolerances, as multiples of a type's rounding error. They leave room for the outliers of real weights: a false alarm
# would cost a model its fast path, and a wrong mask, index or scale gives an error near 1.
ONE_ROUNDING, MANY_ROUNDINGS = 4, 12
_FP8_TOLERANCE = 0.25
_MIN_EPSILON = 2.0**-12  # fp32 sums are long, and their order is free
_ELEMENTS_AT_ONCE = 1 << 24
_FLAT_ROW_ELEMENTS = 1 << 16
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Mismatch(ArithmeticError):
    """An implementation's result differs from the reference's by more than the tolerance."""


class Work(NamedTuple):
    """The bytes that a call must move and the FLOPs that it must do, which give its roofline."""

    size_bytes: int
    operations: int = 0


def tensors_of(result: Any) -> list[Tensor]:
    return [part for part in (result if isinstance(result, tuple) else (result,)) if isinstance(part, Tensor)]


@dataclass(frozen=True)
class KernelCall(Generic[T]):
    """One call of an operation, which any of its implementations can make."""

    run: Callable[[T], Any]
    tolerance: float
    work: Callable[[Any], Work]  # given its result
    written: Sequence[Tensor] = ()  # the arguments that it changes
    comparable: Callable[[Any], Sequence[Tensor]] = tensors_of  # the parts of a result that the reference defines
    tied_share: float = 0.0  # of the rows, which may differ since ties go either way


def tolerance_for(dtype: torch.dtype, roundings: int, may_quantize: bool = False) -> float:
    return _FP8_TOLERANCE if may_quantize else roundings * max(torch.finfo(dtype).eps, _MIN_EPSILON)


class KernelComparison(Generic[T]):
    """Runs one call with a candidate kernel and with the reference, and compares them.

    Both get the very same tensors, so the candidate meets the strides that it will in use.
    """

    def __init__(self, call: KernelCall[T]) -> None:
        self._call = call
        self._writes = [_Writes(tensor) for tensor in call.written]
        self._actual: list[Tensor] = []

    def run_candidate(self, candidate: T) -> None:
        self._actual = [tensor.clone() for tensor in self._call.comparable(self._call.run(candidate))]

    def run_reference(self, reference: T) -> Any:
        """Undoes the candidate's writes, and leaves the reference's."""
        for writes in self._writes:
            writes.note()
        for writes in self._writes:  # only now, since views of the KV pool may overlap
            writes.undo()
        return self._call.run(reference)

    def error(self, expected_result: Any) -> float:
        """Returns the candidate's worst error, and raises Mismatch if that is over the tolerance."""
        call, worst = self._call, 0.0
        results = zip(self._actual, call.comparable(expected_result), strict=True)
        for actual, expected in chain(results, (writes.both() for writes in self._writes)):
            tolerance = max(call.tolerance, _FP8_TOLERANCE) if expected.itemsize == 1 else call.tolerance
            worst = max(worst, assert_close(actual, expected, tolerance, math.ceil(call.tied_share * len(expected))))
        return worst


class _Writes:
    """Tracks the writes to one tensor. That may be a whole KV pool, so it is copied once, and searched in slices."""

    def __init__(self, tensor: Tensor) -> None:
        rows = tensor if tensor.dim() > 1 else tensor.view(-1, math.gcd(len(tensor), _FLAT_ROW_ELEMENTS))
        self._dtype = tensor.dtype
        self._bits = rows.view(_INTEGER_OF_SIZE[tensor.itemsize])  # so that a NaN equals itself
        self._before = self._bits.clone()

    def note(self) -> None:
        self._rows = self._changed_rows()
        self._values = self._bits[self._rows]

    def undo(self) -> None:
        self._bits[self._rows] = self._before[self._rows]

    def both(self) -> tuple[Tensor, Tensor]:
        """The rows that either has written, with zeros for all that both left alone: a cache may hold anything."""
        rows = torch.unique(torch.cat([self._rows, self._changed_rows()]))
        before, expected = self._before[rows], self._bits[rows]
        actual = before.index_copy(0, torch.searchsorted(rows, self._rows), self._values)
        is_kept = (actual == before).logical_and_(expected == before)
        return actual.masked_fill_(is_kept, 0).view(self._dtype), expected.masked_fill_(is_kept, 0).view(self._dtype)

    def _changed_rows(self) -> Tensor:
        at_once = max(1, _ELEMENTS_AT_ONCE // math.prod(self._bits.shape[1:]))
        slices = zip(torch.split(self._bits, at_once), torch.split(self._before, at_once), strict=True)
        return torch.cat([(now != before).flatten(1).any(1) for now, before in slices]).nonzero()[:, 0]


def assert_close(actual: Tensor, expected: Tensor, tolerance: float, tied_rows: int = 0) -> float:
    """Returns the worst row's error, relative to that row or to a typical one, whichever is larger."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise Mismatch(f"it gave {actual.dtype} {list(actual.shape)} for {expected.dtype} {list(expected.shape)}")
    if not expected.numel():
        return 0.0
    if not expected.is_floating_point():
        if not torch.equal(actual, expected):
            raise Mismatch("its integers differ from the reference's")
        return 0.0
    width = expected.shape[-1]
    pieces = (torch.split(t.reshape(-1, width), max(1, _ELEMENTS_AT_ONCE // width)) for t in (actual, expected))
    distances, lengths = torch.cat([_row_norms(*pair) for pair in zip(*pieces, strict=True)], dim=1).cpu().double()
    if distances.isinf().any():
        raise Mismatch("it differs from the reference by NaN or infinity")
    errors = (distances / lengths.clamp(min=max(float(lengths.mean()), 1e-30))).sort(descending=True).values
    if (error := float(errors[tied_rows]) if tied_rows < len(errors) else 0.0) > tolerance:
        raise Mismatch(f"it differs from the reference by a relative error of {error:.2g} (limit: {tolerance:.2g})")
    return error


def _row_norms(actual: Tensor, expected: Tensor) -> Tensor:
    """The norms of the differences and of the expected rows. Where only one side is finite, the first is infinite."""
    actual, expected = actual.float(), expected.float()
    is_finite = expected.isfinite()
    difference = (actual - expected).where(is_finite, 0).masked_fill_(actual.isfinite() != is_finite, math.inf)
    return torch.stack([difference.norm(dim=1), expected.where(is_finite, 0).norm(dim=1)])

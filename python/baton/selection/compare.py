"""Compares what an implementation returns and writes with what the reference does."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

# Tolerances, as multiples of a type's rounding error. They leave room for the outliers of real weights: a false alarm
# would cost a model its fast path, and a wrong mask, index or scale gives an error near 1.
ONE_ROUNDING, MANY_ROUNDINGS = 4, 12
FP8_TOLERANCE = 0.25
_LEAST_EPSILON = 2.0**-12  # fp32 sums are long, and their order is free
_ELEMENTS_AT_ONCE = 1 << 24
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Mismatch(ArithmeticError):
    pass


class Work(NamedTuple):
    """The least that a call must do."""

    size_bytes: int
    operations: int = 0


def tensors_of(result: Any) -> list[Tensor]:
    return [part for part in (result if isinstance(result, tuple) else (result,)) if isinstance(part, Tensor)]


@dataclass(frozen=True)
class Call(Generic[T]):
    """One call of an operation, which any of its implementations can make."""

    run: Callable[[T], Any]
    tolerance: float
    work: Callable[[Any], Work]  # given its result
    written: Sequence[Tensor] = ()  # the arguments that it changes
    comparable: Callable[[Any], Sequence[Tensor]] = tensors_of  # the parts of a result that the reference defines
    tied_share: float = 0.0  # of the rows, which may differ since ties go either way


def tolerance_for(dtype: torch.dtype, roundings: int) -> float:
    return roundings * max(torch.finfo(dtype).eps, _LEAST_EPSILON)


class Comparison(Generic[T]):
    """Both implementations get the very same tensors, so the candidate meets the strides that it will in use."""

    def __init__(self, call: Call[T]) -> None:
        self._call = call
        self._before = [tensor.clone() for tensor in call.written]
        self._actual: list[Tensor] = []

    def run_candidate(self, candidate: T) -> None:
        result = self._call.run(candidate)
        self._actual = [tensor.clone() for tensor in (*self._call.written, *self._call.comparable(result))]

    def run_reference(self, reference: T) -> Any:
        """Undoes the candidate's writes, and leaves the reference's."""
        for tensor, before in zip(self._call.written, self._before, strict=True):
            tensor.copy_(before)
        return self._call.run(reference)

    def error(self, expected_result: Any) -> float:
        """Raises Mismatch if it is over the tolerance."""
        call, worst = self._call, 0.0
        expected = [*call.written, *call.comparable(expected_result)]
        for number, (mine, theirs) in enumerate(zip(self._actual, expected, strict=True)):
            tolerance = max(call.tolerance, FP8_TOLERANCE) if theirs.dtype.itemsize == 1 else call.tolerance
            if number < len(self._before):
                mine, theirs = _changes(self._before[number], mine, theirs)
            worst = max(worst, assert_close(mine, theirs, tolerance, call.tied_share))
        return worst


def assert_close(actual: Tensor, expected: Tensor, tolerance: float, tied_share: float = 0.0) -> float:
    """Returns the worst row's error, relative to that row or to a typical one, whichever is larger."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise Mismatch(f"it gave {actual.dtype} {list(actual.shape)} for {expected.dtype} {list(expected.shape)}")
    if not expected.is_floating_point() or not expected.numel():
        if not torch.equal(actual, expected):
            raise Mismatch("its integers differ from the reference's")
        return 0.0
    width = expected.shape[-1]
    pieces = (torch.split(t.reshape(-1, width), max(1, _ELEMENTS_AT_ONCE // width)) for t in (actual, expected))
    distances, lengths = torch.cat([_row_norms(*pair) for pair in zip(*pieces, strict=True)], dim=1).cpu().double()
    errors = (distances / lengths.clamp(min=max(float(lengths.mean()), 1e-30))).sort().values
    kept = errors[: len(errors) - math.ceil(tied_share * len(errors))]
    if (error := float(kept[-1]) if len(kept) else 0.0) > tolerance:
        found = "NaN or infinity" if math.isinf(error) else f"a relative error of {error:.2g} (limit: {tolerance:.2g})"
        raise Mismatch(f"it differs from the reference by {found}")
    return error


def _row_norms(actual: Tensor, expected: Tensor) -> Tensor:
    """Of the differences, and of the expected rows. Where only one side is finite, the difference is infinite."""
    actual, expected = actual.float(), expected.float()
    is_finite = expected.isfinite()
    difference = (actual - expected).where(is_finite, 0).masked_fill_(actual.isfinite() != is_finite, math.inf)
    return torch.stack([difference.norm(dim=1), expected.where(is_finite, 0).norm(dim=1)])


def _changes(before: Tensor, actual: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """The rows that either has written, with zeros for all that both left alone: a cache may hold anything."""
    if not before.is_floating_point():
        return actual, expected
    old, mine, theirs = (tensor.view(_INTEGER_OF_SIZE[before.itemsize]) for tensor in (before, actual, expected))
    is_changed = (mine != old).logical_or_(theirs != old)
    rows = is_changed.any(-1)
    mine, theirs = (bits[rows].where(is_changed[rows], 0).view(before.dtype) for bits in (mine, theirs))
    return mine, theirs

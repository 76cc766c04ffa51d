"""Where the tensors of a checkpoint go."""

from dataclasses import dataclass, field

from torch import Tensor

from baton_kernel.fp8 import Fp8

SCALE_SUFFIX = "_scale_inv"


@dataclass(frozen=True)
class Part:
    """A region of a stored tensor, and the view of a parameter that it fills."""

    target: Tensor | Fp8
    rows: range
    columns: range | None = None  # None for all
    matrix: int | None = None  # its number, if the tensor is a stack

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.target.values, self.target.scales) if isinstance(self.target, Fp8) else (self.target,)


@dataclass
class Slot:
    shape: tuple[int, ...]  # as stored
    parts: list[Part] = field(default_factory=list)  # none, if only other ranks use the tensor
    quantizes: bool = False  # it is rounded to FP8 on the way, even if its target is wider
    offset: float = 0.0  # added to each element

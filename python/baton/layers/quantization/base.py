"""`QuantMethod`, the interface of a quantization format, and its implementation for unquantized weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pkgutil import resolve_name
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor

from baton.layers.linear import Linear, LinearLayer
from baton.layers.quantization.formats import QUANT_FORMATS, QuantConfig, on_load_configs
from baton.parallel.moe.base import DispatchOutput, MaskedDispatched
from baton_kernel import Kernels

# A plain tensor, or a format's own dataclass. That has the values as its first tensor field and the scales after them,
# a `shape`, and indexing that takes one matrix of a stack. Only the format's method may look further into it.
Weight: TypeAlias = Any


def tensors_of(weight: Weight) -> tuple[Tensor, ...]:
    """The tensors that hold a weight, with its values first."""
    return (weight,) if isinstance(weight, Tensor) else tuple(_tensor_fields(weight).values())


def map_tensors(weight: Weight, change: Callable[[Tensor], Tensor]) -> Weight:
    """A weight of the same format, with `change` applied to each of its tensors."""
    if isinstance(weight, Tensor):
        return change(weight)
    return replace(weight, **{name: change(tensor) for name, tensor in _tensor_fields(weight).items()})


def _tensor_fields(weight: Weight) -> dict[str, Tensor]:
    return {name: value for name, value in vars(weight).items() if isinstance(value, Tensor)}


@dataclass(frozen=True)
class WeightSpec:
    """A stack of matrices to allocate: a rank's part of one linear layer, or of one projection of its experts."""

    name: str  # of the first stored tensor in it, for errors
    shape: tuple[int, int, int]  # matrices, rows, columns
    row_cuts: tuple[int, ...]  # where each piece starts, both here and in its stored tensor
    first_column: int  # in the stored tensors
    dtype: torch.dtype  # of activations
    device: torch.device
    stored_dtype: torch.dtype | None = None  # a 16-bit type, if all its values are loaded from that unchanged


@dataclass(frozen=True)
class QuantMethod(ABC):
    """A quantization format: how its weights are created, loaded, finished and applied, as in SGLang.

    A model has one method, and the code in `models/` knows weights only through it. Tensors that stay plain in a
    quantized model, such as norms, go through `UnquantizedMethod`. Stored dtypes are spelled as safetensors does.
    """

    stored_dtype: ClassVar[str | None] = None  # of its values in a checkpoint
    suffixes: ClassVar[tuple[str, ...]] = ()  # a weight's name plus each of these names a tensor of its scales

    config: QuantConfig | None = None
    quantizes: bool = False  # projections that are stored plain are quantized as they load
    kernels: Kernels | None = None  # None if no kernels run the format, so that weights are dequantized as they load

    @property
    def name(self) -> str:
        return "none" if self.config is None else self.config.name

    @property
    def takes_fp8_tokens(self) -> bool:
        """Whether the MoE dispatcher may send tokens to its experts in FP8."""
        return False

    def for_stored(self, dtypes: Iterable[str]) -> "QuantMethod":
        """The method that loads tensors of these dtypes."""
        return self

    # Create

    @abstractmethod
    def create_weight(self, spec: WeightSpec) -> Weight:
        """Allocates an empty stack of matrices. Raises StartupError if the format cannot be cut in this way."""

    @abstractmethod
    def view_rows(self, matrix: Weight, start: int, count: int) -> Weight:
        """A view of the rows that one stored tensor fills."""

    # Load

    @abstractmethod
    def stored_shapes(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """The shapes of the tensors that store a weight of this shape, by suffix. That of the values is ""."""

    @abstractmethod
    def assemble(self, tensors: Mapping[str, Tensor]) -> Weight:
        """Joins a weight's stored tensors, given by suffix, without copying its values."""

    @abstractmethod
    def load_weight(
        self, target: Weight, source: Weight, rows: range, columns: range | None, device: torch.device
    ) -> None:
        """Fills `target` from a region of `source`, converting on `device`. Either may be a plain tensor.

        If both are, the numbers are still rounded as the format would round them.
        """

    @abstractmethod
    def dummy_noise(self, unit: Tensor, peak: float) -> Weight:
        """The numbers `unit * peak`, for `unit` in [-1, 1], as one row of values under scales that broadcast."""

    # Finish

    def finish_loading(self, layer: Any, is_shared: bool) -> None:  # noqa: B027
        """Repacks the weight of a loaded linear layer. One that `is_shared` must also stay as it is."""

    def reopen(self, layer: Any, is_shared: bool) -> None:  # noqa: B027
        """Undoes `finish_loading`, so that a weight update can write to the views."""

    # Apply

    @abstractmethod
    def linear(self, weight: Weight, bias: Tensor | None) -> LinearLayer:
        """The layer that applies one matrix."""

    def apply_experts(
        self, kernels: Kernels, tokens: DispatchOutput, matrices: tuple[Weight, Weight], load: float
    ) -> Tensor:
        """Runs tokens through the stacks (gate_up, down), of which either may have stayed plain.

        `load` is the number of tokens that an expert can expect.
        """
        if isinstance(tokens, MaskedDispatched):
            return kernels.run_masked_experts(tokens.x, tokens.counts, *matrices, load)
        return kernels.run_experts(tokens.x, tokens.experts, tokens.weights, *matrices, load)


class UnquantizedMethod(QuantMethod):
    """Plain weights, in the dtype of activations."""

    def for_stored(self, dtypes: Iterable[str]) -> QuantMethod:
        """Quantized tensors that no config announces, as a trainer may send, have their format's default settings."""
        found, methods = set(dtypes), (_method_of(config, False, self.kernels) for config in on_load_configs().values())
        return next((method for method in methods if method.stored_dtype in found), self)

    def create_weight(self, spec: WeightSpec) -> Weight:
        return torch.empty(spec.shape, device=spec.device, dtype=spec.dtype)

    def view_rows(self, matrix: Tensor, start: int, count: int) -> Tensor:
        return matrix[start : start + count]

    def stored_shapes(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        return {"": shape}

    def assemble(self, tensors: Mapping[str, Tensor]) -> Tensor:
        return tensors[""]

    def load_weight(
        self, target: Tensor, source: Tensor, rows: range, columns: range | None, device: torch.device
    ) -> None:
        region = source[rows.start : rows.stop]
        target.copy_(region if columns is None else region[:, columns.start : columns.stop])

    def dummy_noise(self, unit: Tensor, peak: float) -> Tensor:
        return unit * peak

    def finish_loading(self, layer: Linear, is_shared: bool) -> None:
        """The plain form of a packed weight is freed, but the views of it stay."""
        layer.pack()
        if layer.packed is not None and not is_shared:
            layer.weight.untyped_storage().resize_(0)

    def reopen(self, layer: Linear, is_shared: bool) -> None:
        if layer.packed is not None and not is_shared:
            layer.weight.untyped_storage().resize_(layer.weight.nbytes)
            layer.weight.copy_(layer.packed.to_dense())
        layer.packed = None

    def linear(self, weight: Tensor, bias: Tensor | None) -> LinearLayer:
        return Linear(weight, bias)

    def embed(self, tokens: Tensor, table: Tensor) -> Tensor:
        return torch.nn.functional.embedding(tokens, table)


UNQUANTIZED = UnquantizedMethod()


def choose_quant_method(
    stored: QuantConfig | None, flag: str | None = None, kernels: Kernels | None = None, is_dummy: bool = False
) -> QuantMethod:
    """The method for a checkpoint's quantization_config or, if it has none, for the value of `--quantization`."""
    if stored is not None:
        return _method_of(stored, is_dummy, kernels)  # dummy weights have no stored dtypes to go by
    return UnquantizedMethod(kernels=kernels) if flag is None else _method_of(on_load_configs()[flag], True, kernels)


def _method_of(config: QuantConfig, quantizes: bool, kernels: Kernels | None) -> QuantMethod:
    method: type[QuantMethod] = resolve_name(QUANT_FORMATS[config.name].method)
    return method(config, quantizes, kernels)

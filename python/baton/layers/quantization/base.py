"""`QuantMethod`, the interface of a quantization format, and its implementation for unquantized weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pkgutil import resolve_name
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor

from baton.layers.linear import Linear, LinearLayer
from baton.layers.quantization.formats import QUANT_FORMATS, QuantConfig, on_load_configs
from baton.parallel.moe.base import DispatchOutput, MaskedDispatched
from baton.utils.errors import StartupError
from baton_kernel import Kernels
from baton_kernel.prologue_epilogue import ExpertEpilogue

# A plain tensor, or a format's own dataclass. That has the values as its first tensor field and the scales after them,
# a `shape`, and indexing that takes one matrix of a stack. Only the format's method may look further into it.
Weight: TypeAlias = Any
Shapes: TypeAlias = dict[str, tuple[int, ...]]

PLAIN_DTYPES = "BF16", "F16", "F32", "F64"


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
    stored_columns: int  # of the stored tensors, of which a rank may hold only some
    is_experts: bool  # it goes to `apply_experts`, and not to `linear`
    stored_dtype: torch.dtype | None = None  # the 16-bit type of all its stored values or, if quantized, scales


@dataclass(frozen=True)
class QuantMethod(ABC):
    """A quantization format: how its weights are created, loaded, finished and applied, as in SGLang.

    A model has one method, with the `others` of a checkpoint that mixes schemes, and the code in `models/` knows
    weights only through them. Tensors that stay plain, such as norms, go through `UnquantizedMethod`.
    Stored dtypes are spelled as safetensors does. A suffix names one of a weight's tensors: it is added to the weight's
    name or, if it begins with a dot, to that of its module.
    """

    stored_dtype: ClassVar[str | None] = None  # of its values in a checkpoint
    # Tensors that a checkpoint may hold for a weight, and that are not needed. Activations get no stored scales here.
    spare_suffixes: ClassVar[tuple[str, ...]] = (
        *("_shape", "_zero_point"),
        *(".input_scale", ".input_global_scale", ".input_zero_point", ".activation_scale"),
    )
    # Where one of these is false, the weights concerned are dequantized as they load.
    has_cpu_kernels: ClassVar[bool] = False  # the C++ kernels take its weights
    has_expert_kernels: ClassVar[bool] = False  # `apply_experts` takes its weights

    config: QuantConfig | None = None
    quantizes: bool = False  # projections that are stored plain are quantized as they load
    kernels: Kernels | None = None  # None if no kernels run the format, so that weights are dequantized as they load
    panel_rows: int = 0  # the rows that the C++ kernels pack together; 0 unless `kernels` are those
    others: tuple["QuantMethod", ...] = ()

    @property
    def settings(self) -> Mapping[str, Any]:
        return {} if self.config is None else self.config.settings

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

    def holds(self, spec: WeightSpec) -> bool:
        """Whether a weight stays in this format. If not, it is dequantized as it loads."""
        if self.kernels is None or (self.panel_rows and not self.has_cpu_kernels):
            return False
        return self.has_expert_kernels or not spec.is_experts

    @abstractmethod
    def create_weight(self, spec: WeightSpec) -> Weight:
        """Allocates an empty stack of matrices. Raises StartupError if the format cannot be cut in this way."""

    @abstractmethod
    def view_rows(self, matrix: Weight, start: int, count: int) -> Weight:
        """A view of the rows that one stored tensor fills."""

    # Load

    @abstractmethod
    def stored_shapes(self, shape: tuple[int, ...]) -> Shapes:
        """The shapes of the tensors that store a weight of this shape, by suffix. That of the values is "".

        The others may be stored with more or fewer dimensions of size 1.
        """

    def stored_dtypes(self, suffix: str) -> Collection[str]:
        return PLAIN_DTYPES if suffix else (self.stored_dtype or "",)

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
        """Dummy weights: `unit * peak`, for `unit` in [-1, 1], as one row of values under scales that broadcast."""

    # Finish

    def check(self, name: str, weight: Weight) -> None:  # noqa: B027
        """Raises StartupError if the stored tensors that a loaded weight joins do not go together."""

    def finish_loading(self, layer: Any, is_shared: bool) -> None:  # noqa: B027
        """Repacks the weight of a loaded linear layer. One that `is_shared` must also stay as it is."""

    def reopen(self, layer: Any, is_shared: bool) -> None:  # noqa: B027
        """Undoes `finish_loading`, so that a weight update can write to the views."""

    # Apply

    @abstractmethod
    def linear(self, weight: Weight, bias: Tensor | None) -> LinearLayer:
        """The layer that applies one matrix."""

    def apply_experts(
        self,
        kernels: Kernels,
        tokens: DispatchOutput,
        matrices: tuple[Weight, Weight],
        load: float,
        *epilogue: ExpertEpilogue,
    ) -> Tensor:
        """Runs tokens through the stacks (gate_up, down), of which either may have stayed plain.

        `load` is the number of tokens that an expert can expect. Only experts that need an `epilogue` give one.
        """
        if isinstance(tokens, MaskedDispatched):
            return kernels.run_masked_experts(tokens.x, tokens.counts, *matrices, load, *epilogue)
        return kernels.run_experts(tokens.x, tokens.experts, tokens.weights, *matrices, load, *epilogue)


class UnquantizedMethod(QuantMethod):
    """Plain weights, in the dtype of activations."""

    def for_stored(self, dtypes: Iterable[str]) -> QuantMethod:
        """The method for quantized tensors that no config announces, as a trainer may send, with default settings."""
        found, configs = set(dtypes), on_load_configs().values()
        methods = (_method_of(config, False, self.kernels, self.panel_rows) for config in configs)
        return next((method for method in methods if method.stored_dtype in found), self)

    def create_weight(self, spec: WeightSpec) -> Weight:
        return torch.empty(spec.shape, device=spec.device, dtype=spec.dtype)

    def view_rows(self, matrix: Tensor, start: int, count: int) -> Tensor:
        return matrix[start : start + count]

    def stored_shapes(self, shape: tuple[int, ...]) -> Shapes:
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
        """Packs the weight for oneDNN. The storage of the plain form is freed, but the views of it stay."""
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
    stored: QuantConfig | None,
    flag: str | None = None,
    kernels: Kernels | None = None,
    is_dummy: bool = False,
    panel_rows: int = 0,
) -> QuantMethod:
    """The method for a checkpoint's quantization_config or, if it has none, for the value of `--quantization`."""
    if stored is not None:
        return _method_of(stored, is_dummy, kernels, panel_rows)  # dummy weights have no stored dtypes to go by
    if flag is None:
        return UnquantizedMethod(kernels=kernels, panel_rows=panel_rows)
    if flag not in (configs := on_load_configs()):
        raise StartupError(
            f"--quantization {flag} needs a checkpoint in that format; Baton rounds only to {', '.join(configs)}."
        )
    return _method_of(configs[flag], True, kernels, panel_rows)


def _method_of(config: QuantConfig, quantizes: bool, kernels: Kernels | None, panel_rows: int) -> QuantMethod:
    method: type[QuantMethod] = resolve_name(config.method or QUANT_FORMATS[config.name].method)
    others = tuple(_method_of(other, quantizes, kernels, panel_rows) for other in config.others)
    return method(config, quantizes, kernels, panel_rows, others)

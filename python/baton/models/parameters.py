"""Allocates a rank's parameters, and records which regions of which checkpoint tensors fill each."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

from baton.layers.linear import LinearLayer
from baton.layers.quantization.base import UNQUANTIZED, QuantMethod, UnquantizedMethod, Weight, WeightSpec, tensors_of
from baton.models.loader.source import FLOAT_DTYPES, StoredTensor
from baton_kernel.cpp.kernels import pack, unpack
from baton_kernel.packed import Packed

_NARROW_DTYPES: dict[str | None, torch.dtype] = {"bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class SlotPart:
    """A region of a stored tensor, and the view of a parameter that it fills."""

    target: Weight
    rows: range
    columns: range | None = None  # None for all
    matrix: int | None = None  # its number, if the tensor is a stack

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tensors_of(self.target)


@dataclass
class WeightSlot:
    """A checkpoint tensor that this rank expects, and the parts of parameters that it fills."""

    shape: tuple[int, ...]  # as stored
    parts: list[SlotPart] = field(default_factory=list)  # none, if only other ranks use the tensor
    quantizes: bool = False  # it is quantized as it loads, even if its target is plain
    offset: float = 0.0  # added to each element


@dataclass(frozen=True)
class WeightShard:
    """A weight shard: the rows of a stored matrix that this rank takes."""

    name: str
    total: int
    taken: range
    stack: tuple[int, int] | None = None  # (which, of how many), if the tensor holds a matrix for each expert


def shard_of(module: str, items: int, size: int = 1, taken: range | None = None) -> WeightShard:
    """A projection to `items` heads or channels of `size` rows each, of which this rank has those `taken`."""
    return WeightShard(f"{module}.weight", items * size, scaled(range(items) if taken is None else taken, size))


def scaled(items: range, size: int, start: int = 0) -> range:
    """The rows of some heads or channels, which have `size` rows each from `start` on."""
    return range(start + items.start * size, start + items.stop * size)


@dataclass
class Parameters:
    """A rank's parameters. Layers allocate them here, and the loader then fills the recorded slots."""

    device: torch.device
    dtype: torch.dtype
    stored: Mapping[str, StoredTensor] = field(default_factory=dict)  # empty for dummy weights
    quant: QuantMethod = UNQUANTIZED
    unquantized: UnquantizedMethod = UNQUANTIZED  # for the matrices that `quant` does not hold
    dummy_dtype: str | None = None  # the config's, in which dummy weights count as stored
    slots: dict[str, WeightSlot] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)  # stored tensors, or "module.", that need no slot on this rank
    _linears: list[tuple[LinearLayer, bool]] = field(default_factory=list)  # and whether its weight is shared
    _packed: list[Packed] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.use_checkpoint(self.stored, self.quant)

    def use_checkpoint(self, stored: Mapping[str, StoredTensor], quant: QuantMethod) -> None:
        self.stored, self.quant = stored, quant.for_stored(tensor.dtype for tensor in stored.values())

    def method_of(self, weight: Weight) -> QuantMethod:
        if isinstance(weight, Tensor):
            return UNQUANTIZED
        return self.unquantized if isinstance(weight, Packed) else self.quant

    def is_stored_quantized(self, name: str) -> bool:
        return name in self.stored and self.stored[name].dtype == self.quant.stored_dtype

    def tensor(
        self, name: str, *shape: int, taken: Sequence[range] | None = None, wide: bool = False, offset: float = 0.0
    ) -> Tensor:
        """A plain tensor of the `taken` rows, or all. It is fp32 if `wide` or offset, which 16 bits would round."""
        taken = [range(shape[0])] if taken is None else taken
        dtype = torch.float32 if wide or offset else self.dtype
        tensor = torch.empty((sum(map(len, taken)), *shape[1:]), device=self.device, dtype=dtype)
        parts = map(SlotPart, tensor.split_with_sizes([len(rows) for rows in taken]), taken)
        self.slots[name] = WeightSlot(shape, list(parts), offset=offset)
        return tensor

    def matrix(self, inputs: int, outputs: Sequence[WeightShard]) -> Tensor:
        """A plain matrix that holds these rows of several stored ones."""
        matrix: Tensor = self._stack(UNQUANTIZED, inputs, [outputs], None, quantizes=False)[0]
        return matrix

    def embedding(self, width: int, rows: WeightShard) -> Weight:
        """The table that `unquantized.embed` looks tokens up in."""
        return self._held(self._stack(self.unquantized, width, [[rows]], None, quantizes=False)[0])

    def linear(
        self,
        inputs: int,
        outputs: Sequence[WeightShard],
        *,
        columns: range | None = None,
        bias: bool = False,
        quantizable: bool = True,
    ) -> LinearLayer:
        """One GEMM for several projections of an input; their outputs lie side by side.

        With `columns` it takes that part of the input, and gives a term of a sum over ranks.
        """
        weight = self._held(self._matrices(inputs, [outputs], columns, quantizable)[0])
        biases = self._biases(outputs, is_added=columns is None or columns.start == 0) if bias else None
        return self.linear_over(weight, biases, is_shared=False)

    def linear_over(self, weight: Weight, bias: Tensor | None = None, *, is_shared: bool = True) -> LinearLayer:
        """A linear layer on a weight that exists already, such as a tied embedding."""
        self._linears.append((layer := self.method_of(weight).linear(weight, bias), is_shared))
        return layer

    def experts(self, inputs: int, outputs: Sequence[Sequence[WeightShard]], columns: range | None = None) -> Weight:
        """Like the weight of `linear`, with a matrix for each expert."""
        return self._held(self._matrices(inputs, outputs, columns, quantizable=True))

    def seal(self) -> None:
        """Finishes the weights after loading. Until `unseal`, the slots' targets may be packed, or have no storage."""
        for layer, is_shared in self._linears:
            self.method_of(layer.weight).finish_loading(layer, is_shared)
        for weight in self._packed:
            pack(weight)

    def unseal(self) -> None:
        """Makes the slots' targets whole again, to be written to."""
        for layer, is_shared in self._linears:
            self.method_of(layer.weight).reopen(layer, is_shared)
        for weight in self._packed:
            unpack(weight)

    def widen(self, targets: Iterable[Tensor]) -> None:
        """Moves the 16-bit weights that hold these targets into the type of activations. Call it while unsealed."""
        views = defaultdict(list)
        for view in (*self.tensors(), *(weight.values for weight in self._packed)):
            views[view.untyped_storage().data_ptr()].append(view)
        for address in {target.untyped_storage().data_ptr() for target in targets}:
            wide = views[address][-1].to(self.dtype)  # the whole weight
            for view in views.pop(address):
                view.data = wide.as_strided(view.shape, view.stride(), view.storage_offset())

    @property
    def size_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())

    def tensors(self) -> Iterator[Tensor]:
        """Views that between them cover every weight."""
        return (tensor for slot in self.slots.values() for part in slot.parts for tensor in part.tensors)

    def _held(self, weight: Weight) -> Weight:
        if isinstance(weight, Packed):
            self._packed.append(weight)
        return weight

    def _stored_dtype(self, matrices: Sequence[Sequence[WeightShard]]) -> torch.dtype | None:
        names = (rows.name for matrix in matrices for rows in matrix)
        first, *others = {
            FLOAT_DTYPES.get(self.stored[name].dtype) if name in self.stored else self.dummy_dtype for name in names
        }
        return None if others else _NARROW_DTYPES.get(first)

    def _matrices(
        self, inputs: int, matrices: Sequence[Sequence[WeightShard]], columns: range | None, quantizable: bool
    ) -> Weight:
        quantizes = quantizable and self.quant.quantizes
        is_quantized = quantizes or all(self.is_stored_quantized(rows.name) for matrix in matrices for rows in matrix)
        method = self.quant if is_quantized and self.quant.kernels is not None else self.unquantized
        return self._stack(method, inputs, matrices, columns, quantizes)

    def _stack(
        self,
        method: QuantMethod,
        inputs: int,
        matrices: Sequence[Sequence[WeightShard]],
        columns: range | None,
        quantizes: bool,
    ) -> Weight:
        starts = [0, *accumulate(len(rows.taken) for rows in matrices[0])]
        shape = len(matrices), starts[-1], inputs if columns is None else len(columns)
        cuts = *starts[:-1], *(rows.taken.start for rows in matrices[0])
        first_column = 0 if columns is None else columns.start
        stored_dtype = None if quantizes else self._stored_dtype(matrices)
        stack = method.create_weight(
            WeightSpec(matrices[0][0].name, shape, cuts, first_column, self.dtype, self.device, stored_dtype)
        )
        for number, matrix in enumerate(matrices):
            for rows, start in zip(matrix, starts, strict=False):
                which, count = rows.stack or (None, None)
                stored_shape = (rows.total, inputs) if count is None else (count, rows.total, inputs)
                slot = self.slots.setdefault(rows.name, WeightSlot(stored_shape, quantizes=quantizes))
                target = method.view_rows(stack[number], start, len(rows.taken))
                slot.parts.append(SlotPart(target, rows.taken, columns, which))
        return stack

    def _biases(self, outputs: Sequence[WeightShard], is_added: bool) -> Tensor:
        sizes = [len(rows.taken) for rows in outputs]
        biases = torch.zeros(sum(sizes), device=self.device, dtype=self.dtype)
        for rows, target in zip(outputs, biases.split_with_sizes(sizes), strict=True):
            slot = self.slots.setdefault(rows.name.removesuffix("weight") + "bias", WeightSlot((rows.total,)))
            if is_added:
                slot.parts.append(SlotPart(target, rows.taken))
        return biases

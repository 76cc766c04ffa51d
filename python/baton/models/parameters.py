"""Allocates a rank's parameters, and records which regions of which checkpoint tensors fill each."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, groupby

import torch
from torch import Tensor

from baton.layers.linear import JoinedLinear, LinearLayer
from baton.layers.quantization.base import UNQUANTIZED, QuantMethod, UnquantizedMethod, Weight, WeightSpec, tensors_of
from baton.models.loader.formats import method_of_tensor, tensor_name
from baton.models.loader.source import FLOAT_DTYPES, StoredTensor
from baton_kernel.cpp.kernels import pack, unpack
from baton_kernel.packed import Packed
from baton_kernel.quantized import Quantized

_NARROW_DTYPES: dict[str | None, torch.dtype] = {"bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class SlotPart:
    """A region of a stored tensor, and the view of a parameter that it fills."""

    target: Weight
    rows: range
    columns: range | None = None  # None for all
    matrix: int | None = None  # its number, if the tensor is a stack
    parity: int | None = None  # if `rows` count only the even or the odd ones

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tensors_of(self.target)


@dataclass
class WeightSlot:
    """A checkpoint tensor that this rank expects, and the parts of parameters that it fills."""

    shape: tuple[int, ...]  # of its values, with a matrix's outputs before its inputs
    parts: list[SlotPart] = field(default_factory=list)  # none, if only other ranks use the tensor
    method: QuantMethod = UNQUANTIZED  # loads it if it is stored plain; a format rounds it even for a plain target
    offset: float = 0.0  # added to each element
    bounds: tuple[float, float] | None = None  # the least and the most that an element may be
    holds_indices: bool = False
    is_transposed: bool = False  # if it is stored plain

    @property
    def plain_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-2], *self.shape[:-3:-1]) if self.is_transposed else self.shape


@dataclass(frozen=True)
class WeightShard:
    """A weight shard: the rows of a stored matrix that this rank takes."""

    name: str
    total: int
    taken: range
    stack: tuple[int, int] | None = None  # (which, of how many), if the tensor holds a matrix for each expert
    parity: int | None = None  # as for a slot's part
    is_transposed: bool = False  # as for a slot

    def shape(self, inputs: int) -> tuple[int, ...]:
        return (self.total, inputs) if self.stack is None else (self.stack[1], self.total, inputs)


Matrices = Sequence[Sequence[WeightShard]]  # for each matrix of a stack, its rows


def shard_of(module: str, items: int, size: int = 1, taken: range | None = None) -> WeightShard:
    """A projection to `items` heads or channels of `size` rows each, of which this rank has those `taken`."""
    return WeightShard(f"{module}.weight", items * size, scaled(range(items) if taken is None else taken, size))


def scaled(items: range, size: int, start: int = 0) -> range:
    """The rows of some heads or channels, which have `size` rows each from `start` on."""
    return range(start + items.start * size, start + items.stop * size)


@dataclass(frozen=True)
class _Stack:
    """A stack of matrices, and how stored tensors fill it."""

    method: QuantMethod
    name: str
    weight: Weight
    plain_loader: QuantMethod  # loads the tensors that are stored plain
    inputs: int
    columns: range | None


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
    skipped: set[str] = field(default_factory=set)  # stored tensors, or "module.", that need no slot on this rank
    _linears: list[tuple[QuantMethod, LinearLayer, bool]] = field(default_factory=list)  # and if its weight is shared
    _stacks: list[_Stack] = field(default_factory=list)
    _packed: list[Packed] = field(default_factory=list)
    _derived: list[tuple[Tensor, Callable[[], Tensor]]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.use_checkpoint(self.stored, self.quant)

    def use_checkpoint(self, stored: Mapping[str, StoredTensor], quant: QuantMethod) -> None:
        self.stored, self.quant = stored, quant.for_stored(tensor.dtype for tensor in stored.values())

    def reader_of(self, name: str, shape: tuple[int, ...]) -> QuantMethod | None:
        """The format in which the checkpoint stores a weight, or None if that is plain."""
        return method_of_tensor(self.quant, name, shape, self.stored)

    def are_alike(self, inputs: int, outputs: Sequence[WeightShard]) -> bool:
        """Whether these projections are held in the same format."""
        first, *others = (self._format_of(rows, inputs, quantizable=True) for rows in outputs)
        return all(other is first for other in others)

    def tensor(
        self,
        name: str,
        *shape: int,
        taken: Sequence[range] | None = None,
        wide: bool = False,
        offset: float = 0.0,
        bounds: tuple[float, float] | None = None,
    ) -> Tensor:
        """A plain tensor of the `taken` rows, or all. It is fp32 if `wide` or offset, which 16 bits would round."""
        taken = [range(shape[0])] if taken is None else taken
        dtype = torch.float32 if wide or offset else self.dtype
        tensor = torch.empty((sum(map(len, taken)), *shape[1:]), device=self.device, dtype=dtype)
        parts = map(SlotPart, tensor.split_with_sizes([len(rows) for rows in taken]), taken)
        self.slots[name] = WeightSlot(shape, list(parts), offset=offset, bounds=bounds)
        return tensor

    def indices(self, name: str, *shape: int, stop: int) -> Tensor:
        """A tensor of int64, each of which is below `stop`."""
        tensor = torch.empty(shape, device=self.device, dtype=torch.int64)
        self.slots[name] = WeightSlot(
            shape, [SlotPart(tensor, range(shape[0]))], bounds=(0, stop - 1), holds_indices=True
        )
        return tensor

    def derived(self, compute: Callable[[], Tensor]) -> Tensor:
        """A small tensor that follows from other parameters, and is computed again whenever those have been loaded."""
        self._derived.append((tensor := compute().clone(memory_format=torch.contiguous_format), compute))
        return tensor

    def matrix(self, inputs: int, outputs: Sequence[WeightShard]) -> Tensor:
        """A plain matrix that holds these rows of several stored ones."""
        matrix: Tensor = self._stack(UNQUANTIZED, inputs, [outputs])[1][0]
        return matrix

    def embedding(self, width: int, rows: WeightShard) -> Weight:
        """The table that `unquantized.embed` looks tokens up in."""
        return self._note_packed(self._stack(self.unquantized, width, [[rows]])[1][0])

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
        layers = []
        for _, alike in groupby(outputs, lambda rows: id(self._format_of(rows, inputs, quantizable))):
            method, stack = self._matrices(inputs, [run := list(alike)], columns, quantizable)
            biases = self._biases(run, is_added=columns is None or columns.start == 0) if bias else None
            layers.append(method.linear(self._note_packed(stack[0]), biases))
            self._linears.append((method, layers[-1], False))
        return layers[0] if len(layers) == 1 else JoinedLinear(layers)

    def linear_over(self, table: Weight) -> LinearLayer:
        """A linear layer on an embedding's table."""
        self._linears.append((self.unquantized, layer := self.unquantized.linear(table, None), True))
        return layer

    def experts(self, inputs: int, outputs: Matrices, columns: range | None = None) -> Weight:
        """Like the weight of `linear`, with a matrix for each expert. Those of mixed formats are dequantized."""
        return self._note_packed(self._matrices(inputs, outputs, columns, quantizable=True, is_experts=True)[1])

    def refill(self, weight: Weight, old: Matrices, new: Matrices) -> None:
        """Notes that a stack of `experts` holds other matrices now, so that an update of the weights fills those."""
        for name in {rows.name for matrix in old for rows in matrix}:
            del self.slots[name]
        self._add_slots(next(stack for stack in self._stacks if stack.weight is weight), new)

    def seal(self) -> None:
        """Finishes the weights after loading. Until `unseal`, the slots' targets may be packed, or have no storage."""
        for stack in self._stacks:
            stack.method.check(stack.name, stack.weight)
        for method, layer, is_shared in self._linears:
            method.finish_loading(layer, is_shared)
        for weight in self._packed:
            pack(weight)
        for tensor, compute in self._derived:
            tensor.copy_(compute())

    def unseal(self) -> None:
        """Makes the slots' targets whole again, to be written to."""
        for method, layer, is_shared in self._linears:
            method.reopen(layer, is_shared)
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

    def _note_packed(self, weight: Weight) -> Weight:
        """Returns the weight, after noting those of its parts that `seal` must pack for the CPU's kernels."""
        if isinstance(weight, Packed):
            self._packed.append(weight)
        elif isinstance(weight, Quantized):
            self._packed += weight.panels
        return weight

    def _format_of(self, rows: WeightShard, inputs: int, quantizable: bool) -> QuantMethod | None:
        """The format that a matrix is stored in or will be rounded to, if any."""
        if (reader := self.reader_of(rows.name, rows.shape(inputs))) or not (quantizable and self.quant.quantizes):
            return reader
        methods = self.quant, *self.quant.others
        return next((method for method in methods if method.config is None or method.config.covers(rows.name)), None)

    def _stored_dtype(self, names: Iterable[str]) -> torch.dtype | None:
        first, *others = {
            FLOAT_DTYPES.get(self.stored[name].dtype) if name in self.stored else self.dummy_dtype for name in names
        }
        return None if others else _NARROW_DTYPES.get(first)

    def _matrices(
        self, inputs: int, matrices: Matrices, columns: range | None, quantizable: bool, is_experts: bool = False
    ) -> tuple[QuantMethod, Weight]:
        first, *others = (self._format_of(rows, inputs, quantizable) for matrix in matrices for rows in matrix)
        quantized = first if all(each is first for each in others) else None
        return self._stack(self.unquantized, inputs, matrices, columns, quantized, is_experts)

    def _stack(
        self,
        plain: QuantMethod,
        inputs: int,
        matrices: Matrices,
        columns: range | None = None,
        quantized: QuantMethod | None = None,
        is_experts: bool = False,
    ) -> tuple[QuantMethod, Weight]:
        """Allocates a stack, which the format `quantized` holds if it can, and otherwise `plain`."""
        starts = [0, *accumulate(len(rows.taken) for rows in matrices[0])]
        shards = [rows for matrix in matrices for rows in matrix]
        shape = len(matrices), starts[-1], inputs if columns is None else len(columns)
        cuts = *starts[:-1], *(rows.taken.start for rows in matrices[0])
        first_column = 0 if columns is None else columns.start
        spec = WeightSpec(shards[0].name, shape, cuts, first_column, self.dtype, self.device, inputs, is_experts)
        method = quantized if quantized is not None and quantized.holds(spec) else plain
        if quantized is None:
            spec = replace(spec, stored_dtype=self._stored_dtype(rows.name for rows in shards))
        elif method is quantized and not self.quant.quantizes:
            scales = list(method.stored_shapes(shards[0].shape(inputs)))[1:2]
            names = [tensor_name(rows.name, suffix) for rows in shards for suffix in scales]
            spec = replace(spec, stored_dtype=self._stored_dtype(names) if names else None)
        plain_loader = (
            quantized if quantized is not None and (method is quantized or self.quant.quantizes) else UNQUANTIZED
        )
        self._stacks.append(
            stack := _Stack(method, spec.name, method.create_weight(spec), plain_loader, inputs, columns)
        )
        self._add_slots(stack, matrices)
        return method, stack.weight

    def _add_slots(self, stack: _Stack, matrices: Matrices) -> None:
        for number, matrix in enumerate(matrices):
            for rows, start in zip(matrix, accumulate((len(rows.taken) for rows in matrix), initial=0), strict=False):
                empty = WeightSlot(
                    rows.shape(stack.inputs), method=stack.plain_loader, is_transposed=rows.is_transposed
                )
                target = stack.method.view_rows(stack.weight[number], start, len(rows.taken))
                part = SlotPart(target, rows.taken, stack.columns, rows.stack[0] if rows.stack else None, rows.parity)
                self.slots.setdefault(rows.name, empty).parts.append(part)

    def _biases(self, outputs: Sequence[WeightShard], is_added: bool) -> Tensor:
        sizes = [len(rows.taken) for rows in outputs]
        biases = torch.zeros(sum(sizes), device=self.device, dtype=self.dtype)
        for rows, target in zip(outputs, biases.split_with_sizes(sizes), strict=True):
            slot = self.slots.setdefault(rows.name.removesuffix("weight") + "bias", WeightSlot((rows.total,)))
            if is_added:
                slot.parts.append(SlotPart(target, rows.taken))
        return biases

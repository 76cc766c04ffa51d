"""Graphs on a CPU: a function's calls are captured once, and replayed on the same memory with little Python.

A run of C++ kernels is replayed by one call of the library. Torch's operators between them are captured too, and are
replayed one by one. As in a CUDA graph, nothing may be decided by a tensor's values.
"""

import math
import weakref
from bisect import bisect_left, insort
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from baton_kernel.cpp.library import Argument, library, recording

Launch = Callable[[], object]

_ALLOCATIONS = "aten::empty", "aten::new_empty", "aten::empty_like"


class GraphCapture:
    """Captures graphs. They share a pool of outputs, since one runs at a time and none leaves its result there."""

    def __init__(self) -> None:
        self._pool = _Pool()

    def __call__(self, launch: Launch) -> "Graph":
        graph = Graph(self._pool)
        token = recording.set(graph)
        try:
            with _Operators(graph):
                launch()
        finally:
            recording.reset(token)
        graph.end_run()
        return graph


class _Pool:
    """Buffers for the kernels' outputs. One is lent again when its tensor has gone, so layers reuse cached memory."""

    def __init__(self) -> None:
        self._buffers: dict[int, Tensor] = {}  # by address
        self._free: list[tuple[int, int]] = []  # the size and address of each, in order

    def lend(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size_bytes = 8 * (1 + math.prod(shape) * dtype.itemsize // 8)
        if (at := bisect_left(self._free, (size_bytes,))) < len(self._free):
            size_bytes, address = self._free.pop(at)
        else:
            buffer = torch.zeros(size_bytes, dtype=torch.uint8, device="cpu")
            self._buffers[address := buffer.data_ptr()] = buffer
        loan = self._buffers[address].numpy()  # the storage holds it, for as long as any view lives
        weakref.finalize(loan, insort, self._free, (size_bytes, address))
        lent = torch.frombuffer(loan, dtype=dtype).resize_(shape)
        return lent if dtype.is_floating_point else lent.zero_()  # in a capture, an operator may take it for indices

    def to_keep(self, value: Any) -> Any:
        """A value that a graph may keep without keeping a loan."""
        if isinstance(value, list | tuple):
            return [self.to_keep(each) for each in value]
        if not isinstance(value, Tensor) or (buffer := self._buffers.get(_address(value))) is None:
            return value
        return buffer.view(value.dtype).as_strided(value.shape, value.stride(), value.storage_offset())

    def has(self, tensor: Tensor) -> bool:
        return _address(tensor) in self._buffers


class Graph:
    """A captured function. Calling it replays that."""

    def __init__(self, pool: _Pool) -> None:
        self.launches: list[Launch] = []
        self._pool = pool
        self._run: list[bytes] = []  # the calls since the last operator
        self._kept: dict[int, Tensor] = {}  # the calls have only their addresses

    def __call__(self) -> None:
        for launch in self.launches:
            launch()

    def add(self, encoded: bytes, arguments: Sequence[Argument]) -> None:
        self._run.append(encoded)
        self._kept |= {id(each): each for each in arguments if isinstance(each, Tensor) and not self._pool.has(each)}

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        with torch._C._DisableTorchDispatch():
            return self._pool.lend(shape, dtype)

    def add_operator(self, operator: Any, arguments: Sequence[Any], options: dict[str, Any], result: Any) -> None:
        inputs = {_address(tensor) for tensor in _tensors([*arguments, *options.values()])}
        results, is_in_place = _tensors([result]), operator._schema.is_mutable
        if not (results or is_in_place):
            raise RuntimeError(f"{operator} reads a tensor's values, which a graph cannot do")
        is_view = not is_in_place and all(_address(tensor) in inputs for tensor in results)
        if is_view or operator._schema.name in _ALLOCATIONS:
            return
        self.end_run()
        to_keep = self._pool.to_keep
        again = partial(operator, *to_keep(arguments), **{name: to_keep(value) for name, value in options.items()})
        self.launches.append(again if is_in_place else partial(_compute_into, results, again))

    def end_run(self) -> None:
        if self._run:
            self.launches.append(partial(library().run, b"".join(self._run)))
            self._run.clear()


class _Operators(TorchDispatchMode):
    """Tells a graph of each of torch's operators. They run, for their results' shapes, though no kernel has."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._graph = graph

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self._graph.add_operator(func, args, kwargs or {}, result)
        return result


def _compute_into(targets: list[Tensor], compute: Launch) -> None:
    for target, result in zip(targets, _tensors([compute()]), strict=True):
        target.copy_(result)


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    items = (item for value in values for item in (value if isinstance(value, list | tuple) else (value,)))
    return [item for item in items if isinstance(item, Tensor)]


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()

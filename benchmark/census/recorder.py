"""The recorder of a step's launches: Triton kernels, torch operators, collectives and replays of graphs."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from baton.device import platforms
from baton_kernel.limits import Limits
from benchmark.common.absent_gpu import AbsentGpu

Kind = Literal["triton", "torch", "collective", "graph"]

# These launch nothing, and neither does a view.
_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "set_", "_unsafe_view"}


@dataclass(frozen=True)
class Launch:
    """One launch on the device."""

    kind: Kind
    name: str
    layer: int | None
    is_in_graph: bool  # or else the host makes it
    operands: Sequence[Tensor]  # those on the device. An operator's first result comes first
    # Only of a Triton kernel:
    grid: tuple[int, ...] = ()
    function: Any = None
    arguments: dict[str, Any] = field(default_factory=dict)
    compiled: Any = None


class Recorder(TorchDispatchMode):
    """Records what is launched on the meta device, while it is entered. It also stands in for the capture of graphs.

    Its clock runs only while a host would: not in a graph, and not within the operators that it is shown.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.launches: list[Launch] = []
        self.layer: int | None = None
        self.paused_s = 0.0
        self._is_in_graph = self._is_paused = False

    def add(self, kind: Kind, name: str, operands: Any = (), **details: Any) -> None:
        tensors = {id(each): each for each in tree_leaves(operands) if isinstance(each, Tensor) and each.is_meta}
        self.launches.append(Launch(kind, name, self.layer, self._is_in_graph, list(tensors.values()), **details))

    def capture(self, launch: platforms.Launch) -> platforms.Launch:
        """Captures nothing: a replay runs the function itself, so the sizes that no step reaches cost no time."""

        def replay() -> None:
            self.add("graph", "replay")
            with self._graph(True), self.paused():
                launch()

        return replay

    def break_graph(self, work: Callable[..., None], *tensors: Tensor) -> None:
        """Does what a replay does between two pieces of a graph."""
        with self._graph(False), self.paused(False):
            work(*tensors)
            self.add("graph", "replay")

    @contextmanager
    def paused(self, is_paused: bool = True) -> Iterator[None]:
        was_paused, self._is_paused, started_s = self._is_paused, is_paused, time.thread_time()
        try:
            yield
        finally:
            self.paused_s += (is_paused - was_paused) * (time.thread_time() - started_s)
            self._is_paused = was_paused

    @contextmanager
    def _graph(self, is_in_graph: bool) -> Iterator[None]:
        self._is_in_graph = is_in_graph
        try:
            yield
        finally:
            self._is_in_graph = not is_in_graph

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing here is compiled by torch, and to import its compiler takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self.paused():
            return self._run(op, args, kwargs or {})

    def _run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):  # inference mode leaves these whole
            with self:
                if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        name = op.overloadpacket.__name__
        # The meta device has no values, so the host reads zeros.
        if name == "_local_scalar_dense" and args[0].is_meta:
            self.add("torch", "download", args)
            return 0
        if name == "_to_copy" and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            self.add("torch", "download", args)
            return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        result = op(*args, **kwargs)
        first = result[0] if isinstance(result, list | tuple) and result else result
        if isinstance(first, Tensor) and first.is_meta and first.numel() and not (op.is_view or name in _FREE):
            is_upload = any(isinstance(each, Tensor) and each.is_cpu and each.dim() for each in args)
            self.add("torch", "upload" if is_upload else name, (result, args, kwargs))
        return result


class RecordingGpu(AbsentGpu):
    """Triton's driver, which tells a recorder of each launch."""

    def __init__(self, limits: Limits, recorder: Recorder) -> None:
        super().__init__(limits)
        self._recorder = recorder

    def launch(
        self, function: Any, *args: Any, grid: Sequence[int] | Callable[..., Any], warmup: bool, **options: Any
    ) -> Any:
        with self._recorder.paused():
            compiled = super().launch(function, *args, grid=grid, warmup=warmup, **options)
            arguments = dict(zip(function.arg_names, args, strict=False)) | options
            if all(grid := tuple(grid(arguments) if callable(grid) else grid)):  # Triton skips an empty grid
                module = function.fn.__module__.removeprefix("baton_kernel.").partition(".")[0]
                details = {"grid": grid, "function": function, "arguments": arguments, "compiled": compiled}
                self._recorder.add("triton", f"{module}.{function.__name__}", arguments, **details)
        return compiled

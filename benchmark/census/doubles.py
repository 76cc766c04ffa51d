"""The doubles for an H100, NCCL and DeepEP. They give shapes, and no values."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar
from unittest.mock import patch

import torch
from torch import Tensor

from baton.device import platforms
from baton.device.platforms import CudaPlatform, GpuMemory, platform_of
from baton.executor import piecewise_graphs
from baton.models.parameters import WeightSlot
from baton.parallel.groups import GroupCoordinator, Mesh
from baton.parallel.moe import stats
from baton.parallel.moe.base import FP8_BLOCK
from baton.parallel.topology import ParallelRank, Topology
from baton.selection.selector import Implementation, Operation, Selector
from baton_kernel import limits
from benchmark.census.recorder import Recorder

T = TypeVar("T")

META = torch.device("meta")
H100 = limits.nvidia_limits(90, 132, 227 * 1024)
_RANKS_OF_A_TOKEN = 4  # DeepSeek's router takes a token's experts from four of the eight groups
_FINISHED = SimpleNamespace(wait=lambda: None, current_stream_wait=lambda: None)  # torch's work, and DeepEP's event


class _AbsentH100(CudaPlatform):
    """An H100 whose tensors are on the meta device. Only weights take up its memory."""

    description = "an absent H100"
    uuid = "absent"
    loaded = GpuMemory(0, 0, 0)

    def pin(self, tensor: Tensor) -> Tensor:
        return tensor

    def record_event(self) -> Callable[[], None]:
        return lambda: None

    def synchronize(self) -> None:
        pass

    def release_cached_memory(self) -> None:
        pass

    def memory(self) -> GpuMemory:
        return self.loaded


def load_weights(memory_bytes: int, slots: Mapping[str, WeightSlot], *_: Any) -> None:
    """Stands in for filling a model's weights. The memory that they leave decides which steps get graphs."""
    taken = sum(tensor.nbytes for slot in slots.values() for part in slot.parts for tensor in part.tensors)
    _AbsentH100.loaded = GpuMemory(memory_bytes - taken, memory_bytes, taken)


class TrustingSelector(Selector):
    """Selects graphs and Baton's own kernels without a check, whatever the host has installed. It does not autotune."""

    def __init__(self) -> None:
        super().__init__(platform_of(META), GroupCoordinator(), tuning_seconds=0)

    def first(self, operation: Operation[T]) -> Implementation[T]:
        ours = (each for each in operation.implementations if each.name in ("triton", "graph"))
        return next(ours, operation.reference)

    def has_passed(self, operation: Operation[T], implementation: Implementation[T]) -> bool:
        return True

    def prove(self, operations: Sequence[Operation[Any]], steps: Callable[[], None]) -> None:
        for operation in operations:
            self.use(operation)

    def recall(self, question: str, kind: type[T]) -> None:
        return None


class _ProcessGroup:
    """A process group as its first rank sees it. Any other method is a collective, whose name depends on torch's."""

    def __init__(self, recorder: Recorder, size: int) -> None:
        self._recorder, self._size = recorder, size

    def rank(self) -> int:
        return 0

    def size(self) -> int:
        return self._size

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def collective(*arguments: Any) -> Any:
            self._recorder.add("collective", name, arguments)
            return _FINISHED

        return collective


def first_rank(recorder: Recorder, topology: Topology) -> Mesh:
    """The first rank's mesh. Its world is that rank alone, since only a start uses it, to agree on numbers."""

    def group(size: int) -> GroupCoordinator:
        return GroupCoordinator(_ProcessGroup(recorder, size) if size > 1 else None)  # type: ignore[arg-type]

    sizes = {"stage": topology.tp, "attention": topology.attention_ranks, "dp": topology.dp}
    return Mesh(ParallelRank(topology), **{name: group(size) for name, size in sizes.items()})


class _DeepEpBuffer:
    """DeepEP's buffer. Each call counts as one launch, and every rank sends as many tokens as this one."""

    num_sms = 0

    def __init__(self, recorder: Recorder, group: _ProcessGroup, **options: Any) -> None:
        self._add = partial(recorder.add, "collective")
        self.group_size = group.size()

    @staticmethod
    def get_dispatch_config(ranks: int) -> Any:
        return SimpleNamespace(get_nvl_buffer_size_hint=lambda *_: 0, get_rdma_buffer_size_hint=lambda *_: 0)

    get_combine_config = get_dispatch_config

    @staticmethod
    def get_low_latency_rdma_size_hint(*sizes: int) -> int:
        return 0

    def get_dispatch_layout(self, ids: Tensor, experts: int) -> tuple[None, ...]:
        self._add("deepep_layout", ids)
        return (None,) * 5

    def dispatch(self, x: Any, *, topk_idx: Tensor, topk_weights: Tensor, **layout: Any) -> tuple[Any, ...]:
        def arriving(sent: Tensor) -> Tensor:
            return sent.new_empty((_RANKS_OF_A_TOKEN * len(sent), sent.shape[1]))

        arrived = tuple(map(arriving, x)) if isinstance(x, tuple) else arriving(x)
        self._add("deepep_dispatch", (arrived, x))
        return arrived, arriving(topk_idx), arriving(topk_weights), None, len(topk_idx), None

    def combine(self, x: Tensor, tokens: int, async_finish: bool) -> tuple[Any, ...]:
        self._add("deepep_combine", (out := x.new_empty((tokens, x.shape[1])), x))
        return out, None, _FINISHED

    def low_latency_dispatch(self, x: Tensor, ids: Tensor, cap: int, experts: int, use_fp8: bool) -> tuple[Any, ...]:
        held, room, hidden = experts // self.group_size, cap * self.group_size, x.shape[1]
        values = x.new_empty((held, room, hidden), dtype=H100.fp8_dtype if use_fp8 else x.dtype)
        scales = x.new_empty((held, hidden // FP8_BLOCK[1], room), dtype=torch.float32).mT  # as DeepEP lays them out
        arrived = (values, scales) if use_fp8 else values
        self._add("deepep_low_latency_dispatch", (arrived, x))
        return arrived, x.new_empty(held, dtype=torch.int32), None, None, None

    def low_latency_combine(self, x: Tensor, *routing: Any, return_recv_hook: bool, out: Tensor) -> tuple[Any, ...]:
        self._add("deepep_low_latency_combine", (out, x))
        return out, None, partial(self._add, "deepep_low_latency_receive")

    def clean_low_latency_buffer(self, *sizes: int) -> None:
        self._add("deepep_clean")


@contextmanager
def doubles(recorder: Recorder) -> Iterator[None]:
    """Makes the meta device an H100 with DeepEP, for the rest of the process. Nothing may have used it before."""

    class Buffer(_DeepEpBuffer):
        def __init__(self, group: _ProcessGroup, **options: Any) -> None:
            super().__init__(recorder, group)

    # Both functions keep their first answer for a device.
    with patch.object(platforms, "Platform", _AbsentH100), patch.object(limits, "nvidia_limits", lambda *_: H100):
        platform_of(META)
        limits.limits_of(META)
    sys.modules["deep_ep"] = SimpleNamespace(Buffer=Buffer, topk_idx_t=torch.int64)  # type: ignore[assignment]
    with (
        patch.object(piecewise_graphs, "break_graph", recorder.break_graph),
        patch.multiple(stats, FIRST_TIMED_STEPS=0, TIMED_STEP_PERIOD=math.nan),  # like most steps, none is timed
    ):
        yield

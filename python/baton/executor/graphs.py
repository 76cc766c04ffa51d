"""CUDA graphs for steps in which every span is one token."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from baton.executor.forward import Forward
from baton.layers.attention.base import Attend, Sequences
from baton.layers.batch import Runs
from baton.layers.device import Indices, pinned, upload
from baton.parallel.dispatch import Traffic

# Records a function's launches, and returns the function that replays them.
Capture = Callable[[Callable[[], None]], Callable[[], None]]


def graph_sizes(largest: int) -> list[int]:
    """Close enough together that a batch above 4 is padded by under 8 rows, or by under an eighth."""
    sizes = [1, 2, 4, *range(8, 129, 8), *range(144, 257, 16), *range(288, largest, 32)]
    return [*(size for size in sizes if size < largest), largest]


class CudaCapture:
    """The graphs share one memory pool, since only one runs at a time and none leaves its output there."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def __call__(self, launch: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            launch()  # compiles kernels and lets cuBLAS allocate, which a capture forbids
            self._stream.synchronize()
            # Other threads, such as NCCL's watchdog, may go on calling CUDA.
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            launch()
            graph.capture_end()
        return graph.replay


class DecodeGraphs:
    def __init__(self, forward: Forward, largest: int, groups: int, capture: Capture) -> None:
        self.largest = largest
        self._forward = forward
        self._groups = groups
        self._sizes = graph_sizes(largest)
        self._device = forward.tables.tokens.device
        self._inputs = torch.zeros((3, largest), dtype=torch.int64, device=self._device)
        self._live = torch.zeros(largest, dtype=torch.bool, device=self._device)
        self._incoming = forward.pipe.buffer(largest)
        self._outputs: Tensor | None = None
        self._replays: dict[int, Callable[[], None]] = {}
        nothing = np.empty(0, np.int64)
        # The largest goes first, so that the others fit in the memory that it leaves in the pool.
        for size in tqdm(self._sizes[::-1], "Capturing graphs", leave=False, disable=None):
            self._replays[size] = capture(partial(self._launch, size, self._stage(size, nothing, nothing)))

    def size_for(self, tokens: int) -> int:
        return self._sizes[bisect_left(self._sizes, tokens)]

    def traffic(self, size: int) -> Traffic:
        return Traffic((size,) * self._groups, self._live[:size])

    def run(self, size: int, rows: Indices, positions: Indices, wanted: Indices) -> Tensor | None:
        """On the last stage, returns the wanted rows' logits, which the next run overwrites."""
        pipe = self._forward.pipe
        self._stage(size, rows, positions)
        if self._incoming is not None and len(rows):
            pipe.receive(self._incoming[: len(rows)])
        self._replays[size]()
        assert self._outputs is not None
        outputs = self._outputs[: len(rows)]
        if pipe.has_output and len(rows):
            pipe.send(outputs)
        if pipe.has_output or not len(wanted):
            return None
        return outputs if len(wanted) == len(rows) else outputs.index_select(0, *upload(self._device, wanted))

    def _stage(self, size: int, rows: Indices, positions: Indices) -> list[Attend]:
        """Writes a step into the tensors that the graphs read, and pads it with the row that owns no live slot."""
        inputs = np.zeros((3, self.largest), np.int64)
        inputs[0] = self._forward.tables.padding_row
        inputs[:2, : len(rows)] = rows, positions
        inputs[2] = inputs[1] + 1
        self._inputs.copy_(pinned(inputs, self._device), non_blocking=True)
        sequences = Sequences(
            inputs[0, :size], inputs[2, :size], np.ones(size, np.int64), self._inputs[0, :size], self._inputs[2, :size]
        )
        return [backend.decode(sequences, in_graph=True) for backend in self._forward.caches.backends]

    def _launch(self, size: int, attends: list[Attend]) -> None:
        forward, (rows, positions) = self._forward, self._inputs[:2, :size]
        torch.ne(rows, forward.tables.padding_row, out=self._live[:size])
        incoming = None if self._incoming is None else self._incoming[:size].clone()
        outputs = forward.hidden(rows, positions, attends, [Runs(slice(None), rows)], self.traffic(size), incoming)
        if not forward.pipe.has_output:
            outputs = forward.model.logits(outputs)
        if self._outputs is None:  # in the run that comes before the first capture
            dtype = outputs.dtype if forward.pipe.has_output else torch.float32
            self._outputs = outputs.new_empty((self.largest, outputs.shape[1]), dtype=dtype)
        self._outputs[:size].copy_(outputs)

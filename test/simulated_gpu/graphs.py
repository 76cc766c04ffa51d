"""CUDA graphs, which record what would have been queued."""

import random
import weakref
from contextlib import contextmanager
from functools import cache, partial

from simulated_gpu import streams
from simulated_gpu.allocator import allocator, poison
from simulated_gpu.state import fault, thread

_durations = random.Random(0)  # so that now one candidate wins the autotuning, and now another


class GraphPool:
    """The memory pool that several CUDA graphs share."""

    def __init__(self):
        self.members = weakref.WeakSet()
        self.was_used = False


class CUDAGraph:
    """A stand-in for `torch.cuda.CUDAGraph`."""

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self.pool, self.stream, self.nodes = pool or GraphPool(), streams.current(), []
        self._duration_ms = _durations.uniform(0.5, 1.5)
        streams.refuse_in_capture("Another capture")
        if self.stream is streams.default():
            raise fault("CUDA graphs must be captured on a non-default stream.")
        if self.pool.was_used and not self.pool.members:
            raise fault("This memory pool has ended with its last graph.")
        self.pool.members.add(self)
        self.pool.was_used, thread.capture = True, self

    def capture_end(self):
        thread.capture = None
        self._scratch = allocator().scratch_of(self.pool)  # what is still in use may be meant for the next piece

    def replay(self):
        streams.refuse_in_capture("A replay")
        streams.current().clock_ms += self._duration_ms
        for work, stand_in in self.nodes:
            streams.launch(work, stand_in)
        for block in self._scratch:
            streams.launch(partial(poison, block.address, block.size_bytes))


@contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    streams.synchronize()
    with streams.on_stream(stream or _capture_stream()):
        cuda_graph.capture_begin(pool)
        try:
            yield
        finally:
            cuda_graph.capture_end()


@cache
def _capture_stream():
    return streams.Stream()

"""Checks on the GPU path that hold alike in Triton's interpreter and on a GPU."""

import contextlib
import gc
import itertools

import torch

from baton.core.kv_cache.layout import SINK
from baton.executor.cuda_graph import graph_sizes
from support.variants import is_quantized, read_tensors


class StepAudit:
    """Stands in for an InlineEngine's `launch`. A step must replay graphs, and change only its pins and the sink."""

    def __init__(self, engine):
        self.engine = engine
        self.graph_batches, self.piecewise_steps = [], []

    def __call__(self, plan):
        executor, pool = self.engine.executor, self.engine.core.scheduler.cache.pool
        before, graph_steps = executor.kv_pool.blocks.clone(), executor.graph_steps
        wait = self.launch(plan)
        written = set((before != executor.kv_pool.blocks).any(dim=1).nonzero().flatten().tolist())
        assert written <= {SINK, *(block for entry in plan.pins if entry for block in pool.blocks_of(entry))}
        assert executor.graph_steps == graph_steps + 1
        tokens, target = sum(span.length for span in plan.spans), executor.target
        is_whole = bool(target.replayed.graph_size)
        is_short = tokens <= min(256, target.graphs.graph_set.largest) and not target.caches.states
        if max(span.end for span in plan.spans) * tokens <= 65_536 or tokens == len(plan.spans):
            assert is_whole == (is_short or tokens == len(plan.spans))
        (self.graph_batches if is_whole else self.piecewise_steps).append(tokens)
        return wait

    def launch(self, plan):
        return self.engine.executor.launch(plan)

    def assert_padding_changed(self):
        """Some graph was replayed with a live request in a row, and later with padding there."""
        sizes, batches = graph_sizes(256), self.graph_batches
        graphs = [min(size for size in sizes if size >= batch) for batch in batches]
        steps = list(zip(graphs, batches, strict=True))
        assert any(a == b and more > fewer for (a, more), (b, fewer) in itertools.pairwise(steps)), batches


@contextlib.contextmanager
def assert_holds_fp8_weights(folder, device="cpu"):
    """What is built inside holds one FP8 byte for each element of the checkpoint's projections, but for kv_b_proj."""
    before = _fp8_storages(device)
    yield
    held = sum(storage.nbytes() for address, storage in _fp8_storages(device).items() if address not in before)
    tensors = read_tensors(folder)
    assert held == sum(tensors[name].numel() for name in tensors if is_quantized(name) and ".kv_b_proj." not in name)


def _fp8_storages(device):
    gc.collect()
    tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor and each.dtype == torch.float8_e4m3fn)
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.device.type == device)
    return {storage.data_ptr(): storage for storage in storages}

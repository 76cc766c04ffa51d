"""The FlashInfer attention back end, run straight on strided views of the page-major KV pool."""

import sys
from functools import cache
from typing import Any

import flashinfer
import numpy as np
import torch
from torch import Tensor

from baton.core.arithmetic import cdiv
from baton.device.tensors import Indices, offsets, pinned, upload
from baton.layers.attention.base import Attend, AttentionMetadata, AttentionShape
from baton.layers.attention.baton_kernels import BatonAttention
from baton_kernel.launch import sm_count

_MIN_WORKSPACE_BYTES = 512 << 20
# A smaller batch's step is so short that planning for it on the host would leave the device idle.
MIN_PLANNED_BATCH = 9


def _max(*values: Any, **options: Any) -> Any:
    return values[0].max() if len(values) == 1 and isinstance(values[0], Tensor) else max(*values, **options)


# FlashInfer 0.6 plans with Python's `max` of a tensor, which costs microseconds for each sequence in each step.
for _wrapper in (flashinfer.BatchDecodeWithPagedKVCacheWrapper, flashinfer.BatchPrefillWithPagedKVCacheWrapper):
    vars(sys.modules[_wrapper.__module__])["max"] = _max


@cache
def _workspace(device: torch.device, size_bytes: int) -> Tensor:
    """The workspace that all wrappers share, since it holds nothing from one run to the next."""
    return torch.zeros(size_bytes, dtype=torch.uint8, device=device)


# A plan that splits the keys keeps fp32 partial results for each tile of queries, and fails if they do not fit.


def _partials_bytes(shape: AttentionShape, tiles: int, tile_rows: int) -> int:
    return shape.heads * tiles * tile_rows * (shape.head_dim + 1) * 4


def _split_bytes(shape: AttentionShape, device: torch.device) -> int:
    """The workspace needed outside a graph, where FlashInfer splits only as far as fills the device twice."""
    return _partials_bytes(shape, 2 * sm_count(device) // shape.kv_heads, 128 if shape.head_dim < 256 else 64)


def _graph_bytes(shape: AttentionShape, size: int) -> int:
    """The workspace needed in a graph, where FlashInfer always splits, and counts a partial tile for each sequence."""
    group = shape.heads // shape.kv_heads
    tile_rows = 16 if group <= 16 else 64 if group <= 64 or shape.head_dim >= 256 else 128
    return _partials_bytes(shape, cdiv(size * group, tile_rows) + size - 1, tile_rows)


class _Planner:
    """One FlashInfer wrapper, planned again for each step."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper
        self._copied = torch.cuda.Event()  # type: ignore[no-untyped-call]

    def plan(self, *args: Any, **kwargs: Any) -> Attend:
        # The wrapper refills a pinned buffer that the device may not have copied yet. In a steady run it has: that
        # copy is at the start of the step before this one, which is running.
        if not self._copied.query():  # type: ignore[no-untyped-call]
            self._copied.synchronize()
        self._wrapper.plan(*args, **kwargs)
        self._copied.record()
        return lambda q, k, v, out=None, *_: self._wrapper.run(
            q, (k, v), out=q.new_empty(q.shape) if out is None else out
        )


class FlashInferAttention:
    """GQA by FlashInfer's paged FA2 kernels. Small batches, and graphs too large for its workspace, use Triton."""

    reads_host_lengths = True

    def __init__(self, shape: AttentionShape, table: Tensor, page_size: int) -> None:
        self._table = table
        self._page_size = page_size
        self._shape = shape
        self._sizes = shape.heads, shape.kv_heads, shape.head_dim, page_size
        self._options = {"sm_scale": shape.scale, "q_data_type": shape.dtype, "kv_data_type": shape.cache_dtype}
        self._workspace = _workspace(table.device, max(_MIN_WORKSPACE_BYTES, _split_bytes(shape, table.device)))
        self._prefill = _Planner(flashinfer.BatchPrefillWithPagedKVCacheWrapper(self._workspace, "HND", backend="fa2"))
        self._decode = self._decode_planner()
        self._graph_decodes: dict[int, _Planner] = {}
        self._graph_blocks = table.new_zeros(0)
        self._unplanned = BatonAttention(shape, table)

    def prefill(self, sequences: AttentionMetadata) -> Attend:
        query_starts = self._on_host(offsets(sequences.counts))
        return self._prefill.plan(query_starts, *self._pages(sequences), *self._sizes, causal=True, **self._options)

    def decode(self, sequences: AttentionMetadata, *, in_graph: bool = False) -> Attend:
        fits = not in_graph or _graph_bytes(self._shape, len(sequences)) <= len(self._workspace)
        if len(sequences) < MIN_PLANNED_BATCH or not fits:
            return self._unplanned.decode(sequences)
        planner = self._graph_planner(len(sequences)) if in_graph else self._decode
        return planner.plan(*self._pages(sequences), *self._sizes, **self._options)

    def _graph_planner(self, size: int) -> _Planner:
        if size not in self._graph_decodes:
            # Sequences may share a row, so the table is no bound. Graphs share the buffer of a larger one before them.
            if len(self._graph_blocks) < (max_blocks := size * self._table.shape[1]):
                self._graph_blocks = self._table.new_zeros(max_blocks)
            self._graph_decodes[size] = self._decode_planner(
                use_cuda_graph=True,
                paged_kv_indptr_buffer=self._table.new_zeros(size + 1),
                paged_kv_indices_buffer=self._graph_blocks,
                paged_kv_last_page_len_buffer=self._table.new_zeros(size),
            )
        return self._graph_decodes[size]

    def _decode_planner(self, **graph_options: Any) -> _Planner:
        """Plans for the tensor-core kernel, which serves any grouping."""
        return _Planner(
            flashinfer.BatchDecodeWithPagedKVCacheWrapper(
                self._workspace, "HND", use_tensor_cores=True, backend="fa2", **graph_options
            )
        )

    def _pages(self, sequences: AttentionMetadata) -> tuple[Tensor, Tensor, Tensor]:
        """Where each sequence's pages begin, their blocks, and the tokens in each last page.

        Planning reads the first and the last on the host, and would wait for the device if they were there.
        """
        assert sequences.firsts is None, "FlashInfer's kernels read every sequence from its start"
        counts = (sequences.lengths + self._page_size - 1) // self._page_size
        starts = offsets(counts)
        total = int(starts[-1])
        device_counts, shifts = upload(self._table.device, counts, sequences.rows * self._table.shape[1] - starts[:-1])
        cells = shifts.repeat_interleave(device_counts, output_size=total) + torch.arange(total, device=shifts.device)
        last_tokens = sequences.lengths - (counts - 1) * self._page_size
        return self._on_host(starts), self._table.view(-1)[cells], self._on_host(last_tokens)

    def _on_host(self, values: Indices) -> Tensor:
        return pinned(values.astype(np.int32), self._table.device)

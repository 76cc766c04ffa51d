"""FlashInfer's two paged wrappers on the CPU, with the rules of the real ones that an adapter can break."""

import sys
from contextlib import contextmanager
from importlib import import_module
from unittest.mock import Mock

import pytest
import torch

SMS = 132
ADAPTER = "baton.layers.attention.flashinfer"


@contextmanager
def standing_in():
    """Gives Baton's adapter, bound to this double."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "flashinfer", sys.modules[__name__])
        patch.setattr("torch.cuda.Event", Mock)
        adapter = import_module(ADAPTER)
        patch.setattr(adapter, "sm_count", lambda device: SMS)
        # Only its length is read here, and a real one would take half a GiB for each test.
        patch.setattr(adapter, "_workspace", lambda device, size: torch.empty(size, dtype=torch.uint8, device="meta"))
        try:
            yield adapter
        finally:
            del sys.modules[ADAPTER]


class _Wrapper:
    def _reserve(self, counts, lengths, shape, in_graph):
        """What fa2's planner takes of the workspace, on an H100."""
        heads, kv_heads, head_dim, page_size = shape
        longest = max(lengths).item()  # as in 0.6
        packed, most = counts.long() * (heads // kv_heads), 2 * SMS // kv_heads
        mean = int(packed.sum()) // len(packed)
        rows = 128 if mean > 64 and head_dim < 256 else 64 if mean > 16 else 16
        if in_graph:
            tiles = max(most, -(-int(packed.sum()) // rows) + len(packed) - 1)
        else:
            sizes = range(max(1, 128 // page_size), longest)  # of a split, in pages
            splits = (int((-(-packed // rows) * -(-lengths // size)).sum()) for size in sizes)
            tiles = next((count for count in splits if count <= most), 0)
        assert heads * tiles * rows * (head_dim + 1) * 4 <= len(self._workspace), "the workspace is too small"

    def _plan(self, query_starts, starts, blocks, last_tokens, shape, sm_scale, q_data_type, kv_data_type):
        assert all(t.dtype == torch.int32 and t.dim() == 1 for t in (query_starts, starts, blocks, last_tokens))
        assert len(query_starts) == len(starts) == len(last_tokens) + 1 and starts[0] == 0 and starts[-1] == len(blocks)
        assert ((last_tokens >= 1) & (last_tokens <= shape[3])).all()
        self._planned = query_starts, starts, blocks, last_tokens
        self._shape, self._scale, self._dtypes = shape, sm_scale, (q_data_type, kv_data_type)

    def run(self, q, paged_kv_cache, *, out):
        heads, kv_heads, head_dim, page_size = self._shape
        keys, values = paged_kv_cache
        query_starts, starts, blocks, last_tokens = self._planned
        assert (q.dtype, keys.dtype) == self._dtypes and keys.stride() == values.stride()
        assert q.shape == out.shape == (query_starts[-1], heads, head_dim)
        assert keys.shape[1:] == (kv_heads, page_size, head_dim)
        for index, last in enumerate(last_tokens.tolist()):
            pages = blocks[starts[index] : starts[index + 1]]
            length = (len(pages) - 1) * page_size + last
            k, v = (
                cache[pages].transpose(0, 1).flatten(1, 2)[None, :, :length].to(q.dtype) for cache in (keys, values)
            )
            mine = slice(query_starts[index], query_starts[index + 1])
            mask = torch.ones(len(q[mine]), length, dtype=torch.bool).tril(length - len(q[mine]))
            out[mine] = torch.nn.functional.scaled_dot_product_attention(
                q[mine].transpose(0, 1)[None], k, v, mask, scale=self._scale, enable_gqa=True
            )[0].transpose(0, 1)
        return out


class BatchPrefillWithPagedKVCacheWrapper(_Wrapper):
    def __init__(self, float_workspace_buffer, kv_layout, *, backend):
        assert kv_layout == "HND" and backend == "fa2"
        self._workspace = float_workspace_buffer

    def plan(self, qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, *shape, causal, **options):
        assert causal
        self._reserve(qo_indptr.diff(), paged_kv_indptr.diff(), shape, in_graph=False)
        self._plan(qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, shape, **options)


class BatchDecodeWithPagedKVCacheWrapper(_Wrapper):
    def __init__(
        self,
        float_workspace_buffer,
        kv_layout,
        *,
        use_tensor_cores,
        backend,
        use_cuda_graph=False,
        paged_kv_indptr_buffer=None,
        paged_kv_indices_buffer=None,
        paged_kv_last_page_len_buffer=None,
    ):
        assert kv_layout == "HND" and use_tensor_cores and backend == "fa2"
        self._workspace = float_workspace_buffer
        self._buffers = use_cuda_graph and (
            paged_kv_indptr_buffer,
            paged_kv_indices_buffer,
            paged_kv_last_page_len_buffer,
        )

    def plan(self, indptr, indices, last_page_len, *shape, **options):
        self._reserve(torch.ones_like(last_page_len), indptr.diff(), shape, in_graph=bool(self._buffers))
        if self._buffers:
            starts, blocks, last_tokens = self._buffers
            assert len(last_page_len) == len(last_tokens), "a graph's batch size is fixed"
            indptr, last_page_len = starts.copy_(indptr), last_tokens.copy_(last_page_len)
            indices = blocks[: len(indices)].copy_(indices)
        self._plan(torch.arange(len(indptr), dtype=torch.int32), indptr, indices, last_page_len, shape, **options)

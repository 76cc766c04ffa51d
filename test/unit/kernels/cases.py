"""Inputs shared by the kernel tests."""

from dataclasses import dataclass

import torch

from baton.core.arithmetic import cdiv
from baton_kernel import load_kernels

REFERENCE = load_kernels("torch")
JUNK_BLOCK = 2**30


@dataclass(frozen=True)
class Target:
    """Where the fused kernels run: in Triton's interpreter, which is slow and has no bf16, or on a GPU."""

    device: str
    dtype: torch.dtype

    def pick(self, interpreted, on_gpu):
        return on_gpu if self.device == "cuda" else interpreted

    def randn(self, *shape):
        return torch.randn(shape, device=self.device).to(self.dtype)

    def indices(self, values):
        """An int64 slice that is not 16-byte aligned, like those of a packed batch."""
        return torch.tensor([0, *values], device=self.device)[1:]

    def assert_close(self, actual, expected, magnitude=1):
        """`magnitude` is that of the rounded terms that may cancel in the result."""
        tolerance = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}[self.dtype]
        torch.testing.assert_close(actual, expected, atol=magnitude * tolerance, rtol=tolerance)


def nan_pool(target, blocks, kv_heads, page_size, head_dim):
    return torch.full(
        (blocks, kv_heads, 3, 2, page_size, head_dim), torch.nan, dtype=target.dtype, device=target.device
    )


def layer_caches(kv_pool):
    return kv_pool[:, :, 1].unbind(2)


def paged_sequences(target, lengths, kv_heads, page_size, head_dim):
    """Returns (k_cache, v_cache, table, rows, lengths) on scattered pages, with NaN and junk wherever unused."""
    pages = [cdiv(length, page_size) for length in lengths]
    k_cache, v_cache = layer_caches(nan_pool(target, sum(pages) + 1, kv_heads, page_size, head_dim))
    table = torch.full((len(lengths) + 2, max(pages) + 3), JUNK_BLOCK, dtype=torch.int32)
    rows = torch.randperm(len(table))[: len(lengths)].tolist()
    # Block 0, where a masked table load points, stays NaN.
    for row, length, blocks in zip(rows, lengths, (torch.randperm(sum(pages)) + 1).split(pages), strict=True):
        table[row, : len(blocks)] = blocks
        positions = torch.arange(length)
        for cache in (k_cache, v_cache):
            cache[blocks[positions // page_size], :, positions % page_size] = target.randn(length, kv_heads, head_dim)
    return k_cache, v_cache, table.to(target.device), target.indices(rows), target.indices(lengths)


def rope_table(positions, head_dim, device="cpu"):
    angles = torch.outer(torch.arange(positions), 10000.0 ** (-torch.arange(0, head_dim, 2) / head_dim))
    return torch.cat((angles.cos(), angles.sin()), dim=1).to(device)


def sampling_inputs(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, keys=0, positions=0):
    """The tensor arguments of `sample`; each setting is one value or one for each row."""

    def column(values, dtype):
        return torch.as_tensor(values, dtype=dtype, device=logits.device).expand(len(logits)).contiguous()

    return (
        logits,
        column(temperature, torch.float32),
        column(top_k, torch.int64),
        column(top_p, torch.float32),
        column(min_p, torch.float32),
        column(keys, torch.int64),
        column(positions, torch.int64),
    )


def same_bits(a, b):
    return torch.equal(a.view(torch.uint8), b.view(torch.uint8))

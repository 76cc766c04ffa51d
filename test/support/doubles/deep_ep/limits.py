"""The library's sizes and limits, from csrc/legacy and csrc/kernels/legacy at commit dd758ca."""

import os
from dataclasses import dataclass

import torch

topk_idx_t = torch.int64
NODE = 8
INT_MAX = 2**31 - 1
NORMAL_RANKS = (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160)
LOW_LATENCY_HIDDEN_SIZES = (2048, 2560, 3072, 4096, 5120, 6144, 7168, 8192)
# Of one token in a queue: its origin, and up to 128 each of ids, weights and scales.
_EXTRA_TOKEN_BYTES = 8 + 128 * (8 + 4 + 4)


class KernelTrap(BaseException):
    """A check inside a kernel, or a hang. The process cannot go on from it, so it is no `Exception`."""


def host_assert(condition, what):
    if not condition:
        raise RuntimeError(f"Assertion exception: {what}")


def device_assert(condition, what):
    if not condition:
        raise KernelTrap(what)


def check_tensor(name, tensor, dtype, *shape):
    """None in `shape` allows any size."""
    host_assert(tensor.dtype == dtype, f"{name} is {tensor.dtype}, not {dtype}")
    host_assert(tensor.is_contiguous(), f"{name} is not contiguous")
    fits = tensor.dim() == len(shape) and all(n in (None, size) for n, size in zip(shape, tensor.shape, strict=True))
    host_assert(fits, f"{name} has the shape {tuple(tensor.shape)}, not {shape}")


def check_ids(topk_idx, tokens, experts):
    check_tensor("topk_idx", topk_idx, topk_idx_t, tokens, None)
    device_assert(((topk_idx >= -1) & (topk_idx < experts)).all(), "an expert is out of range")


def check_low_latency_hidden(hidden):
    extra = [int(size) for size in os.environ.get("DEEP_EP_DOUBLE_HIDDEN_SIZES", "").split(",") if size]
    host_assert(hidden in (*LOW_LATENCY_HIDDEN_SIZES, *extra), "Unsupported hidden")


def aligned(size):
    return (size + 127) // 128 * 128


def low_latency_bytes(cap, hidden, experts):
    """Two each of the buffers for sending, receiving and signalling."""
    scale_bytes = hidden // 128 * 4
    dispatched, combined = 16 + 2 * hidden, scale_bytes + 2 * hidden
    sending = max(cap * dispatched, experts * cap * combined)
    receiving = experts * cap * max(dispatched, combined)
    return 2 * (sending + receiving + aligned(4 * experts))


@dataclass(frozen=True)
class Config:
    num_sms: int
    nvl_queue_tokens: int = 256
    rdma_queue_tokens: int = 128

    def get_nvl_buffer_size_hint(self, hidden_bytes, num_ranks):
        queues = self.num_sms // 2 * min(num_ranks, NODE)
        return aligned(queues * self.nvl_queue_tokens * (hidden_bytes + _EXTRA_TOKEN_BYTES))

    def get_rdma_buffer_size_hint(self, hidden_bytes, num_ranks):
        queues = self.num_sms // 2 * (num_ranks // NODE) if num_ranks > NODE else 0
        return aligned(2 * queues * self.rdma_queue_tokens * (hidden_bytes + _EXTRA_TOKEN_BYTES))

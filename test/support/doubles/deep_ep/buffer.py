"""Arguments whose position differs between DeepEP and SGLang's build of it are taken only by keyword."""

import os
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes

from . import limits
from .limits import INT_MAX, NODE, Config, check_ids, check_tensor, device_assert, host_assert


@dataclass(frozen=True)
class _NormalHandle:
    origins: list  # for each rank, which of its tokens came here
    tokens: int


@dataclass(frozen=True)
class _LowLatencyHandle:
    origins: list  # for each held expert, the (rank, token) of each row
    topk_idx: torch.Tensor
    cap: int
    hidden: int


class Buffer:
    num_sms = 20

    def __init__(
        self,
        group,
        num_nvl_bytes=0,
        num_rdma_bytes=0,
        low_latency_mode=False,
        num_qps_per_rank=24,
        *,
        explicitly_destroy=False,
    ):
        self.group, self.rank, self.group_size = group, group.rank(), group.size()
        host_assert(self.group_size < NODE or self.group_size % NODE == 0, "ranks fill whole nodes")
        host_assert(num_nvl_bytes % 128 == 0 and num_rdma_bytes % 128 == 0, "buffers are aligned")
        host_assert(num_nvl_bytes <= INT_MAX or not num_rdma_bytes, "the NVLink buffer is too large")
        host_assert(low_latency_mode or self.group_size > NODE or not num_rdma_bytes, "RDMA within a node")
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode, self._queue_pairs = low_latency_mode, num_qps_per_rank
        self.nvshmem_qp_depth = int(os.environ.get("NVSHMEM_QP_DEPTH", "1024"))
        self._is_dirty = False
        self._lent = deque()  # the results of the last two low-latency calls
        self._share("Buffer", None, num_nvl_bytes, num_rdma_bytes, low_latency_mode)

    @staticmethod
    def get_dispatch_config(num_ranks):
        assert num_ranks in limits.NORMAL_RANKS, f"Unsupported number of EP ranks: {num_ranks}"
        return Config(Buffer.num_sms)

    get_combine_config = get_dispatch_config

    @staticmethod
    def get_low_latency_rdma_size_hint(num_max_dispatch_tokens_per_rank, hidden, num_ranks, num_experts):
        return limits.aligned(limits.low_latency_bytes(num_max_dispatch_tokens_per_rank, hidden, num_experts) + 1)

    def get_dispatch_layout(self, topk_idx, num_experts):
        check_ids(topk_idx, None, num_experts)
        host_assert(num_experts % self.group_size == 0, "num_experts % num_ranks == 0")
        owners = topk_idx // (num_experts // self.group_size)
        in_rank = (owners[:, :, None] == torch.arange(self.group_size)).any(dim=1)
        per_node = in_rank.unflatten(1, (-1, NODE)).any(dim=2).sum(dim=0).int() if self.group_size > NODE else None
        per_expert = topk_idx[topk_idx >= 0].bincount(minlength=num_experts).int()
        return in_rank.sum(dim=0).int(), per_node, per_expert, in_rank, None

    def dispatch(
        self,
        x,
        *,
        num_tokens_per_rank,
        is_token_in_rank,
        num_tokens_per_expert,
        topk_idx,
        topk_weights,
        num_tokens_per_rdma_rank=None,
    ):
        parts, experts = x if isinstance(x, tuple) else (x,), len(num_tokens_per_expert)
        held = experts // self.group_size
        self._check_normal_dispatch(parts, topk_idx, topk_weights, experts)
        layout = num_tokens_per_rank, num_tokens_per_rdma_rank, num_tokens_per_expert, is_token_in_rank
        for given, right in zip(layout, self.get_dispatch_layout(topk_idx, experts), strict=False):
            device_assert(given is right or (given.dtype == right.dtype and given.equal(right)), "a wrong layout")

        payload = is_token_in_rank, topk_idx, topk_weights, parts[0].view(torch.uint8), *parts[1:]  # FP8 has no pickle
        sent = self._share("dispatch", payload, experts, len(parts))
        origins = [in_rank[:, self.rank].nonzero()[:, 0] for in_rank, *_ in sent]
        picked = [[tensor[rows] for tensor in tensors[1:]] for tensors, rows in zip(sent, origins, strict=True)]
        ids, weights, values, *scales = (torch.cat(column) for column in zip(*picked, strict=True))
        here = ids // held == self.rank
        counts = (ids[here] % held).bincount(minlength=held).tolist()
        ids, weights = torch.where(here, ids % held, -1), torch.where(here, weights, 0)
        values, handle = values.view(parts[0].dtype), _NormalHandle(origins, len(topk_idx))
        return (values, *scales) if scales else values, ids, weights, counts, handle, None

    def combine(self, x, handle, *, async_finish=False):
        sizes = [len(rows) for rows in handle.origins]
        check_tensor("x", x, torch.bfloat16, sum(sizes), None)
        self._use_normal_mode(2 * x.shape[1])
        out = torch.zeros((handle.tokens, x.shape[1]))
        for origins, results in self._share("combine", (handle.origins, x.split(sizes))):
            out.index_add_(0, origins[self.rank], results[self.rank].float())
        result, finish = _once_finished(torch.empty_like(out, dtype=torch.bfloat16), out, async_finish)
        return result, None, SimpleNamespace(current_stream_wait=finish)

    def clean_low_latency_buffer(self, num_max_dispatch_tokens_per_rank, hidden, num_experts):
        host_assert(self.low_latency_mode, "low_latency_mode")
        torch.zeros(num_experts)  # a launch, for a test that watches what a graph holds
        with _disable_current_modes():
            self._share("clean", None, num_max_dispatch_tokens_per_rank, hidden, num_experts)
        self._is_dirty = False

    # Unlike the normal ones, these two never make the host wait, so a test that forbids it must not see their work.
    @_disable_current_modes()
    def low_latency_dispatch(self, x, topk_idx, num_max_dispatch_tokens_per_rank, num_experts, *, use_fp8=True):
        cap, held = num_max_dispatch_tokens_per_rank, num_experts // self.group_size
        check_tensor("x", x, torch.bfloat16, None, None)
        check_ids(topk_idx, len(x), num_experts)
        self._use_low_latency_mode(topk_idx, cap, x.shape[1], num_experts)

        sent = self._share("low_latency_dispatch", (x, topk_idx), cap, num_experts, use_fp8)
        arrived = torch.full((held, self.group_size * cap, x.shape[1]), torch.nan, dtype=torch.bfloat16)
        origins = [_choosers(sent, self.rank * held + expert) for expert in range(held)]
        for expert, rows in enumerate(origins):
            for row, (rank, token) in enumerate(rows):
                arrived[expert, row] = sent[rank][0][token]
        counts = torch.tensor([len(rows) for rows in origins], dtype=torch.int32)
        result = _to_fp8(arrived) if use_fp8 else arrived
        self._lend(*(result if use_fp8 else [result]))
        return result, counts, _LowLatencyHandle(origins, topk_idx.clone(), cap, x.shape[1]), None, None

    @_disable_current_modes()
    def low_latency_combine(self, x, topk_idx, topk_weights, handle, *, return_recv_hook=False, out=None):
        held, shape = len(handle.origins), (len(topk_idx), handle.hidden)
        check_tensor("x", x, torch.bfloat16, held, self.group_size * handle.cap, handle.hidden)
        check_tensor("topk_idx", topk_idx, limits.topk_idx_t, *handle.topk_idx.shape)
        check_tensor("topk_weights", topk_weights, torch.float32, *topk_idx.shape)
        device_assert(topk_idx.equal(handle.topk_idx), "the choices differ from those dispatched")
        self._use_low_latency_mode(topk_idx, handle.cap, handle.hidden, held * self.group_size)

        results = [(rows, x[expert, : len(rows)].clone()) for expert, rows in enumerate(handle.origins)]
        total = torch.zeros(shape)
        by_expert = (pair for of_rank in self._share("low_latency_combine", results) for pair in of_rank)
        for expert, (origins, rows) in enumerate(by_expert):
            for (rank, token), row in zip(origins, rows, strict=True):
                if rank == self.rank:
                    total[token] += topk_weights[token][topk_idx[token] == expert] * row
        result = torch.empty(shape, dtype=torch.bfloat16) if out is None else out
        check_tensor("out", result, torch.bfloat16, *shape)
        self._lend(*([result] if out is None else []))
        result, hook = _once_finished(result, total, return_recv_hook)
        return result, None, hook

    def _check_normal_dispatch(self, parts, topk_idx, topk_weights, experts):
        tokens, hidden = parts[0].shape
        row_bytes = hidden * parts[0].element_size()
        check_tensor("x", parts[0], torch.float8_e4m3fn if len(parts) == 2 else torch.bfloat16, tokens, hidden)
        if len(parts) == 2:
            host_assert(hidden % 128 == 0, "hidden % 128 == 0")
            check_tensor("x_scales", parts[1].contiguous(), torch.float32, tokens, hidden // 128)
        check_ids(topk_idx, tokens, experts)
        check_tensor("topk_weights", topk_weights, torch.float32, *topk_idx.shape)
        host_assert(experts // self.group_size <= 128, "num_experts / num_ranks <= kNumThreads")
        self._use_normal_mode(row_bytes)
        device_assert(topk_idx.shape[1] <= 32, "num_topk <= 32")
        device_assert(row_bytes % 32 == 0 and row_bytes // 2 + 8 <= 8192, "half a row fits a warp's TMA buffer")
        has_address = [tensor.untyped_storage().data_ptr() != 0 for tensor in (topk_idx, topk_weights)]
        device_assert(has_address[0] == has_address[1], "(topk_idx == nullptr) == (topk_weights == nullptr)")

    def _use_normal_mode(self, row_bytes):
        config = self.get_dispatch_config(self.group_size)
        host_assert(row_bytes % 16 == 0, "rows are whole int4s")
        host_assert(config.get_nvl_buffer_size_hint(row_bytes, self.group_size) <= self.num_nvl_bytes, "num_nvl_bytes")
        if self.group_size > NODE:
            needed = config.get_rdma_buffer_size_hint(row_bytes, self.group_size)
            host_assert(needed <= self.num_rdma_bytes < INT_MAX, "num_rdma_bytes")
            device_assert(self._queue_pairs == self.num_sms // 2 or self._queue_pairs >= self.num_sms, "queue pairs")
        self._is_dirty = True

    def _use_low_latency_mode(self, topk_idx, cap, hidden, experts):
        host_assert(self.low_latency_mode, "low_latency_mode")
        assert self.nvshmem_qp_depth >= (cap + 1) * 2
        host_assert(len(topk_idx) <= cap, "x.size(0) <= num_max_dispatch_tokens_per_rank")
        host_assert(experts % self.group_size == 0, "num_experts % num_ranks == 0")
        host_assert(limits.low_latency_bytes(cap, hidden, experts) <= self.num_rdma_bytes, "num_rdma_bytes")
        host_assert(self.group_size * cap % 4 == 0, "the number of tokens is a multiple of 4")
        host_assert(topk_idx.shape[1] <= 11, "num_topk <= kNumMaxTopK")
        limits.check_low_latency_hidden(hidden)
        device_assert(self._queue_pairs >= experts // self.group_size, "num_rc_per_pe >= num_local_experts")
        device_assert(not self._is_dirty, "normal mode has run since the last clean_low_latency_buffer")

    def _lend(self, *results):
        """There are two buffers, so a third call overwrites the results of the first."""
        self._lent.append(results)
        if len(self._lent) > 2:
            for tensor in self._lent.popleft():
                tensor.fill_(torch.nan)

    def _share(self, call, payload, *settings):
        """Every rank's payload. The library would hang, or mix up its buffers, if their calls differed."""
        gathered = [None] * self.group_size
        dist.all_gather_object(gathered, ((call, *settings), payload), self.group)
        calls = [call for call, _ in gathered]
        device_assert(len(set(calls)) == 1, f"the ranks disagree: {calls}")
        return [payload for _, payload in gathered]


def _once_finished(result, values, is_deferred):
    """The result, and the function that has to be called before it holds its values, if any."""
    if not is_deferred:
        return result.copy_(values), None
    return result.fill_(torch.nan), _disable_current_modes()(lambda: result.copy_(values))


def _choosers(sent, expert):
    """The (rank, token) of each that chose it. Ranks come in the order of their arrival, so in any: here, reversed."""
    found = [(rank, int(token)) for rank, (_, ids) in enumerate(sent) for token in (ids == expert).nonzero()[:, 0]]
    device_assert(len(set(found)) == len(found), "a token chose an expert twice")
    return found[::-1]


def _to_fp8(x):
    """The scales are column-major, as the library's are."""
    groups = x.float().unflatten(2, (-1, 128))
    scales = groups.abs().amax(dim=3).clamp(min=1e-4) * (1 / 448)
    return (groups * scales.reciprocal()[..., None]).flatten(2).to(torch.float8_e4m3fn), scales.mT.contiguous().mT

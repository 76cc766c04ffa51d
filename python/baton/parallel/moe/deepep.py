"""MoE dispatchers on DeepEP, and the start-up that sizes its buffer and checks that it can run the model."""

import importlib
import math
import os
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from baton.core.arithmetic import cdiv
from baton.device.platforms import platform_of
from baton.parallel.groups import GroupCoordinator
from baton.parallel.moe.base import (
    FP8_BLOCK,
    Dispatched,
    Dispatcher,
    DispatchOptions,
    DispatchOutput,
    GlobalTokenCounts,
    MaskedDispatched,
    Overlap,
)
from baton.utils.errors import StartupError
from baton_kernel.deep_gemm import ROW_ALIGNMENT
from baton_kernel.fp8 import Fp8

CAP_VARIABLE = "SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK"
_MIN_DEFAULT_CAP = 128
_DEFAULT_QUEUE_DEPTH = 1024
_RANKS_PER_NODE = 8
# Between nodes, normal mode addresses its buffer with 32-bit integers.
_MAX_SHARED_RDMA_BYTES = 2**31 - 2
# Normal mode checks these only in its kernels, where a failure ends the CUDA context and names no cause.
_MAX_NORMAL_CHOICES = 32
_MAX_NORMAL_ROW_BYTES = 16368
_NORMAL_ROW_ALIGNMENT = 32
# The library checks its arguments with `assert`, in Python and in C++.
_LIBRARY_ERRORS = (AssertionError, RuntimeError, OSError, ImportError)
_FLAG = "--moe-a2a-backend deepep"


class DeepEPNormal(Dispatcher):
    """DeepEP's normal mode, for throughput. The host waits for the token counts, so no CUDA graph can hold it."""

    max_graph_tokens = 0

    def __init__(self, buffer: Any, options: DispatchOptions, id_dtype: torch.dtype) -> None:
        self._buffer, self._options, self._id_dtype = buffer, options, id_dtype

    def dispatch(self, x: Tensor, experts: Tensor, weights: Tensor, token_counts: GlobalTokenCounts) -> Dispatched:
        ids, weights = _copy(experts, self._id_dtype), _copy(weights, torch.float32)
        per_rank, per_node, per_expert, is_needed, _ = self._buffer.get_dispatch_layout(ids, self._options.experts)
        sent = self._options.for_sending(x)
        platform_of(x.device).record_event()()  # the library would wait for the device too, but with the GIL held
        arrived, ids, weights, _, handle, _ = self._buffer.dispatch(
            (sent.values, sent.scales) if isinstance(sent, Fp8) else sent,
            num_tokens_per_rank=per_rank,
            num_tokens_per_rdma_rank=per_node,
            is_token_in_rank=is_needed,
            num_tokens_per_expert=per_expert,
            topk_idx=ids,
            topk_weights=weights,
        )

        def combine(y: Tensor, overlap: Overlap | None = None) -> Tensor:
            out, _, finished = self._buffer.combine(y.contiguous(), handle, async_finish=overlap is not None)
            if overlap is not None:
                overlap()
                finished.current_stream_wait()
            return cast(Tensor, out)

        return Dispatched(_tokens(arrived), ids, weights, combine)


class DeepEPLowLatency(Dispatcher):
    """DeepEP's low-latency mode. Each local expert has room for `cap` tokens of every rank; the host never waits."""

    def __init__(self, buffer: Any, options: DispatchOptions, id_dtype: torch.dtype, cap: int) -> None:
        self._buffer, self._options, self._id_dtype, self._cap = buffer, options, id_dtype, cap
        self.max_tokens = self.max_graph_tokens = cap

    def fits(self, token_counts: GlobalTokenCounts) -> bool:
        return max(token_counts.tokens) <= self._cap

    def clean(self) -> None:
        self._buffer.clean_low_latency_buffer(self._cap, self._options.hidden_size, self._options.experts)

    def dispatch(self, x: Tensor, experts: Tensor, weights: Tensor, token_counts: GlobalTokenCounts) -> DispatchOutput:
        x, ids = x.contiguous(), experts.to(self._id_dtype).contiguous()
        arrived, counts, handle, _, _ = self._buffer.low_latency_dispatch(
            x, ids, self._cap, self._options.experts, use_fp8=self._options.sends_fp8
        )

        def combine(y: Tensor, overlap: Overlap | None = None) -> Tensor:
            out = torch.empty_like(x)  # The library may reuse a result of its own two calls later.
            shares = weights.float().contiguous()  # which the hook reads too
            *_, receive = self._buffer.low_latency_combine(
                y, ids, shares, handle, return_recv_hook=overlap is not None, out=out
            )
            if overlap is not None:
                overlap()
                receive()
            return out

        return MaskedDispatched(_tokens(arrived), counts, combine)


class DeepEPAuto(Dispatcher):
    """Uses low-latency mode for the steps that fit, or else normal mode. Ranks see the same counts, so they agree."""

    def __init__(self, normal: DeepEPNormal, low_latency: DeepEPLowLatency) -> None:
        self._normal, self._low_latency = normal, low_latency
        self.max_graph_tokens = low_latency.max_graph_tokens
        self._is_dirty = False

    def begin_step(self, token_counts: GlobalTokenCounts) -> None:
        self._switch(token_counts)

    def dispatch(self, x: Tensor, experts: Tensor, weights: Tensor, token_counts: GlobalTokenCounts) -> DispatchOutput:
        return self._switch(token_counts).dispatch(x, experts, weights, token_counts)

    def _switch(self, token_counts: GlobalTokenCounts) -> Dispatcher:
        """Normal mode overwrites flags that the low-latency kernels expect to be zero."""
        fits = self._low_latency.fits(token_counts)
        if fits and self._is_dirty:
            self._low_latency.clean()
        self._is_dirty = not fits
        return self._low_latency if fits else self._normal


class StartupBarrier(Dispatcher):
    """Wraps a DeepEP dispatcher with a barrier before each call, until start-up is over.

    DeepEP gives up on a rank after 100 s, and one that compiles kernels which the others have cached may take longer.
    """

    def __init__(self, inner: Dispatcher, group: GroupCoordinator, device: torch.device) -> None:
        self._inner, self._group = inner, group
        self.max_tokens, self.max_graph_tokens = inner.max_tokens, inner.max_graph_tokens
        self._flag = torch.zeros(1, device=device)
        self._is_starting = True

    def end_startup(self) -> None:
        self._is_starting = False

    def begin_step(self, token_counts: GlobalTokenCounts) -> None:
        if self._is_starting:
            self._barrier()
        self._inner.begin_step(token_counts)

    def dispatch(self, x: Tensor, experts: Tensor, weights: Tensor, token_counts: GlobalTokenCounts) -> DispatchOutput:
        if not self._is_starting or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
            return self._inner.dispatch(x, experts, weights, token_counts)
        self._barrier()
        arrived = self._inner.dispatch(x, experts, weights, token_counts)

        def combine(y: Tensor, overlap: Overlap | None = None) -> Tensor:
            if overlap is not None:  # it may compile too
                overlap()
            self._barrier()
            return arrived.combine(y)

        return replace(arrived, combine=combine)

    def _barrier(self) -> None:
        self._group.all_reduce(self._flag)
        platform_of(self._flag.device).record_event()()


def _copy(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Copies even if the dtype matches: a kernel traps if only one of ids and weights has an address.

    An empty slice has one, and a new empty tensor does not.
    """
    return x.to(dtype, copy=True, memory_format=torch.contiguous_format)


def _tokens(arrived: Tensor | tuple[Tensor, Tensor]) -> Tensor | Fp8:
    return arrived if isinstance(arrived, Tensor) else Fp8(*arrived, FP8_BLOCK)


def open_deepep(group: GroupCoordinator, options: DispatchOptions) -> Dispatcher:
    _check_model(group, options)
    library = load_deepep()
    cap = 0 if options.mode == "normal" else _low_latency_cap(group, options)
    try:
        if options.mode == "auto" and group.size > _RANKS_PER_NODE:
            cap = _cap_beside_normal_mode(library, group, options, cap)
        dispatcher = StartupBarrier(_open(library, group, options, cap), group, options.device)
        for tokens in {"normal": [1], "low_latency": [1], "auto": [cap + 1, 1]}[options.mode]:
            _try_out(dispatcher, group, options, tokens)
    except _LIBRARY_ERRORS as error:
        shape = f"{group.size} ranks, hidden size {options.hidden_size} and top-{options.top_k} of {options.experts}"
        raise StartupError(
            f"DeepEP cannot run --deepep-mode {options.mode} with {shape} experts ({_one_line(error)}); "
            "use another mode, or --moe-a2a-backend none."
        ) from error
    return dispatcher


def _check_model(group: GroupCoordinator, options: DispatchOptions) -> None:
    if group.size == 1:
        raise StartupError(f"{_FLAG} needs several ranks; raise --tp, or use --moe-a2a-backend none.")
    if options.dtype != torch.bfloat16:
        raise StartupError(f"{_FLAG} moves only bfloat16, not {options.dtype}; use --dtype bfloat16.")
    if options.mode == "low_latency":
        return
    row_bytes = options.hidden_size * (1 if options.sends_fp8 else 2)
    if options.top_k > _MAX_NORMAL_CHOICES or row_bytes % _NORMAL_ROW_ALIGNMENT or row_bytes > _MAX_NORMAL_ROW_BYTES:
        raise StartupError(
            f"DeepEP's normal mode takes up to {_MAX_NORMAL_CHOICES} experts for a token, whose bytes are a multiple "
            f"of {_NORMAL_ROW_ALIGNMENT} up to {_MAX_NORMAL_ROW_BYTES}, but the model has {options.top_k} and "
            f"{row_bytes}; use --moe-a2a-backend none."
        )


def load_deepep() -> Any:
    """Imports DeepEP. Call it before NCCL starts, or the import mistakes an NCCL plugin for a second NCCL."""
    try:
        return importlib.import_module("deep_ep")
    except _LIBRARY_ERRORS as error:
        raise StartupError(
            f"{_FLAG} cannot load deep_ep ({_one_line(error)}); install baton-llm[deepep] on a host with CUDA, "
            "or use --moe-a2a-backend none."
        ) from error


def _low_latency_cap(group: GroupCoordinator, options: DispatchOptions) -> int:
    """The most tokens that a rank may send. Those of all ranks must be a multiple of 4, and fit NVSHMEM's queues."""
    step = 4 // math.gcd(4, group.size)
    depth = _number_in_environment("NVSHMEM_QP_DEPTH") or _DEFAULT_QUEUE_DEPTH
    asked = _number_in_environment(CAP_VARIABLE)
    if asked and (needed := 2 * (cdiv(asked, step) * step + 1)) > depth:
        os.environ["NVSHMEM_QP_DEPTH"] = str(needed)  # DeepEP reads it when it makes its buffer
    limit = (depth // 2 - 1) // step * step
    aligned = max(step, _deep_gemm_step(group, options))
    wanted = cdiv(max(options.decode_tokens, _MIN_DEFAULT_CAP), aligned) * aligned
    cap = cdiv(asked or min(wanted, limit // aligned * aligned or limit), step) * step
    if (group.all_gather(torch.tensor([cap], device=options.device)) != cap).any():
        raise StartupError(f"{CAP_VARIABLE} or NVSHMEM_QP_DEPTH differs between ranks; set them alike on every node.")
    return cap


def _deep_gemm_step(group: GroupCoordinator, options: DispatchOptions) -> int:
    """DeepGEMM takes the buffer only if the cap is a multiple of this, which aligns each expert's room."""
    return ROW_ALIGNMENT // math.gcd(ROW_ALIGNMENT, group.size) if options.sends_fp8 else 1


def _cap_beside_normal_mode(library: Any, group: GroupCoordinator, options: DispatchOptions, cap: int) -> int:
    step = _deep_gemm_step(group, options)
    while cap > 1 and _low_latency_bytes(library, group, options, cap) > _MAX_SHARED_RDMA_BYTES:
        cap = (cap - 1) // step * step or cap - 1
    return cap


def _low_latency_bytes(library: Any, group: GroupCoordinator, options: DispatchOptions, cap: int) -> int:
    return int(library.Buffer.get_low_latency_rdma_size_hint(cap, options.hidden_size, group.size, options.experts))


def _open(library: Any, group: GroupCoordinator, options: DispatchOptions, cap: int) -> Dispatcher:
    buffer, id_dtype = _allocate(library, group, options, cap), library.topk_idx_t
    if options.mode == "normal":
        return DeepEPNormal(buffer, options, id_dtype)
    low_latency = DeepEPLowLatency(buffer, options, id_dtype, cap)
    if options.mode == "low_latency":
        return low_latency
    return DeepEPAuto(DeepEPNormal(buffer, options, id_dtype), low_latency)


def _allocate(library: Any, group: GroupCoordinator, options: DispatchOptions, cap: int) -> Any:
    """One buffer serves both modes, since a process can start NVSHMEM only once."""
    needs = []  # (bytes for NVLink, bytes for RDMA, queue pairs)
    if options.mode != "low_latency":
        sizes = options.hidden_size * options.dtype.itemsize, group.size
        for config in (library.Buffer.get_dispatch_config(group.size), library.Buffer.get_combine_config(group.size)):
            hints = config.get_nvl_buffer_size_hint(*sizes), config.get_rdma_buffer_size_hint(*sizes)
            needs.append((*hints, library.Buffer.num_sms))
    if options.mode != "normal":
        needs.append((0, _low_latency_bytes(library, group, options, cap), options.experts // group.size))
    nvl_bytes, rdma_bytes, queue_pairs = map(max, zip(*needs, strict=True))
    return library.Buffer(
        group.handle,
        num_nvl_bytes=nvl_bytes,
        num_rdma_bytes=rdma_bytes,
        low_latency_mode=options.mode != "normal",
        num_qps_per_rank=queue_pairs,
        explicitly_destroy=True,  # Its destructor would wait for all ranks, also for one that has died.
    )


def _try_out(dispatcher: Dispatcher, group: GroupCoordinator, options: DispatchOptions, tokens: int) -> None:
    """Runs one dispatch and combine. The sizes that DeepEP supports depend on its build, and only a call tells."""
    x = torch.zeros((tokens, options.hidden_size), dtype=options.dtype, device=options.device)
    experts = torch.arange(options.top_k, device=options.device).repeat(tokens, 1)
    weights = torch.ones_like(experts, dtype=torch.float32)
    arrived = dispatcher.dispatch(x, experts, weights, GlobalTokenCounts((tokens,) * group.size))
    arrived.combine(x.new_zeros(arrived.x.shape)).cpu()  # A kernel's error shows only once the host waits.


def _number_in_environment(name: str) -> int | None:
    text = os.environ.get(name)
    if text is not None and not (text.isdecimal() and int(text) > 0):
        raise StartupError(f"{name} must be a positive whole number, not {text!r}.")
    return None if text is None else int(text)


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__

"""Loads DeepEP, sizes its buffer, and finds out at start-up whether it takes the model."""

import importlib
import math
import os
from typing import Any

import torch

from baton.errors import StartupError
from baton.parallel.dispatch import Traffic
from baton.parallel.dispatchers.deepep import Auto, LowLatency, Normal, Paced
from baton.parallel.dispatchers.exchange import Exchange
from baton.parallel.dispatchers.options import DispatchOptions
from baton.parallel.group import Group

CAP_VARIABLE = "SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK"
_LEAST_DEFAULT_CAP = 128
_DEFAULT_QUEUE_DEPTH = 1024
_RANKS_PER_NODE = 8
# Between nodes, normal mode addresses its buffer with 32-bit integers.
_MOST_SHARED_RDMA_BYTES = 2**31 - 2
# Normal mode checks these only in its kernels, where a failure ends the CUDA context and names no cause.
_MOST_NORMAL_CHOICES = 32
_MOST_NORMAL_ROW_BYTES = 16368
_NORMAL_ROW_ALIGNMENT = 32
# The library checks its arguments with `assert`, in Python and in C++.
_LIBRARY_ERRORS = (AssertionError, RuntimeError, OSError, ImportError)
_FLAG = "--moe-a2a-backend deepep"


def open_deepep(group: Group, options: DispatchOptions, decode_tokens_per_rank: int) -> Exchange:
    _check_model(group, options)
    library = load_deepep()
    cap = 0 if options.mode == "normal" else _low_latency_cap(group, options, decode_tokens_per_rank)
    try:
        if options.mode == "auto" and group.size > _RANKS_PER_NODE:
            cap = _cap_beside_normal_mode(library, group, options, cap)
        exchange = Paced(_open(library, group, options, cap), group, options.device)
        for tokens in {"normal": [1], "low_latency": [1], "auto": [cap + 1, 1]}[options.mode]:
            _try_out(exchange, group, options, tokens)
    except _LIBRARY_ERRORS as error:
        shape = f"{group.size} ranks, hidden size {options.hidden_size} and top-{options.top_k} of {options.experts}"
        raise StartupError(
            f"DeepEP cannot run --deepep-mode {options.mode} with {shape} experts ({_one_line(error)}); "
            "use another mode, or --moe-a2a-backend none."
        ) from error
    return exchange


def _check_model(group: Group, options: DispatchOptions) -> None:
    if group.size == 1:
        raise StartupError(f"{_FLAG} needs several ranks; raise --tp, or use --moe-a2a-backend none.")
    if options.dtype != torch.bfloat16:
        raise StartupError(f"{_FLAG} moves only bfloat16, not {options.dtype}; use --dtype bfloat16.")
    if options.mode == "low_latency":
        return
    row_bytes = options.hidden_size * (1 if options.sends_fp8 else 2)
    if options.top_k > _MOST_NORMAL_CHOICES or row_bytes % _NORMAL_ROW_ALIGNMENT or row_bytes > _MOST_NORMAL_ROW_BYTES:
        raise StartupError(
            f"DeepEP's normal mode takes up to {_MOST_NORMAL_CHOICES} experts for a token, whose bytes are a multiple "
            f"of {_NORMAL_ROW_ALIGNMENT} up to {_MOST_NORMAL_ROW_BYTES}, but the model has {options.top_k} and "
            f"{row_bytes}; use --moe-a2a-backend none."
        )


def load_deepep() -> Any:
    """Also call it before NCCL starts: the import takes a plugin that NCCL has loaded for a second NCCL, and fails."""
    try:
        return importlib.import_module("deep_ep")
    except _LIBRARY_ERRORS as error:
        raise StartupError(
            f"{_FLAG} cannot load deep_ep ({_one_line(error)}); install baton-llm[deepep] on a host with CUDA, "
            "or use --moe-a2a-backend none."
        ) from error


def _low_latency_cap(group: Group, options: DispatchOptions, wanted: int) -> int:
    """The most tokens that a rank may send. Those of all ranks must be a multiple of 4, and fit NVSHMEM's queues."""
    step = 4 // math.gcd(4, group.size)
    depth = _number_in_environment("NVSHMEM_QP_DEPTH") or _DEFAULT_QUEUE_DEPTH
    limit = (depth // 2 - 1) // step * step
    asked = _number_in_environment(CAP_VARIABLE)
    if asked is not None and asked > limit:
        raise StartupError(f"{CAP_VARIABLE} may be at most {limit}; lower it, or raise NVSHMEM_QP_DEPTH from {depth}.")
    cap = math.ceil((asked or min(max(wanted, _LEAST_DEFAULT_CAP), limit)) / step) * step
    if (group.gather(torch.tensor([cap], device=options.device)) != cap).any():
        raise StartupError(f"{CAP_VARIABLE} or NVSHMEM_QP_DEPTH differs between ranks; set them alike on every node.")
    return cap


def _cap_beside_normal_mode(library: Any, group: Group, options: DispatchOptions, cap: int) -> int:
    while cap > 1 and _low_latency_bytes(library, group, options, cap) > _MOST_SHARED_RDMA_BYTES:
        cap -= 1
    return cap


def _low_latency_bytes(library: Any, group: Group, options: DispatchOptions, cap: int) -> int:
    return int(library.Buffer.get_low_latency_rdma_size_hint(cap, options.hidden_size, group.size, options.experts))


def _open(library: Any, group: Group, options: DispatchOptions, cap: int) -> Exchange:
    buffer, id_dtype = _allocate(library, group, options, cap), library.topk_idx_t
    if options.mode == "normal":
        return Normal(buffer, options, id_dtype)
    low_latency = LowLatency(buffer, options, id_dtype, cap)
    return low_latency if options.mode == "low_latency" else Auto(Normal(buffer, options, id_dtype), low_latency)


def _allocate(library: Any, group: Group, options: DispatchOptions, cap: int) -> Any:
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


def _try_out(exchange: Exchange, group: Group, options: DispatchOptions, tokens: int) -> None:
    """The sizes that the library takes depend on its build, and it tells them only by refusing others."""
    x = torch.zeros((tokens, options.hidden_size), dtype=options.dtype, device=options.device)
    experts = torch.arange(options.top_k, device=options.device).repeat(tokens, 1)
    arrived = exchange.dispatch(
        x, experts, torch.ones_like(experts, dtype=torch.float32), Traffic((tokens,) * group.size)
    )
    arrived.combine(x.new_zeros(arrived.x.shape)).cpu()  # A kernel's error shows only once the host waits.


def _number_in_environment(name: str) -> int | None:
    text = os.environ.get(name)
    if text is not None and not (text.isdecimal() and int(text) > 0):
        raise StartupError(f"{name} must be a positive whole number, not {text!r}.")
    return None if text is None else int(text)


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__

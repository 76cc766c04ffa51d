"""The MLA decode kernel beside FlashInfer's, whose planning on the host is left out."""

import math
import os
import sysconfig
from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch import Tensor

from benchmark.common.output import MIB, Json, print_table
from benchmark.kernels.deepseek.setups import DTYPE, PAGE_TOKENS, ShardSetup
from benchmark.kernels.timing import device_time_s

_MAX_RELATIVE_DIFFERENCE = 0.03
_WORKSPACE_BYTES = 128 * MIB

# From one layer's cache to the attended latents.
Kernel = Callable[[Tensor], Tensor]


class _MlaCase:
    """The queries and KV caches for one batch size and context length, and both kernels bound to them."""

    def __init__(self, setup: ShardSetup, batch: int, context_tokens: int) -> None:
        keys, self._setup = setup.keys, setup
        self._heads, self._rank, self._rope = (
            keys["num_attention_heads"],
            keys["kv_lora_rank"],
            keys["qk_rope_head_dim"],
        )
        self._scale = (keys["qk_nope_head_dim"] + self._rope) ** -0.5
        self._queries = setup.randn(batch, self._heads, self._rank), setup.randn(batch, self._heads, self._rope)
        self._table = setup.scattered_table(batch, context_tokens)
        self._lengths = torch.full((batch,), context_tokens, device=setup.device)
        self.caches = [setup.cache(self._table)]
        self.caches += [
            setup.cache(self._table) for _ in range(math.ceil(setup.uncached_bytes / self.caches[0].nbytes))
        ]

    def baton(self) -> Kernel:
        kernel, rows = self._setup.kernels().latent_decode, torch.arange(len(self._table), device=self._setup.device)
        return lambda cache: kernel(*self._queries, cache, self._table, rows, self._lengths, self._scale, None)

    def flashinfer(self) -> Kernel:
        # It looks for ninja on PATH, which lacks a virtual environment that is not activated.
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
        from flashinfer.mla import BatchMLAPagedAttentionWrapper

        device, (batch, pages), rank = self._setup.device, self._table.shape, self._rank
        wrapper = BatchMLAPagedAttentionWrapper(torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device))
        starts = torch.arange(batch + 1, dtype=torch.int32, device=device)
        wrapper.plan(
            qo_indptr=starts,
            kv_indptr=starts * pages,
            kv_indices=self._table.flatten(),
            kv_len_arr=self._lengths.int(),
            num_heads=self._heads,
            head_dim_ckv=rank,
            head_dim_kpe=self._rope,
            page_size=PAGE_TOKENS,
            causal=False,
            sm_scale=self._scale,
            q_data_type=DTYPE,
            kv_data_type=DTYPE,
        )
        return lambda cache: wrapper.run(*self._queries, cache[:, 0, :, :rank], cache[:, 0, :, rank:])

    def time_us(self, kernel: Kernel) -> float:
        total_s = device_time_s(lambda: [kernel(cache) for cache in self.caches], self._setup.device)
        return total_s / len(self.caches) * 1e6


def _measure(setup: ShardSetup, batch: int, context_tokens: int, bandwidth: float) -> Json:
    case = _MlaCase(setup, batch, context_tokens)
    baton = case.baton()
    baton_us, flashinfer_us = case.time_us(baton), None
    if setup.device.type == "cuda" and find_spec("flashinfer") is not None:
        flashinfer = case.flashinfer()
        ours, theirs = (kernel(case.caches[0]).float() for kernel in (baton, flashinfer))
        if not (difference := float((ours - theirs).norm() / theirs.norm())) < _MAX_RELATIVE_DIFFERENCE:
            raise RuntimeError(f"At batch {batch}, the output differs from FlashInfer's by {difference:.1%}.")
        flashinfer_us = case.time_us(flashinfer)
    return {
        "batch": batch,
        "context": context_tokens,
        "baton_us": baton_us,
        "flashinfer_us": flashinfer_us,
        "speedup": flashinfer_us and flashinfer_us / baton_us,
        "share_of_floor": case.caches[0].nbytes / bandwidth / baton_us * 1e6,
    }


def run(setup: ShardSetup, bandwidth: float) -> list[Json]:
    rows = [_measure(setup, *sizes, bandwidth) for sizes in setup.attentions]
    print_table("MLA in one layer", rows)
    return rows

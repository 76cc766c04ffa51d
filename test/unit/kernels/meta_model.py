"""A published model on the meta device, cut to its first layers, and the steps that reach its kernels."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch

from baton.config.hisparse import HiSparseConfig
from baton.executor.cache_binder import CacheBinder
from baton.executor.hisparse import HiSparsePool, place_fields
from baton.executor.kv_pool import KVPool
from baton.executor.request_table import RequestTable
from baton.layers.attention.base import prepare, upload_metadata
from baton.layers.attention.baton_kernels import BatonAttention, TritonMlaKernels
from baton.layers.attention.mla import MlaBackend
from baton.layers.forward_batch import ForwardBatch, RecurrentMetadata, StepMetadata
from baton.layers.fused_linear import FusedLinear
from baton.layers.quantization.base import choose_quant_method
from baton.models.config import read_config
from baton.models.context import BuildContext
from baton.models.decoder.model import Decoder
from baton.models.mixers import CacheTypes, cache_layout, default_page_size
from baton.models.parameters import Parameters
from baton.parallel.moe.base import Dispatched, GlobalTokenCounts, LocalDispatcher, MaskedDispatched
from baton.parallel.topology import ParallelRank
from baton.selftest.models import first_layers
from baton_kernel import load_kernels
from baton_kernel.fp8 import Fp8
from baton_kernel.limits import limits_of
from baton_kernel.paged_field import Places
from baton_kernel.project.tiles import tiles_for
from baton_kernel.quantize_tokens.fused import empty_operand
from baton_kernel.run_experts import deep_gemm

META, BF16 = torch.device("meta"), torch.bfloat16
CONTEXT_LENGTH, ROWS, DRAFTS = 8192, 256, 3
POOL_BYTES = 16 << 30  # ROCm compiles other loads for a tensor of under 2 GiB


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device=META)


def cut_config(keys):
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("config.json").write_text(json.dumps(keys))
        return read_config(folder, first_layers(folder, {}))


def open_attention(shape, table, page_size, is_draft):
    if shape.mla is None:
        return BatonAttention(shape, table)
    return MlaBackend(shape, table, page_size, TritonMlaKernels(shape, table))


class Fp8Dispatch(LocalDispatcher):
    """A dispatcher whose tokens arrive quantized from 8 ranks, as DeepEP's do: a few in the masked layout."""

    def __init__(self, held):
        self._held = len(held)

    def dispatch(self, x, experts, weights, token_counts):
        sent = load_kernels("triton").quantize_tokens(x, 128)

        def combine(y, overlap=None):
            if overlap is not None:
                overlap()
            return empty(*x.shape)

        if len(x) > ROWS:
            return Dispatched(sent, experts, weights, combine)
        arrived = empty_operand(x, (self._held, 8 * ROWS, x.shape[1]), 128)
        return MaskedDispatched(arrived, empty(self._held, dtype=torch.int32), combine)


def run_every_variant(fused, x, residual=None):
    """Stands in for a call of a FusedLinear, and also runs each tile that may be chosen for it."""
    if fused.is_tunable:
        weight = fused.linear.weight
        fp8_depth = weight.block[1] if isinstance(weight, Fp8) else None
        for tile in tiles_for(len(x), *weight.shape, fp8_depth, limits_of(META)):
            fused.run(x, residual, tile)
    return fused.run(x, residual, None)


class MetaModel:
    """One rank's shard of a model. With `is_fp8`, its KV cache is FP8, and so are weights that have no other format."""

    def __init__(self, keys, topology, is_fp8):
        self.config, self.rank_info, self.kernels = cut_config(keys), ParallelRank(topology), load_kernels("triton")
        types = CacheTypes(BF16, torch.float8_e4m3fn if is_fp8 else BF16, torch.float32)
        quant = choose_quant_method(self.config.quant_config, "fp8" if is_fp8 else None, self.kernels, is_dummy=True)
        dispatcher = LocalDispatcher()
        if quant.takes_fp8_tokens and topology.dp > 1:
            dispatcher = Fp8Dispatch(self.rank_info.experts.of(self.config.moe.experts))
        context = BuildContext(self.config, Parameters(META, BF16, quant=quant), self.kernels, CONTEXT_LENGTH)
        context = replace(context, rank_info=self.rank_info, dispatcher=dispatcher)
        self.decoder = Decoder(context)
        layout = cache_layout(self.config, self.rank_info, types, default_page_size(self.config, types))
        self.kv_pool = KVPool(layout, POOL_BYTES // layout.block_bytes, META, self.kernels)
        self.table = RequestTable(layout, ROWS, CONTEXT_LENGTH, META)
        binder = CacheBinder(self.kv_pool, self.table, types, SimpleNamespace(open=open_attention))
        self.caches, self.hisparse_caches = binder.bind_target(context, DRAFTS), None
        if self.config.indexer is not None:
            placement = place_fields(HiSparseConfig(), layout, types, self.config, None)
            pool = HiSparsePool(placement, len(self.kv_pool.blocks), ROWS, META, self.kernels, 1, is_trial=True)
            self.hisparse_caches = replace(binder, kv_pool=pool).bind_target(context, DRAFTS)

    def step(self, batch, cached, new, drafts=0):
        """Each of `batch` sequences adds `new` tokens to those that are `cached`. Returns their logits."""
        sequences = upload_metadata(META, np.arange(batch), np.full(batch, cached + new), np.full(batch, new), None)
        tokens, rows = empty(batch * new, dtype=torch.int64), sequences.device_rows
        if new > 1:
            runs = RecurrentMetadata(slice(None), rows, empty(batch + 1, dtype=torch.int64), new)
        else:
            runs = RecurrentMetadata(slice(None), rows, longest=1 + drafts, draft_slots=rows if drafts else None)
        attends = [prepare(backend, sequences) for backend in self.caches.backends]
        step = StepMetadata(attends, [runs], GlobalTokenCounts((len(tokens),)), Places(tokens, tokens))
        inputs = ForwardBatch(tokens, tokens, self.caches.pages, [tokens] * len(attends), self.caches.states, step)
        return self.decoder.logits(self.decoder.forward(inputs)[:batch])

    def serve(self):
        with patch.object(FusedLinear, "__call__", run_every_variant):
            for batch in (1, 16, 32, 256):
                self.step(batch, 1000, 1)
            for cached, new in ((4000, 5), (0, 512), (0, 8192)):
                logits = self.step(1, cached, new)
            if self.caches.states:
                self.step(32, 1000, 1, DRAFTS)
        if self.hisparse_caches is not None:
            with patch.object(self, "caches", self.hisparse_caches):
                self.step(32, 1000, 1)
        if self.config.moe is not None and self.rank_info.topology.dp > 1:
            with patch.object(deep_gemm, "library"), patch.object(self.kernels, "run_experts", deep_gemm.run_experts):
                self.step(1, 0, 8192)
        floats, integers = empty(1, dtype=torch.float32), empty(1, dtype=torch.int64)
        self.kernels.softmax_statistics(logits, floats, integers)
        penalized = self.kernels.penalize(logits, self.table.tokens, *[integers] * 3, *[floats] * 3)
        for scores, truncate in ((logits, False), (logits, True), (penalized, True)):
            self.kernels.sample(scores, floats, integers, floats, floats, integers, integers, truncate)
        memory = self.kv_pool.blocks.view(-1)
        self.kernels.copy_pieces(memory, memory, empty(4, 3, dtype=torch.int64), self.kv_pool.layout.block_bytes)

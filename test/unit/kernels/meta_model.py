"""A published model on the meta device, cut to one layer of each kind, and the steps that reach its kernels."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from baton.layers.attention.base import prepare, upload_metadata
from baton.layers.attention.baton_kernels import BatonAttention, TritonMlaKernels
from baton.layers.attention.mla import MlaBackend
from baton.layers.forward_batch import ForwardBatch, Pages, RecurrentMetadata, StepMetadata
from baton.layers.fused_linear import FusedLinear
from baton.layers.quantization.base import choose_quant_method
from baton.models.architecture import LayerKind
from baton.models.config import read_config
from baton.models.context import BuildContext
from baton.models.decoder.gated_delta_net import DeltaState
from baton.models.decoder.model import Decoder
from baton.models.mixers import CacheTypes, attention_shape, cache_layout
from baton.models.parameters import Parameters
from baton.parallel.moe.base import Dispatched, GlobalTokenCounts, LocalDispatcher, MaskedDispatched
from baton.parallel.topology import ParallelRank
from baton_kernel import load_kernels
from baton_kernel.fp8 import Fp8
from baton_kernel.limits import limits_of
from baton_kernel.project.tiles import tiles_for
from baton_kernel.quantize_tokens.fused import empty_operand
from baton_kernel.run_experts import deep_gemm

META, BF16 = torch.device("meta"), torch.bfloat16
PAGE_SIZE, CONTEXT_LENGTH, ROWS, DRAFTS = 16, 8192, 256, 3
POOL_BYTES = 16 << 30  # ROCm compiles other loads for a tensor of under 2 GiB


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device=META)


def cut_config(keys):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(keys))
        config = read_config(Path(folder))
    moe = config.moe
    kinds = [(kind, moe is not None and number in moe.layers) for number, kind in enumerate(config.layer_kinds)]
    kinds = list(dict.fromkeys(kinds))
    moe = moe and replace(moe, layers=tuple(number for number, (_, is_moe) in enumerate(kinds) if is_moe))
    return replace(config, layer_kinds=tuple(kind for kind, _ in kinds), moe=moe)


class Fp8Dispatch(LocalDispatcher):
    """A dispatcher whose tokens arrive quantized from 8 ranks, as DeepEP's do: a few in the masked layout."""

    def __init__(self, held):
        self._held = len(held)

    def dispatch(self, x, experts, weights, token_counts):
        sent = load_kernels("triton").quantize_tokens(x, 128)
        if len(x) > ROWS:
            return Dispatched(sent, experts, weights, lambda y: y)
        arrived = empty_operand(x, (self._held, 8 * ROWS, x.shape[1]), 128)
        return MaskedDispatched(arrived, empty(self._held, dtype=torch.int32), lambda y: empty(*x.shape))


def run_every_variant(fused, x, residual=None):
    """Stands in for a call of a FusedLinear, and also runs each tile that may be chosen for it."""
    weight = fused.linear.weight
    for tile in tiles_for(len(x), *weight.shape, weight.block[1] if isinstance(weight, Fp8) else None, limits_of(META)):
        fused.run(x, residual, tile)
    return fused.run(x, residual, None)


class MetaModel:
    """One rank's shard of a model. With `is_fp8`, both its weights and its KV cache are FP8."""

    def __init__(self, keys, topology, is_fp8):
        self.config, self.rank_info, self.kernels = cut_config(keys), ParallelRank(topology), load_kernels("triton")
        self.types = CacheTypes(BF16, torch.float8_e4m3fn if is_fp8 else BF16, torch.float32)
        parameters = Parameters(META, BF16, quant=choose_quant_method(None, "fp8" if is_fp8 else None, self.kernels))
        dispatcher = LocalDispatcher()
        if is_fp8 and topology.dp > 1:
            dispatcher = Fp8Dispatch(self.rank_info.experts.of(self.config.moe.experts))
        self.decoder = Decoder(
            BuildContext(
                self.config, parameters, self.kernels, CONTEXT_LENGTH, rank_info=self.rank_info, dispatcher=dispatcher
            )
        )
        block_bytes = cache_layout(self.config, self.rank_info, self.types, PAGE_SIZE).block_bytes
        self.kv_pool = empty(POOL_BYTES // block_bytes, block_bytes, dtype=torch.uint8)
        self.table = empty(ROWS, CONTEXT_LENGTH // PAGE_SIZE, dtype=torch.int32)
        self.pages, self.backends, self.states = {}, [], {}
        for number, kind in enumerate(self.config.layer_kinds):
            if kind is LayerKind.RECURRENT:
                self.states[number] = self._state()
            else:
                self.pages[number] = self._pages(self.config.sliding_window if kind is LayerKind.WINDOW else None)

    def _pages(self, window):
        shape = attention_shape(self.config, self.rank_info, self.types, window)
        if shape.mla is None:
            heads, parts, width = shape.kv_heads, 2, shape.head_dim
            self.backends.append(BatonAttention(shape, self.table))
        else:
            heads, parts, width = 1, 1, shape.mla.rank + shape.mla.rope_dim
            self.backends.append(MlaBackend(shape, self.table, PAGE_SIZE, TritonMlaKernels(shape, self.table)))
        region = self.kv_pool.view(shape.cache_dtype)[:, : heads * parts * PAGE_SIZE * width]
        views = region.unflatten(1, (heads, parts, PAGE_SIZE, width)).unbind(2)
        return Pages(len(self.backends) - 1, {"latent" if shape.mla else "kv": views})

    def _state(self):
        delta, shard = self.config.delta, self.rank_info.shard
        key_heads, value_heads = len(shard.of(delta.key_heads)), len(shard.of(delta.value_heads))
        channels = 2 * key_heads * delta.key_dim + value_heads * delta.value_dim
        return DeltaState(
            delta=(self.kv_pool.view(self.types.state), self.table, empty(value_heads, dtype=torch.int32)),
            conv=(self.kv_pool.view(BF16), self.table, empty(channels, dtype=torch.int32)),
            draft_inputs=(empty(ROWS, channels), empty(ROWS, 2 * value_heads)),
        )

    def step(self, batch, cached, new, drafts=0):
        """Each of `batch` sequences adds `new` tokens to those that are `cached`. Returns their logits."""
        sequences = upload_metadata(META, np.arange(batch), np.full(batch, cached + new), np.full(batch, new), None)
        tokens, rows = empty(batch * new, dtype=torch.int64), sequences.device_rows
        if new > 1:
            runs = RecurrentMetadata(slice(None), rows, empty(batch + 1, dtype=torch.int64), new)
        else:
            runs = RecurrentMetadata(slice(None), rows, longest=1 + drafts, draft_slots=rows if drafts else None)
        attends, slots = [prepare(backend, sequences) for backend in self.backends], [tokens] * len(self.backends)
        step = StepMetadata(attends, [runs], GlobalTokenCounts((len(tokens),)))
        inputs = ForwardBatch(tokens, tokens, self.pages, slots, self.states, step)
        return self.decoder.logits(self.decoder.forward(inputs)[:batch])

    def serve(self):
        with patch.object(FusedLinear, "__call__", run_every_variant):
            for batch in (1, 16, 32, 256):
                self.step(batch, 1000, 1)
            for cached, new in ((4000, 5), (0, 512), (0, 8192)):
                logits = self.step(1, cached, new)
            if self.states:
                self.step(32, 1000, 1, DRAFTS)
        if self.config.moe is not None and self.rank_info.topology.dp > 1:
            with patch.object(deep_gemm, "library"), patch.object(self.kernels, "run_experts", deep_gemm.run_experts):
                self.step(1, 0, 8192)
        floats, integers = empty(1, dtype=torch.float32), empty(1, dtype=torch.int64)
        self.kernels.softmax_statistics(logits, floats, integers)
        penalized = self.kernels.penalize(logits, self.table, *[integers] * 3, *[floats] * 3)
        for scores, truncate in ((logits, False), (logits, True), (penalized, True)):
            self.kernels.sample(scores, floats, integers, floats, floats, integers, integers, truncate)
        memory = self.kv_pool.view(-1)
        self.kernels.copy_pieces(memory, memory, empty(4, 3, dtype=torch.int64), self.kv_pool.shape[1])

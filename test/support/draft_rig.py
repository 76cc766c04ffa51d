"""A draft beside its target with no engine: one sequence, in pages of its own."""

from dataclasses import replace

import numpy as np
import torch

from baton.core.arithmetic import cdiv
from baton.layers.attention.backends import open_attention
from baton.layers.attention.base import AttentionShape, MlaShape, prepare, upload_metadata
from baton.layers.forward_batch import ForwardBatch, Pages, StepMetadata
from baton.layers.quantization.base import choose_quant_method
from baton.models.architecture import LayerKind
from baton.models.config import read_config
from baton.models.context import BuildContext
from baton.models.draft.config import read_draft
from baton.models.draft.loader import load_draft
from baton.models.loader.checkpoint import read_checkpoint
from baton.models.loader.weights import load_model
from baton.models.mixers import CacheTypes, attention_mixer
from baton.models.parameters import Parameters
from baton.parallel.moe.base import GlobalTokenCounts
from baton.parallel.topology import ParallelRank, Shard
from baton_kernel import load_kernels
from baton_kernel.paged_field import PagedField, Places

CPU = torch.device("cpu")
_PAGE_SIZE, _PAGES = 4, 16


def draft_config(pair, **overrides):
    return read_draft(pair.algorithm, pair.draft, read_config(pair.target, overrides), pair.target, overrides)


def context_of(config, stored=None, device=CPU, **fields):
    parameters = Parameters(device, torch.float32, stored or {}, choose_quant_method(config.quant_config))
    return BuildContext(config, parameters, load_kernels("torch"), _PAGES * _PAGE_SIZE, **fields)


class PagedSequence:
    """One sequence's KV cache in shuffled pages, which makes forward batches."""

    def __init__(self, config):
        self._table = torch.randperm(_PAGES, generator=torch.Generator().manual_seed(0), dtype=torch.int32)[None] + 1
        latent = config.mla and MlaShape(config.mla.rank, config.mla.nope_dim, config.rotary_dim, config.mla.value_dim)
        sizes = config.num_heads, config.num_kv_heads, config.head_dim
        shape = AttentionShape(*sizes, torch.float32, torch.float32, config.attention_scale, mla=latent)
        shapes = shape, replace(shape, window=config.sliding_window)
        self._backends = [open_attention("torch_native", shape, self._table, _PAGE_SIZE) for shape in shapes]
        self._pages, types = {}, CacheTypes(*[torch.float32] * 3)
        for layer, kind in enumerate(config.layer_kinds):
            views, paged = {}, {}
            for spec in attention_mixer(config).cache_fields(config, Shard(), types):
                slots = cdiv(_PAGE_SIZE, spec.ratio)
                blocks = torch.full((spec.parts, _PAGES + 1, len(spec.heads), slots, *spec.shape), torch.nan)
                blocks[:, 0] = 0
                views[spec.name] = blocks.unbind()
                paged[spec.name] = PagedField(blocks[0, :, 0], self._table, _PAGE_SIZE, spec.ratio)
            self._pages[layer] = Pages(int(kind is LayerKind.WINDOW), views, paged)

    def batch(self, tokens, start=0):
        positions = torch.arange(start, start + len(tokens))
        slots = self._table[0, positions // _PAGE_SIZE].long() * _PAGE_SIZE + positions % _PAGE_SIZE
        sequences = upload_metadata(CPU, *np.array([[0], [start + len(tokens)], [len(tokens)]]), None)
        attends = [prepare(backend, sequences) for backend in self._backends]
        tokens, token_counts = torch.tensor(tokens, dtype=torch.int32), GlobalTokenCounts((len(tokens),))
        step = StepMetadata(attends, [], token_counts, Places(torch.zeros_like(positions), positions))
        return ForwardBatch(tokens, positions, self._pages, [slots, slots], {}, step)


class DraftRig:
    """A target and its draft model, loaded on the CPU."""

    @torch.inference_mode()
    def __init__(self, pair, rank_info=None, is_dummy=False):
        self.config, self.draft_config = read_config(pair.target), draft_config(pair)
        stored = {} if is_dummy else read_checkpoint(pair.target, self.config)
        target = context_of(
            self.config, stored, rank_info=rank_info or ParallelRank(), aux_layers=self.draft_config.aux_layers
        )
        self.target = load_model(target, None if is_dummy else pair.target)
        own = replace(context_of(self.draft_config.config), parameters=Parameters(CPU, torch.float32))
        self.draft = load_draft(self.draft_config, own, target, self.target, is_dummy)

    @torch.inference_mode()
    def hidden(self, tokens, incoming=None):
        """For a target with no recurrent layers."""
        return self.target.forward(PagedSequence(self.config).batch(tokens), incoming)

    @torch.inference_mode()
    def chain(self, tokens, steps, hidden=None):
        """What a plain head's `chain` should give. The known tokens go in as two chunks."""
        sequence, rows = PagedSequence(self.draft_config.config), []
        features = self.draft.features_of(self.hidden(tokens[:-1]) if hidden is None else hidden)
        known = tokens[1:] if self.draft_config.reads_hidden else tokens
        for start, stop in ((0, 5), (5, len(known))):
            output = self._forward(sequence.batch(known[start:stop], start), features, slice(start, stop))
        for position in range(len(known), len(known) + steps):
            rows.append(self.draft.logits(output[-1:])[0])
            output = self._forward(sequence.batch([int(rows[-1].argmax())], position), output, slice(-1, None))
        return torch.stack(rows)

    def _forward(self, batch, features, taken):
        if not self.draft_config.reads_hidden:
            return self.draft.forward(batch, None)
        before = features.clone()
        output = self.draft.forward(batch, features[taken])
        assert torch.equal(features, before), "the caller's features were written to"
        return output

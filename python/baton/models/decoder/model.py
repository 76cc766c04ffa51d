"""The decoder and its layers."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from baton.layers.forward_batch import ForwardBatch
from baton.models.architecture import LayerKind
from baton.models.context import BuildContext
from baton.models.decoder.common import Norm, rope_table
from baton.models.decoder.embedding import EMBEDDING, HEAD, Embedding, LmHead
from baton.models.decoder.hyper_connections import StreamMixer
from baton.models.decoder.mlp import GatedMlp, MixtureOfExperts
from baton.models.mixers import Mixer, RecurrentMixer, attention_mixer, recurrent_mixer
from baton.parallel.moe.base import GlobalTokenCounts

_NORM, STREAM_HEAD = "model.norm", "model.hc_head."

_Sublayer = Callable[[Tensor, Tensor | None, ForwardBatch], tuple[Tensor, Tensor | None]]


def rope_tables(context: BuildContext) -> dict[LayerKind, Tensor]:
    config = context.config
    return {
        kind: rope_table(rope, config.rotary_dim, context.context_length).to(context.parameters.device)
        for kind, rope in ((LayerKind.FULL, config.rope), (LayerKind.WINDOW, config.window_rope))
        if rope is not None and kind in config.layer_kinds
    }


def summed(x: Tensor, residual: Tensor | None) -> Tensor:
    """The residual stream after a layer that has returned these."""
    return x if residual is None else x + residual


class Layer:
    """A decoder layer: a mixer and an MLP, each behind its norm."""

    def __init__(
        self, context: BuildContext, number: int, ropes: Mapping[LayerKind, Tensor], normed_inputs: int | None = None
    ) -> None:
        """A draft head's first layer has no input norm. The head feeds it `normed_inputs` channels instead."""
        config, module = context.config, f"model.layers.{number}"
        norm = None if normed_inputs else Norm(context, f"{module}.input_layernorm")
        self.mixer: Mixer
        if (kind := config.layer_kinds[number]) is LayerKind.RECURRENT:
            assert norm is not None
            self.mixer = recurrent_mixer(config)(context, f"{module}.linear_attn", number, norm)
        else:
            inputs = normed_inputs or config.hidden_size
            self.mixer = attention_mixer(config)(context, f"{module}.self_attn", number, ropes[kind], inputs, norm)
        names: tuple[str, ...] = ("post_attention",)
        if config.sandwich_norms:
            names = "pre_feedforward", "post_attention", "post_feedforward"
        mlp_norm, *self._output_norms = (Norm(context, f"{module}.{name}_layernorm") for name in names)
        self.mlp: _Sublayer
        if config.moe is not None and number in config.moe.layers:
            self.mlp = MixtureOfExperts(context, config.moe, f"{module}.mlp", number, mlp_norm)
        else:
            self.mlp = GatedMlp(context, f"{module}.mlp", config.intermediate_size, mlp_norm)
        self._connections = [StreamMixer(context, f"{module}.{name}_hc.") for name in ("attn", "ffn") if config.hyper]
        self._residual_scale = config.residual_scale
        self._group = context.group

    def __call__(self, x: Tensor, residual: Tensor | None, batch: ForwardBatch) -> tuple[Tensor, Tensor | None]:
        """Returns the MLP's output, which is not yet added, and the residual stream. May overwrite `residual`.

        With hyper-connections it takes and returns the streams, and no residual.
        """
        if self._connections:
            for number, connection in enumerate(self._connections):
                inputs, weights = connection.read(x)
                term, _ = self.mlp(inputs, None, batch) if number else self.mixer(inputs, None, batch)
                x = connection.write(x, weights, self._finish(term, number))
            return x, None
        term, residual = self.mixer(x, residual, batch)
        term, residual = self.mlp(self._finish(term, 0), residual, batch)
        return self._finish(term, 1), residual

    def run_idle(self, token_counts: GlobalTokenCounts) -> None:
        if isinstance(self.mlp, MixtureOfExperts):
            self.mlp.run_idle(token_counts)

    def _finish(self, term: Tensor, sublayer: int) -> Tensor:
        x = self._group.all_reduce(term)
        if self._output_norms:
            x = self._output_norms[sublayer](x)[0]
        return x if self._residual_scale == 1 else x.mul_(self._residual_scale)


class Decoder:
    """The model, or the part of it that one pipeline stage holds."""

    def __init__(self, context: BuildContext) -> None:
        config, parameters, rank_info = context.config, context.parameters, context.rank_info
        ropes, own = rope_tables(context), config.stage_layers(rank_info)
        self._own, self._aux_layers, self._hidden_size = own, context.aux_layers, config.hidden_size
        self._streams = config.streams
        self.embedding = Embedding(context) if rank_info.is_first_stage else None
        self._layers = [Layer(context, number, ropes) for number in own]
        self._norm = Norm(context, _NORM) if rank_info.is_last_stage else None
        has_streams = config.hyper is not None and rank_info.is_last_stage
        self._stream_head = StreamMixer(context, f"{STREAM_HEAD}hc_", only_reads=True) if has_streams else None
        self._head = LmHead(context, self.embedding) if rank_info.is_last_stage and context.has_head else None
        parameters.skipped.update(f"model.layers.{number}." for number in range(config.num_layers) if number not in own)
        outer = (EMBEDDING, self.embedding), (_NORM, self._norm), (HEAD, self._head)
        parameters.skipped.update(f"{module}." for module, built in outer if built is None)
        parameters.skipped.update([STREAM_HEAD] * (config.hyper is not None and not has_streams))

    def forward(self, batch: ForwardBatch, x: Tensor | None = None) -> Tensor:
        """Runs the layers, which write the KV cache. `x` is the output of the stage before, if there is one.

        Beside each hidden state lie the auxiliary hidden states, which are zeros until a stage has reached their layer.
        """
        if x is None:
            assert self.embedding is not None
            x = self.embedding(batch.tokens)
            x = x if self._streams == 1 else x.repeat(1, self._streams)
            carried = [torch.zeros_like(x) for _ in self._aux_layers]
        else:
            x, *carried = x.split_with_sizes([self._streams * self._hidden_size] * (1 + len(self._aux_layers)), dim=1)
        aux_states, residual = dict(zip(self._aux_layers, carried, strict=True)), None
        if self._own.start in aux_states:
            aux_states[self._own.start] = x.clone()
        for number, layer in zip(self._own, self._layers, strict=True):
            x, residual = layer(x, residual, batch)
            if number + 1 in aux_states:
                aux_states[number + 1] = summed(x, residual)
        x = x if self._stream_head is None else self._stream_head.read(x)[0]
        hidden = summed(x, residual) if self._norm is None else self._norm(x, residual)[0]
        if not self._aux_layers:
            return hidden
        return torch.cat([hidden, *(aux_states[number] for number in self._aux_layers)], dim=1)

    def commit(self, states: Mapping[int, Any], longest: int, rows: Tensor, draft_slots: Tensor) -> None:
        """Advances recurrent state over accepted drafts: runs of at most `longest` tokens in the same row."""
        for number, layer in zip(self._own, self._layers, strict=True):
            if isinstance(layer.mixer, RecurrentMixer):
                layer.mixer.commit(states[number], rows, draft_slots, longest)

    def run_idle(self, token_counts: GlobalTokenCounts) -> None:
        """Runs an idle batch: a step with no tokens of its own, in which other ranks need its experts."""
        for layer in self._layers:
            layer.run_idle(token_counts)

    def logits(self, hidden: Tensor, in_lockstep: bool = False) -> Tensor:
        """The logits or, for an embedding model, the hidden states themselves. `in_lockstep` is as for the head."""
        hidden = hidden[..., : self._hidden_size]
        return hidden if self._head is None else self._head(hidden, in_lockstep)

"""The layers of one pipeline stage."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from baton.layers.forward_batch import Batch, States
from baton.models.architecture import LayerKind
from baton.models.context import Blueprint
from baton.models.decoder.attention import SelfAttention
from baton.models.decoder.common import Norm, rope_table
from baton.models.decoder.embedding import EMBEDDING, HEAD, Embedding, Head
from baton.models.decoder.gated_delta_net import DeltaNet
from baton.models.decoder.mla import LatentAttention
from baton.models.decoder.mlp import GatedMlp, MixtureOfExperts
from baton.parallel.moe.base import Traffic

_NORM = "model.norm"

_Sublayer = Callable[[Tensor, Tensor | None, Batch], tuple[Tensor, Tensor | None]]


def rope_tables(blueprint: Blueprint) -> dict[LayerKind, Tensor]:
    config = blueprint.config
    return {
        kind: rope_table(rope, config.rotary_dim, blueprint.context_length).to(blueprint.parameters.device)
        for kind, rope in ((LayerKind.FULL, config.rope), (LayerKind.WINDOW, config.window_rope))
        if rope is not None and kind in config.layer_kinds
    }


class Block:
    """A layer. A draft head gives it no first norm, and opens it in its own way, with `inputs` channels."""

    def __init__(
        self,
        blueprint: Blueprint,
        number: int,
        ropes: Mapping[LayerKind, Tensor],
        inputs: int,
        norm: Norm | None = None,
    ) -> None:
        config, module = blueprint.config, f"model.layers.{number}"
        self.mixer = _mixer(blueprint, number, ropes, inputs, norm)
        names: tuple[str, ...] = ("post_attention",)
        if config.sandwich_norms:
            names = "pre_feedforward", "post_attention", "post_feedforward"
        mlp_norm, *self._output_norms = (Norm(blueprint, f"{module}.{name}_layernorm") for name in names)
        self.mlp: _Sublayer
        if config.moe is not None and number in config.moe.layers:
            self.mlp = MixtureOfExperts(blueprint, config.moe, f"{module}.mlp", mlp_norm)
        else:
            self.mlp = GatedMlp(blueprint, f"{module}.mlp", config.intermediate_size, mlp_norm)
        self._residual_scale = config.residual_scale
        self._group = blueprint.group

    def run(self, x: Tensor, residual: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        """May overwrite `residual`. Returns the last term, which is not yet added, and the stream."""
        term, residual = self.mixer(x, residual, batch)
        term, residual = self.mlp(self._finish(term, 0), residual, batch)
        assert residual is not None
        return self._finish(term, 1), residual

    def stand_by(self, traffic: Traffic) -> None:
        if isinstance(self.mlp, MixtureOfExperts):
            self.mlp.stand_by(traffic)

    def _finish(self, term: Tensor, sublayer: int) -> Tensor:
        x = self._group.sum(term)
        if self._output_norms:
            x = self._output_norms[sublayer](x)[0]
        return x if self._residual_scale == 1 else x.mul_(self._residual_scale)


class Layer(Block):
    def __init__(self, blueprint: Blueprint, number: int, ropes: Mapping[LayerKind, Tensor]) -> None:
        norm = Norm(blueprint, f"model.layers.{number}.input_layernorm")
        super().__init__(blueprint, number, ropes, blueprint.config.hidden_size, norm)

    __call__ = Block.run


def _mixer(
    blueprint: Blueprint, number: int, ropes: Mapping[LayerKind, Tensor], inputs: int, norm: Norm | None
) -> _Sublayer:
    config, kind, module = blueprint.config, blueprint.config.layer_kinds[number], f"model.layers.{number}"
    if kind is LayerKind.RECURRENT:
        assert config.delta is not None and norm is not None
        return DeltaNet(blueprint, config.delta, f"{module}.linear_attn", number, norm)
    if config.latent is not None:
        return LatentAttention(blueprint, config.latent, f"{module}.self_attn", number, ropes[kind], norm)
    return SelfAttention(blueprint, f"{module}.self_attn", number, ropes[kind], inputs, norm)


class Decoder:
    def __init__(self, blueprint: Blueprint) -> None:
        config, parameters, place = blueprint.config, blueprint.parameters, blueprint.place
        ropes, own = rope_tables(blueprint), place.layers(config.num_layers)
        self._own, self._taps, self._hidden_size = own, blueprint.taps, config.hidden_size
        self.embedding = Embedding(blueprint) if place.is_first_stage else None
        self._layers = [Layer(blueprint, number, ropes) for number in own]
        self._norm = Norm(blueprint, _NORM) if place.is_last_stage else None
        self._head = Head(blueprint, self.embedding) if place.is_last_stage and blueprint.has_head else None
        parameters.elsewhere += [f"model.layers.{number}." for number in range(config.num_layers) if number not in own]
        ends = (EMBEDDING, self.embedding), (_NORM, self._norm), (HEAD, self._head)
        parameters.elsewhere += [f"{module}.weight" for module, built in ends if built is None]

    def forward(self, batch: Batch, x: Tensor | None = None) -> Tensor:
        """Writes cache entries. Takes the hidden states of the stage before, if there is one, and gives its own.

        Beside each lies the residual stream at every tap, which is zeros until some stage has reached it.
        """
        if x is None:
            assert self.embedding is not None
            x = self.embedding(batch.tokens)
            carried = [torch.zeros_like(x) for _ in self._taps]
        else:
            x, *carried = x.split_with_sizes([self._hidden_size] * (1 + len(self._taps)), dim=1)
        tapped, residual = dict(zip(self._taps, carried, strict=True)), None
        if self._own.start in tapped:
            tapped[self._own.start] = x.clone()
        for number, layer in zip(self._own, self._layers, strict=True):
            x, residual = layer(x, residual, batch)
            if number + 1 in tapped:
                tapped[number + 1] = x + residual
        assert residual is not None
        hidden = x + residual if self._norm is None else self._norm(x, residual)[0]
        return torch.cat([hidden, *(tapped[tap] for tap in self._taps)], dim=1) if self._taps else hidden

    def commit(self, states: Mapping[int, States], longest: int, rows: Tensor, tape_slots: Tensor) -> None:
        """Moves recurrent state on over accepted drafts: runs of at most `longest` tokens in the same row."""
        for number, layer in zip(self._own, self._layers, strict=True):
            if isinstance(layer.mixer, DeltaNet):
                layer.mixer.commit(states[number], rows, tape_slots, longest)

    def stand_by(self, traffic: Traffic) -> None:
        """A step with no tokens of its own, in which other ranks need its experts."""
        for layer in self._layers:
            layer.stand_by(traffic)

    def logits(self, hidden: Tensor) -> Tensor:
        """Without a head, the hidden states themselves."""
        hidden = hidden[..., : self._hidden_size]
        return hidden if self._head is None else self._head(hidden)

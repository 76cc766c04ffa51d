"""The layers of one pipeline stage."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from baton.layers.batch import Batch
from baton.layers.rope import rope_table
from baton.models.architecture import LayerKind
from baton.models.base import Blueprint
from baton.models.decoder.attention import SelfAttention
from baton.models.decoder.delta_net import DeltaNet
from baton.models.decoder.feed_forward import GatedMlp, MixtureOfExperts
from baton.models.decoder.latent import LatentAttention
from baton.models.decoder.norm import Norm
from baton.models.decoder.vocabulary import EMBEDDING, HEAD, Embedding, Head
from baton.parallel.dispatch import Traffic

_NORM = "model.norm"


class Layer:
    def __init__(self, blueprint: Blueprint, number: int, ropes: Mapping[LayerKind, Tensor]) -> None:
        config, module = blueprint.config, f"model.layers.{number}"
        self._mixer = _mixer(blueprint, module, number, ropes)
        self.mlp: GatedMlp | MixtureOfExperts
        if config.moe is not None and number in config.moe.layers:
            self.mlp = MixtureOfExperts(blueprint, config.moe, f"{module}.mlp")
        else:
            self.mlp = GatedMlp(blueprint, f"{module}.mlp", config.intermediate_size)
        names: tuple[str, ...] = "input", "post_attention"
        if config.sandwich_norms:
            names = "input", "pre_feedforward", "post_attention", "post_feedforward"
        self._mixer_norm, self._mlp_norm, *self._output_norms = (
            Norm(blueprint, f"{module}.{name}_layernorm") for name in names
        )
        self._residual_scale = config.residual_scale
        self._group = blueprint.group

    def __call__(self, x: Tensor, residual: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        x, residual = self._mixer_norm(x, residual)
        x, residual = self._mlp_norm(self._finish(self._mixer(x, batch), 0), residual)
        term = self.mlp(x) if isinstance(self.mlp, GatedMlp) else self.mlp(x, batch.traffic)
        return self._finish(term, 1), residual

    def _finish(self, term: Tensor, sublayer: int) -> Tensor:
        x = self._group.sum(term)
        if self._output_norms:
            x = self._output_norms[sublayer](x)[0]
        return x if self._residual_scale == 1 else x.mul_(self._residual_scale)


def _mixer(
    blueprint: Blueprint, module: str, number: int, ropes: Mapping[LayerKind, Tensor]
) -> Callable[[Tensor, Batch], Tensor]:
    config, kind = blueprint.config, blueprint.config.layer_kinds[number]
    if kind is LayerKind.RECURRENT:
        assert config.delta is not None
        return DeltaNet(blueprint, config.delta, f"{module}.linear_attn", number)
    if config.latent is not None:
        return LatentAttention(blueprint, config.latent, f"{module}.self_attn", number, ropes[kind])
    return SelfAttention(blueprint, f"{module}.self_attn", number, ropes[kind])


class Decoder:
    def __init__(self, blueprint: Blueprint) -> None:
        config, parameters, place = blueprint.config, blueprint.parameters, blueprint.place
        ropes = {
            kind: rope_table(rope, config.rotary_dim, blueprint.context_length).to(parameters.device)
            for kind, rope in ((LayerKind.FULL, config.rope), (LayerKind.WINDOW, config.window_rope))
            if rope is not None and kind in config.layer_kinds
        }
        self._nothing = torch.empty((0, config.hidden_size), dtype=parameters.dtype, device=parameters.device)
        own = place.layers(config.num_layers)
        self._embedding = Embedding(blueprint) if place.is_first_stage else None
        self._layers = [Layer(blueprint, number, ropes) for number in own]
        self._norm = Norm(blueprint, _NORM) if place.is_last_stage else None
        self._head = Head(blueprint, self._embedding) if place.is_last_stage and blueprint.has_head else None
        parameters.elsewhere += [f"model.layers.{number}." for number in range(config.num_layers) if number not in own]
        ends = (EMBEDDING, self._embedding), (_NORM, self._norm), (HEAD, self._head)
        parameters.elsewhere += [f"{module}.weight" for module, built in ends if built is None]

    def forward(self, batch: Batch, x: Tensor | None = None) -> Tensor:
        """Writes cache entries. Takes the hidden states of the stage before, if there is one, and gives its own."""
        if x is None:
            assert self._embedding is not None
            x = self._embedding(batch.tokens)
        residual = None
        for layer in self._layers:
            x, residual = layer(x, residual, batch)
        assert residual is not None
        return x + residual if self._norm is None else self._norm(x, residual)[0]

    def stand_by(self, traffic: Traffic) -> None:
        """A step with no tokens of its own, in which other ranks need its experts."""
        for layer in self._layers:
            if isinstance(layer.mlp, MixtureOfExperts):
                layer.mlp.routed(self._nothing, traffic)

    def logits(self, hidden: Tensor) -> Tensor:
        """Without a head, the hidden states themselves."""
        return hidden if self._head is None else self._head(hidden)

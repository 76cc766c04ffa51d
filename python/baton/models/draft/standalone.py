"""A small model of its own as a draft."""

from dataclasses import replace

from torch import Tensor

from baton.layers.batch import Batch
from baton.models.base import Blueprint
from baton.models.decoder.model import Decoder
from baton.models.draft.vocabulary import fitted, within
from baton.parallel.dispatch import Traffic


class Standalone:
    def __init__(self, blueprint: Blueprint, target_vocab_size: int) -> None:
        self._model = Decoder(blueprint)
        self._own_size, self._target_size = blueprint.config.vocab_size, target_vocab_size

    def features_of(self, hidden: Tensor) -> None:
        return None

    def forward(self, batch: Batch, features: Tensor | None) -> Tensor:
        if self._own_size < self._target_size:
            batch = replace(batch, tokens=within(batch.tokens, self._own_size))
        return self._model.forward(batch)

    def logits(self, features: Tensor) -> Tensor:
        return fitted(self._model.logits(features), self._target_size)

    def stand_by(self, traffic: Traffic) -> None:
        """Each attention group has all of its experts, so no other rank needs this one."""

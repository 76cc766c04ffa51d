"""Drafts that read the target's hidden state at a position, and the token after it.

They differ in how they join the two, and in where a last norm stands, if anywhere.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from baton.layers.batch import Batch
from baton.models.base import Blueprint
from baton.models.decoder.model import Block, Layer, rope_tables
from baton.models.decoder.norm import Norm
from baton.models.draft.base import DraftConfig
from baton.models.draft.vocabulary import Ends
from baton.models.parameters import Projection, rows_of
from baton.parallel.dispatch import Traffic

_FC, _NORM, _FIRST = "model.fc", "model.norm", "model.layers.0"


class _Head(ABC):
    def __init__(self, blueprint: Blueprint, ends: Ends, attention_inputs: int) -> None:
        ropes = rope_tables(blueprint)
        self._first = Block(blueprint, 0, ropes, attention_inputs)
        self._others = [Layer(blueprint, number, ropes) for number in range(1, blueprint.config.num_layers)]
        self._ends = ends

    @abstractmethod
    def _join(self, embedded: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """What the first attention takes, and the start of the residual stream, which is then written to."""

    def _close(self, term: Tensor, residual: Tensor) -> Tensor:
        return term + residual

    def features_of(self, hidden: Tensor) -> Tensor:
        return hidden

    def forward(self, batch: Batch, features: Tensor | None) -> Tensor:
        assert features is not None
        x, residual = self._first.run(*self._join(self._ends.embed(batch.tokens), features), batch)
        for layer in self._others:
            x, residual = layer(x, residual, batch)
        return self._close(x, residual)

    def logits(self, features: Tensor) -> Tensor:
        return self._ends.project(features)

    def stand_by(self, traffic: Traffic) -> None:
        for block in (self._first, *self._others):
            block.stand_by(traffic)


def _fc(blueprint: Blueprint, inputs: int) -> Projection:
    """Every rank has all of it, which is cheaper than a collective."""
    parameters, rows = blueprint.parameters, rows_of(_FC, blueprint.config.hidden_size)
    return parameters.linear(inputs, [rows], bias=f"{_FC}.bias" in parameters.stored, quantizable=False)


class Eagle(_Head):
    """It predicts the target's next hidden state, already normalised, and has no norm at either end."""

    def __init__(self, blueprint: Blueprint, ends: Ends) -> None:
        super().__init__(blueprint, ends, blueprint.config.hidden_size)
        self._fc = _fc(blueprint, 2 * blueprint.config.hidden_size)

    def _join(self, embedded: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        x = self._fc(torch.cat((embedded, features), dim=1))
        return x, x


class Eagle3(_Head):
    """Only its attention sees the token. What it feeds back is not normalised."""

    def __init__(self, blueprint: Blueprint, ends: Ends, draft: DraftConfig, target_hidden_size: int) -> None:
        super().__init__(blueprint, ends, 2 * blueprint.config.hidden_size)
        self._fc = _fc(blueprint, len(draft.taps) * target_hidden_size)
        self._token_norm = Norm(blueprint, f"{_FIRST}.input_layernorm")
        self._feature_norm = Norm(blueprint, f"{_FIRST}.hidden_norm")
        self._norm = Norm(blueprint, _NORM)
        self._taps_start = target_hidden_size
        self._normed_residual = draft.normed_residual

    def features_of(self, hidden: Tensor) -> Tensor:
        return self._fc(hidden[:, self._taps_start :])

    def _join(self, embedded: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        normed = self._feature_norm(features)[0]
        x = torch.cat((self._token_norm(embedded)[0], normed), dim=1)
        return x, normed if self._normed_residual else features.clone()

    def logits(self, features: Tensor) -> Tensor:
        return super().logits(self._norm(features)[0])


class NextN(_Head):
    """A multi-token-prediction layer. It takes hidden states after the last norm, the target's and then its own."""

    def __init__(self, blueprint: Blueprint, ends: Ends) -> None:
        super().__init__(blueprint, ends, blueprint.config.hidden_size)
        self._fc = _fc(blueprint, 2 * blueprint.config.hidden_size)
        self._token_norm = Norm(blueprint, "model.enorm")
        self._feature_norm = Norm(blueprint, "model.hnorm")
        self._input_norm = Norm(blueprint, f"{_FIRST}.input_layernorm")
        self._norm = Norm(blueprint, _NORM)

    def _join(self, embedded: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        joined = torch.cat((self._token_norm(embedded)[0], self._feature_norm(features)[0]), dim=1)
        return self._input_norm(self._fc(joined))

    def _close(self, term: Tensor, residual: Tensor) -> Tensor:
        return self._norm(term, residual)[0]

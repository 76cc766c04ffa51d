"""The draft models: EAGLE, EAGLE3, an MTP layer (NextN) and a standalone model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from baton.layers.forward_batch import ForwardBatch
from baton.layers.linear import LinearLayer
from baton.models.config import ModelConfig
from baton.models.context import BuildContext
from baton.models.decoder.common import Norm
from baton.models.decoder.hyper_connections import StreamMixer
from baton.models.decoder.model import STREAM_HEAD, Decoder, Layer, rope_tables, summed
from baton.models.draft.base import DraftConfig
from baton.models.parameters import shard_of
from baton.parallel.moe.base import GlobalTokenCounts

_FC, _NORM, _FIRST = "model.fc", "model.norm", "model.layers.0"


@dataclass(frozen=True)
class DraftVocabulary:
    """A draft head's embedding and LM head, over the target's vocabulary. Either may be the target's own."""

    embed: Callable[[Tensor], Tensor]
    project: Callable[[Tensor], Tensor]


def clamp_tokens(tokens: Tensor, size: int) -> Tensor:
    """Clamps tokens to the draft's vocabulary, which may have less padding than the target's."""
    return tokens.clamp(max=size - 1)


def resize_logits(logits: Tensor, size: int) -> Tensor:
    """Cuts logits to `size`, or pads them with -inf."""
    return logits if logits.shape[1] == size else pad(logits, (0, size - logits.shape[1]), value=-math.inf)


class _DraftHead(ABC):
    """A draft head: layers that take a token's embedding together with the target's hidden state."""

    def __init__(self, context: BuildContext, vocabulary: DraftVocabulary, attention_inputs: int | None) -> None:
        ropes = rope_tables(context)
        self._first = Layer(context, 0, ropes, attention_inputs)
        self._others = [Layer(context, number, ropes) for number in range(1, context.config.num_layers)]
        self._vocabulary = vocabulary

    @abstractmethod
    def _join(self, embedded: Tensor, features: Tensor) -> tuple[Tensor, Tensor | None]:
        """What the first attention takes, and the start of the residual stream, which is then written to."""

    def _close(self, term: Tensor, residual: Tensor | None) -> Tensor:
        return summed(term, residual)

    def features_of(self, hidden: Tensor) -> Tensor:
        return hidden

    def forward(self, batch: ForwardBatch, features: Tensor | None) -> Tensor:
        assert features is not None
        x, residual = self._first(*self._join(self._vocabulary.embed(batch.tokens), features), batch)
        for layer in self._others:
            x, residual = layer(x, residual, batch)
        return self._close(x, residual)

    def logits(self, features: Tensor) -> Tensor:
        return self._vocabulary.project(features)

    def run_idle(self, token_counts: GlobalTokenCounts) -> None:
        for layer in (self._first, *self._others):
            layer.run_idle(token_counts)


def input_projection(context: BuildContext, inputs: int) -> LinearLayer:
    """The head's input projection. Every rank has all of it, which is cheaper than a collective."""
    parameters, rows = context.parameters, shard_of(_FC, context.config.hidden_size)
    return parameters.linear(inputs, [rows], bias=f"{_FC}.bias" in parameters.stored, quantizable=False)


def auxiliary_states(hidden: Tensor, target: ModelConfig) -> Tensor:
    """The auxiliary hidden states in the target's output. Of several residual streams it takes the mean."""
    aux, shape = hidden[:, target.hidden_size :], (-1, target.streams, target.hidden_size)
    return aux if target.streams == 1 else torch.unflatten(aux, 1, shape).mean(2).flatten(1)


class Eagle(_DraftHead):
    """An EAGLE head. It predicts the target's next hidden state, already normalised, so it has no outer norms."""

    def __init__(self, context: BuildContext, vocabulary: DraftVocabulary) -> None:
        super().__init__(context, vocabulary, context.config.hidden_size)
        self._fc = input_projection(context, 2 * context.config.hidden_size)

    def _join(self, embedded: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        x = self._fc(torch.cat((embedded, features), dim=1))
        return x, x


class Eagle3(_DraftHead):
    """An EAGLE3 head. Only its attention sees the token, and what it feeds back is not normalised."""

    def __init__(
        self, context: BuildContext, vocabulary: DraftVocabulary, draft: DraftConfig, target: ModelConfig
    ) -> None:
        super().__init__(context, vocabulary, 2 * context.config.hidden_size)
        self._fc = input_projection(context, len(draft.aux_layers) * target.hidden_size)
        self._token_norm = Norm(context, f"{_FIRST}.input_layernorm")
        self._feature_norm = Norm(context, f"{_FIRST}.hidden_norm")
        self._norm = Norm(context, _NORM)
        self._target = target
        self._normed_residual = draft.normed_residual

    def features_of(self, hidden: Tensor) -> Tensor:
        return self._fc(auxiliary_states(hidden, self._target))

    def _join(self, embedded: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        normed = self._feature_norm(features)[0]
        x = torch.cat((self._token_norm(embedded)[0], normed), dim=1)
        return x, normed if self._normed_residual else features.clone()

    def logits(self, features: Tensor) -> Tensor:
        return super().logits(self._norm(features)[0])


class NextN(_DraftHead):
    """An MTP (multi-token prediction) layer. It takes normalised hidden states, the target's and then its own."""

    def __init__(self, context: BuildContext, vocabulary: DraftVocabulary) -> None:
        super().__init__(context, vocabulary, context.config.hidden_size)
        self._fc = input_projection(context, 2 * context.config.hidden_size)
        self._token_norm = Norm(context, "model.enorm")
        self._feature_norm = Norm(context, "model.hnorm")
        self._input_norm = Norm(context, f"{_FIRST}.input_layernorm")
        self._norm = Norm(context, _NORM)

    def _join(self, embedded: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        joined = torch.cat((self._token_norm(embedded)[0], self._feature_norm(features)[0]), dim=1)
        return self._input_norm(self._fc(joined))

    def _close(self, term: Tensor, residual: Tensor | None) -> Tensor:
        return self._norm(term, residual)[0]


class HyperNextN(_DraftHead):
    """The MTP layer of a model with hyper-connections. It takes residual streams, the target's and then its own."""

    def __init__(self, context: BuildContext, vocabulary: DraftVocabulary) -> None:
        super().__init__(context, vocabulary, None)
        self._width = width = context.config.hidden_size
        self._token_fc, self._feature_fc = (
            context.parameters.linear(width, [shard_of(f"model.{part}_proj", width)], quantizable=False)
            for part in "eh"
        )
        self._token_norm, self._feature_norm = (Norm(context, f"model.{part}norm") for part in "eh")
        self._stream_head = StreamMixer(context, f"{STREAM_HEAD}hc_", only_reads=True)
        self._norm = Norm(context, _NORM)

    def features_of(self, hidden: Tensor) -> Tensor:
        return hidden[:, self._width :]

    def _join(self, embedded: Tensor, features: Tensor) -> tuple[Tensor, None]:
        streams = self._feature_fc(self._feature_norm(features.reshape(-1, self._width))[0])
        token = self._token_fc(self._token_norm(embedded)[0])
        return (streams.view(len(token), -1, self._width) + token[:, None]).flatten(1), None

    def logits(self, features: Tensor) -> Tensor:
        return super().logits(self._norm(self._stream_head.read(features)[0])[0])


class Standalone:
    """A small model of its own as a draft. It reads no hidden state of the target."""

    def __init__(self, context: BuildContext, target_vocab_size: int) -> None:
        self._model = Decoder(context)
        self._own_size, self._target_size = context.config.vocab_size, target_vocab_size

    def features_of(self, hidden: Tensor) -> None:
        return None

    def forward(self, batch: ForwardBatch, features: Tensor | None) -> Tensor:
        if self._own_size < self._target_size:
            batch = replace(batch, tokens=clamp_tokens(batch.tokens, self._own_size))
        return self._model.forward(batch)

    def logits(self, features: Tensor) -> Tensor:
        return resize_logits(self._model.logits(features), self._target_size)

    def run_idle(self, token_counts: GlobalTokenCounts) -> None:
        """Each attention group has all of its experts, so no other rank needs this one."""

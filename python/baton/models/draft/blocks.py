"""The block drafts: DFlash, and the heads that DSpark adds to it."""

from collections.abc import Callable

import torch
from torch import Tensor

from baton.layers.forward_batch import ForwardBatch
from baton.layers.linear import LinearLayer
from baton.models.config import ModelConfig
from baton.models.context import BuildContext
from baton.models.decoder.attention import GqaAttention
from baton.models.decoder.common import Norm
from baton.models.decoder.compressed_attention import CompressedAttention
from baton.models.decoder.hyper_connections import StreamMixer
from baton.models.decoder.model import STREAM_HEAD, Layer, rope_tables
from baton.models.draft.base import DraftConfig, MarkovConfig
from baton.models.draft.models import DraftVocabulary, auxiliary_states, clamp_tokens, input_projection, resize_logits
from baton.models.parameters import shard_of
from baton.parallel.moe.base import GlobalTokenCounts


class BlockDraft:
    """A DFlash draft, whose layers fill in a block of mask tokens in one pass.

    Earlier tokens do not run through them: each layer projects their keys and values from the target's hidden states.
    """

    def __init__(
        self, context: BuildContext, vocabulary: DraftVocabulary, draft: DraftConfig, target: ModelConfig
    ) -> None:
        ropes = rope_tables(context)
        self._layers = [Layer(context, number, ropes) for number in range(context.config.num_layers)]
        self._fc = input_projection(context, len(draft.aux_layers) * target.hidden_size)
        self._feature_norm, self._norm = Norm(context, "model.hidden_norm"), Norm(context, "model.norm")
        self._vocabulary, self._target = vocabulary, target
        self.markov = None if draft.markov is None else MarkovHead(context, draft.markov)

    def features_of(self, hidden: Tensor) -> Tensor:
        return self._feature_norm(self._fc(auxiliary_states(hidden, self._target)))[0]

    def forward(self, batch: ForwardBatch, features: Tensor | None) -> Tensor:
        """Runs whole blocks, or with `features` only writes those tokens' cache entries."""
        if features is not None:
            for layer in self._layers:
                assert isinstance(layer.mixer, GqaAttention | CompressedAttention)
                layer.mixer.write_cache(features, batch)
            return features
        x, residual = self._open(self._vocabulary.embed(batch.tokens)), None
        for layer in self._layers:
            x, residual = layer(x, residual, batch)
        return self._close(x, residual)

    def logits(self, features: Tensor) -> Tensor:
        return self._vocabulary.project(features)

    def run_idle(self, token_counts: GlobalTokenCounts) -> None:
        for layer in self._layers:
            layer.run_idle(token_counts)

    def _open(self, embedded: Tensor) -> Tensor:
        return embedded

    def _close(self, term: Tensor, residual: Tensor | None) -> Tensor:
        return self._norm(term, residual)[0]


class HyperBlockDraft(BlockDraft):
    """A block draft with hyper-connections. Its confidence head reads the mixed streams before their norm."""

    def __init__(
        self, context: BuildContext, vocabulary: DraftVocabulary, draft: DraftConfig, target: ModelConfig
    ) -> None:
        super().__init__(context, vocabulary, draft, target)
        self._stream_head = StreamMixer(context, f"{STREAM_HEAD}hc_", only_reads=True)

    def logits(self, features: Tensor) -> Tensor:
        return super().logits(self._norm(features.contiguous())[0])

    def _open(self, embedded: Tensor) -> Tensor:
        return embedded.repeat(1, self._target.streams)

    def _close(self, term: Tensor, residual: Tensor | None) -> Tensor:
        return self._stream_head.read(term)[0]


class MarkovHead:
    """DSpark's heads. One adds to each draft's logits what the token before it implies, and one judges the draft."""

    def __init__(self, context: BuildContext, markov: MarkovConfig) -> None:
        parameters, rank, hidden = context.parameters, markov.rank, context.config.hidden_size

        def linear(module: str, inputs: int, outputs: int) -> LinearLayer:
            bias = f"{module}.bias" in parameters.stored
            return parameters.linear(inputs, [shard_of(module, outputs)], bias=bias, quantizable=False)

        self._markov, size = markov, context.config.vocab_size
        self._table = parameters.tensor("markov_head.markov_w1.weight", size, rank)
        self._project = linear("markov_head.markov_w2", rank, size)
        self._gate = linear("markov_head.gate_proj", hidden + rank, rank) if markov.kind == "gated" else None
        self._joint = linear("markov_head.joint_proj", hidden + 2 * rank, 3 * rank) if markov.kind == "rnn" else None
        inputs = hidden + rank * markov.confidence_reads_token
        self._confidence = linear("confidence_head.proj", inputs, 1) if markov.has_confidence else None

    def draft(
        self, hidden: Tensor, logits: Tensor, token: Tensor, sample: Callable[[Tensor, int], Tensor]
    ) -> tuple[Tensor, Tensor | None]:
        """Takes hidden states and logits as [rows, drafts, ...], each row's newest token, and a sampler by depth.

        Returns the drafts, and the chance that each is accepted if those before it are.
        """
        state, drafts, before = hidden.new_zeros((len(token), self._markov.rank)), [], []
        for depth, own in enumerate(hidden.unbind(1)):
            before.append(latent := self._table.index_select(0, clamp_tokens(token, len(self._table))))
            if self._gate is not None:
                latent = latent * self._gate(torch.cat((own, latent), dim=1)).sigmoid()
            elif self._joint is not None:
                gate, candidate, output = self._joint(torch.cat((state, latent, own), dim=1)).chunk(3, dim=1)
                state, latent = torch.lerp(candidate.tanh(), state, gate.sigmoid()), output.tanh()
            bias = resize_logits(self._project(latent), logits.shape[2])
            drafts.append(token := sample(logits[:, depth] + bias, depth))
        if self._confidence is None:
            return torch.stack(drafts, dim=1), None
        inputs = (
            torch.cat((hidden, torch.stack(before, dim=1)), dim=2) if self._markov.confidence_reads_token else hidden
        )
        return torch.stack(drafts, dim=1), self._confidence(inputs.flatten(0, 1)).view(len(token), -1).float().sigmoid()

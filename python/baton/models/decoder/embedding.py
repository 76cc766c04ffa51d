"""The embedding and the LM head, both sharded by vocabulary."""

import torch
from torch import Tensor
from torch.nn.functional import embedding

from baton.core.arithmetic import cdiv
from baton.models.context import BuildContext
from baton.models.decoder.common import fused_linear
from baton.models.parameters import shard_of

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


def _vocab_shard(context: BuildContext) -> tuple[range, int]:
    """This rank's token ids, and by how many the last two shards overlap so that all are of one size."""
    shard, total = context.shard, context.config.vocab_size
    each = cdiv(total, shard.count)
    start = min(shard.index * each, total - each)
    return range(start, start + each), each * shard.count - total


class Embedding:
    """The vocabulary-parallel token embedding."""

    def __init__(self, context: BuildContext) -> None:
        config, parameters = context.config, context.parameters
        self._held, _ = _vocab_shard(context)
        self._first_own = context.shard.index * len(self._held)
        self.weight = parameters.tensor(
            f"{EMBEDDING}.weight", config.vocab_size, config.hidden_size, taken=[self._held]
        )
        # Gemma was trained with the scale rounded to its 16-bit type.
        self._scale = torch.tensor(config.embedding_scale, dtype=parameters.dtype).item()
        self._group = context.group

    def __call__(self, tokens: Tensor) -> Tensor:
        x = self.unscaled(tokens)
        return x if self._scale == 1 else x.mul_(self._scale)

    def unscaled(self, tokens: Tensor) -> Tensor:
        if self._group.size == 1:
            return embedding(tokens, self.weight)
        is_own = (tokens >= self._first_own) & (tokens < self._held.stop)
        # The row that stands in for other ranks' tokens may not be finite, and a factor of zero would keep that.
        rows = embedding((tokens - self._held.start) * is_own, self.weight).where(is_own[:, None], 0)
        return self._group.all_reduce(rows)


class LmHead:
    """The vocabulary-parallel LM head, which turns hidden states into logits."""

    def __init__(self, context: BuildContext, tied_to: Embedding | None) -> None:
        config, parameters = context.config, context.parameters
        held, self._overlap = _vocab_shard(context)
        # A head that the checkpoint stores is the one that it was trained with, whatever the flag says.
        if config.tie_word_embeddings and f"{HEAD}.weight" not in parameters.stored:
            linear = parameters.linear_over((tied_to or Embedding(context)).weight)
        else:
            rows = shard_of(HEAD, config.vocab_size, taken=held)
            linear = parameters.linear(config.hidden_size, [rows], quantizable=False)
        self._project = fused_linear(context, linear)
        self._scale = config.logit_scale
        self._group = context.group

    def __call__(self, hidden: Tensor) -> Tensor:
        logits, _ = self._project(hidden)
        if self._group.size > 1:
            *others, last = self._group.gather(logits)
            logits = torch.cat([*others, last[:, self._overlap :]], dim=1)
        return logits if self._scale == 1 else logits.mul_(self._scale)

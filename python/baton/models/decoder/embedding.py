"""The embedding and the LM head, both sharded by vocabulary."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from baton.core.arithmetic import cdiv
from baton.layers.linear import Linear
from baton.models.context import BuildContext
from baton.models.decoder.common import fused_linear
from baton.models.parameters import shard_of
from baton.parallel.topology import Shard

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
# A token's logits cross the network once, which is assumed to be at most so many times slower than reading a weight.
_NETWORK_SLOWDOWN = 64


def _vocab_shard(shard: Shard, total: int) -> tuple[range, int]:
    """A shard's token ids, and by how many the last two shards overlap so that all are of one size."""
    each = cdiv(total, shard.count)
    start = min(shard.index * each, total - each)
    return range(start, start + each), each * shard.count - total


def _joined(shards: Tensor, overlap: int) -> Tensor:
    *others, last = shards
    return torch.cat([*others, last[:, overlap:]], dim=1)


class Embedding:
    """The vocabulary-parallel token embedding."""

    def __init__(self, context: BuildContext) -> None:
        config, parameters = context.config, context.parameters
        self._held, _ = _vocab_shard(context.shard, config.vocab_size)
        self._first_own = context.shard.index * len(self._held)
        self.weight = parameters.embedding(config.hidden_size, shard_of(EMBEDDING, config.vocab_size, taken=self._held))
        self._embed = parameters.unquantized.embed
        # Gemma was trained with the scale rounded to its 16-bit type.
        self._scale = torch.tensor(config.embedding_scale, dtype=parameters.dtype).item()
        self._group = context.group

    def __call__(self, tokens: Tensor) -> Tensor:
        x = self.unscaled(tokens)
        return x if self._scale == 1 else x.mul_(self._scale)

    def unscaled(self, tokens: Tensor) -> Tensor:
        if self._group.size == 1:
            return self._embed(tokens, self.weight)
        is_own = (tokens >= self._first_own) & (tokens < self._held.stop)
        # The row that stands in for other ranks' tokens may not be finite, and a factor of zero would keep that.
        rows = self._embed((tokens - self._held.start) * is_own, self.weight).where(is_own[:, None], 0)
        return self._group.all_reduce(rows)


class LmHead:
    """The vocabulary-parallel LM head, which turns hidden states into logits."""

    def __init__(self, context: BuildContext, tied_to: Embedding | None) -> None:
        config, parameters = context.config, context.parameters
        held, self._overlap = _vocab_shard(context.shard, config.vocab_size)
        # A head that the checkpoint stores is the one that it was trained with, whatever the flag says.
        if config.tie_word_embeddings and f"{HEAD}.weight" not in parameters.stored:
            layer = parameters.linear_over((tied_to or Embedding(context)).weight)
        else:
            rows = shard_of(HEAD, config.vocab_size, taken=held)
            layer = parameters.linear(config.hidden_size, [rows], quantizable=False)
        self._project = fused_linear(context, layer)
        self._scale = config.logit_scale
        self._group, self._dp_group = context.group, context.head_dp_group

    def __call__(self, hidden: Tensor, in_lockstep: bool = False) -> Tensor:
        """It runs `in_lockstep` if every attention group makes the same call, with as many tokens."""
        logits = self._split_among_groups(hidden) if in_lockstep and self._splits(hidden) else self._project(hidden)[0]
        if self._group.size > 1:
            logits = _joined(self._group.all_gather(logits), self._overlap)
        return logits if self._scale == 1 else logits.mul_(self._scale)

    def _splits(self, hidden: Tensor) -> bool:
        """Whether the weight can be sliced, and sending the logits costs less than reading all of it."""
        layer, (tokens, width) = self._project.linear, hidden.shape
        is_plain = isinstance(layer, Linear) and layer.weight.untyped_storage().nbytes() > 0  # a CPU may have packed it
        return self._dp_group.size > 1 and is_plain and tokens * _NETWORK_SLOWDOWN <= width

    def _split_among_groups(self, hidden: Tensor) -> Tensor:
        """Multiplies all groups' tokens by a slice of this rank's weight, and exchanges the logits."""
        group, weight = self._dp_group, self._project.linear.weight
        rows, overlap = _vocab_shard(Shard(group.rank, group.size), len(weight))
        return _joined(group.all_to_all(linear(group.all_gather(hidden), weight[rows.start : rows.stop])), overlap)

"""The interface and the config of a draft model."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path
from typing import Literal, Protocol

from torch import Tensor

from baton.layers.forward_batch import ForwardBatch
from baton.models.architecture import ModelConfig
from baton.parallel.moe.base import GlobalTokenCounts


class DraftKind(Enum):
    """The architecture of a draft model."""

    EAGLE = auto()
    EAGLE3 = auto()
    NEXTN = auto()  # a multi-token-prediction layer
    DFLASH = auto()  # it drafts a block in one pass
    DSPARK = auto()  # likewise, and then corrects each token by the one before it
    STANDALONE = auto()


@dataclass(frozen=True)
class MarkovConfig:
    """The settings of DSpark's Markov head and confidence head."""

    rank: int
    kind: Literal["vanilla", "gated", "rnn"]
    has_confidence: bool
    confidence_reads_token: bool


@dataclass(frozen=True)
class DraftConfig:
    """A draft model's kind, layers and folder."""

    kind: DraftKind
    config: ModelConfig  # of its own layers, which are numbered from 0 and are never recurrent
    folder: Path  # where its weights are
    aux_layers: tuple[int, ...] = ()  # the target's layers whose inputs it reads, in place of the last hidden state
    head_vocab_size: int | None = None  # the tokens that an EAGLE3 head chooses among, if not all
    normed_residual: bool = False  # an EAGLE3 head's residual stream starts from its normalised features
    markov: MarkovConfig | None = None
    # A block begins with the newest token. With 1, each position gives the token after it, and with 0 its own.
    logit_shift: int = 0

    @property
    def reads_hidden(self) -> bool:
        """Whether its cache entry at a position comes from the target's hidden state there."""
        return self.kind is not DraftKind.STANDALONE

    @property
    def reads_next_token(self) -> bool:
        return self.reads_hidden and self.config.blocks is None

    @property
    def shares_experts(self) -> bool:
        """Whether it has experts like the target's, which are then spread over the ranks as those are."""
        return self.config.moe is not None and self.kind is not DraftKind.STANDALONE

    def for_drafts(self, count: int) -> "DraftConfig":
        """Sizes its block, if it has one."""
        blocks = self.config.blocks and replace(self.config.blocks, size=count + 1 - self.logit_shift)
        return replace(self, config=replace(self.config, blocks=blocks))


class Draft(Protocol):
    """A draft model, as the executor runs it."""

    def features_of(self, hidden: Tensor) -> Tensor | None:
        """What `forward` takes, from what the target's `forward` gave. None if it reads no hidden state."""

    def forward(self, batch: ForwardBatch, features: Tensor | None) -> Tensor:
        """Writes cache entries. Returns [tokens, hidden_size], which `logits` and the next `forward` both take."""

    def logits(self, features: Tensor) -> Tensor:
        """Logits over the target's vocabulary, with -inf for the tokens that it never drafts."""

    def run_idle(self, token_counts: GlobalTokenCounts) -> None:
        """Runs an idle batch: a pass with no tokens of its own, in which other ranks need its experts."""

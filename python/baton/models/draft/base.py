"""What the executor needs of a draft."""

from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Protocol

from torch import Tensor

from baton.layers.forward_batch import ForwardBatch
from baton.models.architecture import ModelConfig
from baton.parallel.moe.base import GlobalTokenCounts


class DraftKind(Enum):
    EAGLE = auto()
    EAGLE3 = auto()
    NEXTN = auto()  # a multi-token-prediction layer
    STANDALONE = auto()


@dataclass(frozen=True)
class DraftConfig:
    kind: DraftKind
    config: ModelConfig  # of its own layers, which are numbered from 0 and are never recurrent
    folder: Path  # where its weights are
    aux_layers: tuple[int, ...] = ()  # the target's layers whose inputs it reads, in place of the last hidden state
    head_vocab_size: int | None = None  # the tokens that an EAGLE3 head chooses among, if not all
    normed_residual: bool = False  # an EAGLE3 head's residual stream starts from its normalised features

    @property
    def reads_hidden(self) -> bool:
        """If so, its entry at a position comes from the target's hidden state there and the token after it."""
        return self.kind is not DraftKind.STANDALONE


class Draft(Protocol):
    def features_of(self, hidden: Tensor) -> Tensor | None:
        """What `forward` takes, from what the target's `forward` gave. None if it reads no hidden state."""

    def forward(self, batch: ForwardBatch, features: Tensor | None) -> Tensor:
        """Writes cache entries. Returns [tokens, hidden_size], which `logits` and the next `forward` both take."""

    def logits(self, features: Tensor) -> Tensor:
        """Over the target's vocabulary, with -inf for the tokens that it never drafts."""

    def run_idle(self, token_counts: GlobalTokenCounts) -> None:
        """A pass with no tokens of its own, in which other ranks need its experts."""

"""What the executor needs of a model."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from baton.core.layout import CacheGroup
from baton.layers.attention.base import AttentionShape
from baton.layers.batch import Batch
from baton.models.config import ModelConfig
from baton.models.parameters import Parameters
from baton_kernel import Kernels


@dataclass(frozen=True)
class Blueprint:
    """All that a family builds its model from."""

    config: ModelConfig
    parameters: Parameters
    kernels: Kernels
    context_length: int


class Model(Protocol):
    @property
    def cache_groups(self) -> tuple[CacheGroup, ...]: ...

    @property
    def attention_shape(self) -> AttentionShape: ...

    def forward(self, batch: Batch) -> Tensor:
        """Writes the batch's cache entries, and returns a hidden state for each token."""

    def logits(self, hidden: Tensor) -> Tensor: ...

"""The input of a forward pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from baton.layers.attention.base import Attend


@dataclass(frozen=True)
class GroupBatch:
    """How this step uses one cache group."""

    fields: Mapping[str, Sequence[tuple[Tensor, ...]]]  # for each field and layer, a view of each part
    slots: Tensor  # for each token, block * page_size + offset
    attend: Attend


@dataclass(frozen=True)
class Batch:
    """The tokens of every span, laid end to end."""

    tokens: Tensor
    positions: Tensor
    groups: Sequence[GroupBatch]

"""The input of a forward pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from baton.layers.attention.base import Attend
from baton.parallel.moe.base import GlobalTokenCounts


@dataclass(frozen=True)
class Pages:
    """An attention layer's views of the paged KV cache."""

    table: int  # the number of its block table
    fields: Mapping[str, tuple[Tensor, ...]]  # by name, each field's parts as [blocks, heads, page_size, dim]


@dataclass(frozen=True)
class RecurrentMetadata:
    """A group of a step's sequences, in the form that recurrent kernels take."""

    tokens: slice
    rows: Tensor
    starts: Tensor | None = None  # where each begins among these tokens; None if each has one
    longest: int = 1
    draft_slots: Tensor | None = None  # if set, a token in the same row as the one before it is a draft


@dataclass(frozen=True)
class ForwardBatch:
    """The input of a forward pass: the tokens of every span laid end to end, and each layer's cache."""

    tokens: Tensor
    positions: Tensor
    pages: Mapping[int, Pages]  # by layer
    slots: Sequence[Tensor]  # for each table and token, block * page_size + offset
    attends: Sequence[Attend]  # for each table
    states: Mapping[int, Any]  # by recurrent layer, what its mixer has bound
    runs: Sequence[RecurrentMetadata]
    token_counts: GlobalTokenCounts

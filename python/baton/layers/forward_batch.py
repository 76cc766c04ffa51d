"""The input of a forward pass."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from baton.core.arithmetic import cdiv
from baton.layers.attention.base import Attend
from baton.parallel.moe.base import GlobalTokenCounts
from baton_kernel.paged_field import PagedField, Places
from baton_kernel.swap_in.reference import HotBuffer


@dataclass(frozen=True)
class Pages:
    """An attention layer's views of the paged KV cache."""

    table: int  # the number of its block table, if it has an attention back end
    fields: Mapping[str, tuple[Tensor, ...]]  # by name, each field's parts as [blocks, heads, page_size, dim]
    paged: Mapping[str, PagedField] = field(default_factory=dict)  # likewise, for kernels that look pages up themselves
    hot: Mapping[str, HotBuffer | None] = field(default_factory=dict)  # likewise, with HiSparse


@dataclass(frozen=True)
class RecurrentMetadata:
    """A group of a step's sequences, in the form that recurrent kernels take."""

    tokens: slice
    rows: Tensor
    starts: Tensor | None = None  # where each begins among these tokens; None if each has one
    longest: int = 1
    draft_slots: Tensor | None = None  # if set, a token in the same row as the one before it is a draft


@dataclass(frozen=True)
class StepMetadata:
    """A step's metadata for attention, recurrent layers and experts: its sequences, and the DP groups' sizes."""

    attends: Sequence[Attend]  # for each table
    runs: Sequence[RecurrentMetadata]
    token_counts: GlobalTokenCounts
    places: Places | None = None  # of its tokens
    longest: int | None = None  # a bound on its sequences' lengths, if no graph holds it
    shared: dict[str, Tensor] = field(default_factory=dict)  # what a layer leaves for later ones

    def reached(self, fields: Mapping[str, PagedField]) -> Mapping[str, PagedField]:
        """Cuts the fields' tables to this step's sequences, and with them the workspaces that kernels take."""
        if (longest := self.longest) is None:
            return fields
        return {name: f._replace(table=f.table[:, : cdiv(longest, f.page_size)]) for name, f in fields.items()}


# (StepMetadata, out, *inputs) -> a result, each with a row for each token. Unless `out` is None, filling and returning
# it saves a copy.
EagerCall = Callable[..., Tensor]
GraphBreak = Callable[..., None]  # (EagerCall, out, *inputs)


@dataclass(frozen=True)
class ForwardBatch:
    """The input of a forward pass: the tokens of every span laid end to end, and each layer's cache."""

    tokens: Tensor
    positions: Tensor
    pages: Mapping[int, Pages]  # by layer
    slots: Sequence[Tensor]  # for each table and token, block * page_size + offset
    states: Mapping[int, Any]  # by recurrent layer, what its mixer has bound
    step: StepMetadata  # in a piecewise graph it has no sequences, so take those through `eagerly`
    graph_break: GraphBreak | None = None  # set in a piecewise graph

    def eagerly(self, call: EagerCall, row_shape: Sequence[int], *inputs: Tensor) -> Tensor:
        """Runs `call` outside any piecewise graph. The result has the first input's type, and rows of `row_shape`."""
        if self.graph_break is None:
            return call(self.step, None, *inputs)
        out = inputs[0].new_empty((len(self.tokens), *row_shape))
        self.graph_break(call, out, *inputs)
        return out

    def attend(
        self, table: int, queries: Tensor, keys: Tensor, values: Tensor, value_dim: int, *sinks: Tensor
    ) -> Tensor:
        """Runs a block table's `Attend`, and returns [tokens, heads * value_dim]."""

        def attend(step: StepMetadata, out: Tensor | None, queries: Tensor) -> Tensor:
            return step.attends[table](queries, keys, values, out, *sinks)

        return self.eagerly(attend, (queries.shape[1], value_dim), queries).flatten(1)

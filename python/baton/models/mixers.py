"""The interface of a mixer, the part of a layer that mixes tokens, and the KV cache layout that follows from it.

A family may bring its own mixer: it names the class in `ModelConfig.attention_layer` or `recurrent_layer`. The class
declares its cache fields, each with a name and a dtype, and finds them again by name when it runs. The scheduler, the
executor and the hand-off then treat those fields like any others. Sizes of its own go in a `MixerConfig`.
"""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
from msgspec import structs
from numpy.typing import NDArray
from torch import Tensor

from baton.core.kv_cache.layout import DRAFT_PREFIX, CacheField, KVCacheGroup, KVCacheLayout, pack, split_stages
from baton.layers.attention.base import AttentionShape
from baton.layers.forward_batch import ForwardBatch
from baton.models.architecture import LayerKind, ModelConfig
from baton.models.context import BuildContext
from baton.models.decoder.common import Norm
from baton.parallel.topology import ParallelRank, Shard, Topology

_PAGE_SIZE = 16


@dataclass(frozen=True)
class CacheTypes:
    """The dtypes that the flags have chosen, from which a mixer takes those of its fields."""

    activations: torch.dtype
    pages: torch.dtype
    state: torch.dtype


@dataclass(frozen=True)
class FieldSpec:
    """A cache field as a mixer declares it. Each head has `parts` arrays of `shape` for a token, or for a state."""

    name: str
    dtype: torch.dtype
    heads: range  # this rank's, by their global numbers; a field that every rank holds whole has `range(1)`
    shape: tuple[int, ...]
    parts: int = 1
    row_elements: int = 1  # a kernel needs so many in one piece, so no block may end among them
    # These are for a mixer without an attention back end, which finds the field in `batch.pages[layer].paged`.
    layers: tuple[int, ...] | None = None  # those that have it, if not all do
    window: int | None = None  # how many tokens it is needed for, if that is not as for its layer
    ratio: int = 1  # it has one token for so many of the sequence
    is_sparse: bool = False  # its mixer reads it by `swapped_in`, so that HiSparse can keep it off the device


@dataclass(frozen=True)
class StateView:
    """One layer's part of a recurrent field. A state is scattered over blocks, which kernels look up in the table."""

    pool: Tensor  # [blocks, elements], in the field's dtype
    table: Tensor  # [rows, blocks of a state]
    offsets: NDArray[np.int64]  # [heads, parts]: where each begins, in elements, with a state's blocks laid end to end


class Mixer(ABC):
    """The part of a layer that mixes tokens, attention or a recurrence, with the cache fields that it needs."""

    @staticmethod
    @abstractmethod
    def cache_fields(config: ModelConfig, shard: Shard, types: CacheTypes) -> tuple[FieldSpec, ...]:
        """What a layer caches on this shard of its attention group. It is asked before any weights are loaded."""

    @staticmethod
    @abstractmethod
    def activations_per_token(config: ModelConfig) -> int:
        """A bound on the elements that a call keeps alive at once, for the memory budget."""

    @abstractmethod
    def __call__(self, x: Tensor, residual: Tensor | None, batch: ForwardBatch) -> tuple[Tensor, Tensor | None]:
        """Returns this rank's term of the output, and the residual stream."""


class AttentionMixer(Mixer):
    """A mixer that caches pages of tokens. It finds its fields in `batch.pages`."""

    @abstractmethod
    def __init__(
        self, context: BuildContext, module: str, layer: int, rope: Tensor, inputs: int, norm: Norm | None
    ) -> None: ...

    @staticmethod
    @abstractmethod
    def attention_shape(
        config: ModelConfig, shard: Shard, types: CacheTypes, window: int | None
    ) -> AttentionShape | None:
        """The shape for which the layer's attention back end is opened, or None if its own kernels read the cache."""

    @staticmethod
    @abstractmethod
    def multiplications(config: ModelConfig) -> tuple[int, int]:
        """A layer's multiplications for one token: in its projections, and for each token that it attends to."""

    @staticmethod
    def activations_per_token(config: ModelConfig) -> int:
        return 4 * config.num_heads * config.head_dim


class RecurrentMixer(Mixer):
    """A mixer that caches one state for each request. It finds what `bind` has returned in `batch.states`."""

    @abstractmethod
    def __init__(self, context: BuildContext, module: str, layer: int, norm: Norm) -> None: ...

    @staticmethod
    @abstractmethod
    def draft_elements(config: ModelConfig, shard: Shard) -> int:
        """How many elements it saves of each draft token, to run that again once it is accepted."""

    @staticmethod
    @abstractmethod
    def bind(config: ModelConfig, views: Mapping[str, StateView], draft_inputs: Tensor) -> Any:
        """Turns a layer's views, by field, and its [draft slots, `draft_elements`] buffer into kernel arguments."""

    @abstractmethod
    def commit(self, state: Any, rows: Tensor, draft_slots: Tensor, longest: int) -> None:
        """Advances the state over accepted drafts, which are runs of at most `longest` tokens in the same row."""


def attention_mixer(config: ModelConfig) -> type[AttentionMixer]:
    mixer: type[AttentionMixer] = resolve_name(config.attention_layer)
    return mixer


def recurrent_mixer(config: ModelConfig) -> type[RecurrentMixer]:
    assert config.recurrent_layer is not None, "a family with recurrent layers must name their mixer"
    mixer: type[RecurrentMixer] = resolve_name(config.recurrent_layer)
    return mixer


def mixer_of(config: ModelConfig, kind: LayerKind) -> type[Mixer]:
    return recurrent_mixer(config) if kind is LayerKind.RECURRENT else attention_mixer(config)


def attention_shape(
    config: ModelConfig, rank_info: ParallelRank, types: CacheTypes, window: int | None
) -> AttentionShape | None:
    shape = attention_mixer(config).attention_shape(config, rank_info.shard, types, window)
    return shape and replace(shape, block=config.block_tokens)


def default_page_size(config: ModelConfig, types: CacheTypes) -> int:
    """The default page size. It grows with compression, since each page keeps room for one compressed token."""
    return max(_PAGE_SIZE, *(spec.ratio // 4 for spec in attention_mixer(config).cache_fields(config, Shard(), types)))


def cache_layout(
    config: ModelConfig, rank_info: ParallelRank, types: CacheTypes, page_size: int, draft: tuple[CacheField, ...] = ()
) -> KVCacheLayout:
    """One rank's layout, with a group for each window. A draft's fields join the first, on the last stage."""
    paged: dict[int | None, dict[FieldSpec, list[int]]] = defaultdict(lambda: defaultdict(list))
    states: dict[FieldSpec, list[int]] = defaultdict(list)
    for layer, spec in _layer_fields(config, rank_info.shard, types):
        kind = config.layer_kinds[layer]
        window = spec.window or (config.sliding_window if kind is LayerKind.WINDOW else None)
        (states if kind is LayerKind.RECURRENT else paged[window])[spec].append(layer)
    groups = [
        KVCacheGroup("window" if window else "full", _fields(config, types, paged[window]), window)
        for window in sorted(paged, key=lambda window: -(window or math.inf))
    ]
    groups += [KVCacheGroup("recurrent", _fields(config, types, states), recurrent=True)] * bool(states)
    stages = [config.stage_layers(first) for first in Topology(pp=rank_info.topology.pp).rank_infos]
    if draft:
        groups[0] = structs.replace(groups[0], fields=(*groups[0].fields, *draft))
        stages[-1] = range(stages[-1].start, 1 + max(field.layers[-1] for field in draft))
    groups = [group if group.recurrent else _widest_first(group) for group in groups]
    row_bytes = [spec.row_elements * spec.dtype.itemsize for specs in (*paged.values(), states) for spec in specs]
    align_bytes = math.lcm(16, *row_bytes, *(field.token_bytes for field in draft))
    return split_stages(pack(page_size, groups, align_bytes), stages, align_bytes)[rank_info.stage]


def _layer_fields(config: ModelConfig, shard: Shard, types: CacheTypes) -> Iterable[tuple[int, FieldSpec]]:
    specs = {kind: mixer_of(config, kind).cache_fields(config, shard, types) for kind in set(config.layer_kinds)}
    for layer, kind in enumerate(config.layer_kinds):
        yield from ((layer, spec) for spec in specs[kind] if spec.layers is None or layer in spec.layers)


def _fields(
    config: ModelConfig, types: CacheTypes, layers: Mapping[FieldSpec, list[int]], prefix: str = ""
) -> tuple[CacheField, ...]:
    has_own_table = attention_shape(config, ParallelRank(), types, None) is None
    return tuple(
        CacheField(
            name=prefix + spec.name,
            layers=tuple(numbers),
            heads=tuple(spec.heads),
            parts=spec.parts,
            token_bytes=math.prod(spec.shape) * spec.dtype.itemsize,
            dtype=str(spec.dtype).removeprefix("torch."),
            ratio=spec.ratio,
            has_own_table=has_own_table,
        )
        for spec, numbers in layers.items()
    )


def _widest_first(group: KVCacheGroup) -> KVCacheGroup:
    """Orders a page's fields so that each starts at a multiple of its element size, which a typed view needs.

    Of those that are placed by first fit, the small ones come last and fill the blocks' ends.
    """

    def width(field: CacheField) -> tuple[int, int]:
        return getattr(torch, field.dtype).itemsize, field.token_bytes * field.has_own_table

    return structs.replace(group, fields=tuple(sorted(group.fields, key=width, reverse=True)))


def draft_fields(
    target: ModelConfig, draft: ModelConfig, shard: Shard, types: CacheTypes, digest: str
) -> tuple[CacheField, ...]:
    """A draft model's fields. The digest in their names keeps them from being handed to a worker with another draft."""
    layers: dict[FieldSpec, list[int]] = defaultdict(list)
    for layer, spec in _layer_fields(draft, shard, types):
        layers[spec].append(target.num_layers + layer)
    return _fields(draft, types, layers, f"{DRAFT_PREFIX}{digest} ")


def activations_per_token(config: ModelConfig, shard: Shard, dp_groups: int) -> int:
    """A bound on the elements that a model keeps alive at once: the residual stream's, and the widest sublayer's."""
    widths = [mixer_of(config, kind).activations_per_token(config) for kind in set(config.layer_kinds)]
    widths.append(4 * config.intermediate_size // shard.count)
    if (moe := config.moe) is not None:
        # Every attention group may send all its tokens to this rank's experts.
        routed = moe.top_k * (2 * moe.intermediate_size + config.hidden_size) + 4 * config.hidden_size
        widths.append(dp_groups * routed + 4 * moe.shared_size)
    return 5 * config.hidden_size + 3 * config.residual_size + max(widths)


def attention_tokens(config: ModelConfig) -> float:
    """The context at which a token's attention takes as many multiplications as its weights do, roughly.

    Routed experts are left out: ranks that wait for each other share that work, whichever of them has the token.
    """
    moe, (projections, per_attended) = config.moe, attention_mixer(config).multiplications(config)
    sparse = len(moe.layers) if moe else 0
    channels = (config.num_layers - sparse) * config.intermediate_size + sparse * (moe.shared_size if moe else 0)
    weights = config.num_layers * projections + 3 * config.hidden_size * channels
    return weights / max(1, config.layer_kinds.count(LayerKind.FULL) * per_attended)

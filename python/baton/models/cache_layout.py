"""The cache groups of a model, and the attention that reads each."""

import math
from dataclasses import dataclass

import torch
from msgspec.structs import replace

from baton.core.kv_cache.layout import DRAFT_PREFIX, CacheField, KVCacheGroup, KVCacheLayout, keep_layers, pack
from baton.layers.attention.base import AttentionShape, MlaShape
from baton.models.architecture import LayerKind, ModelConfig
from baton.parallel.topology import ParallelRank


@dataclass(frozen=True)
class CacheTypes:
    activations: torch.dtype  # also of convolution tails
    pages: torch.dtype
    state: torch.dtype


def cache_layout(
    config: ModelConfig, place: ParallelRank, types: CacheTypes, page_size: int, draft: CacheField | None = None
) -> KVCacheLayout:
    """A draft's layers share the blocks of the first group, on the last stage."""
    groups = []
    for kind in LayerKind:
        if layers := tuple(number for number, own in enumerate(config.layer_kinds) if own is kind):
            if kind is LayerKind.RECURRENT:
                groups.append(KVCacheGroup(kind.value, _state_fields(config, place, types, layers), recurrent=True))
            else:
                window = config.sliding_window if kind is LayerKind.WINDOW else None
                groups.append(KVCacheGroup(kind.value, (_page_field(config, place, types, layers),), window))
    layers_here = place.layers(config.num_layers)
    if draft is not None:
        groups[0] = replace(groups[0], fields=(*groups[0].fields, draft))
        layers_here = range(layers_here.start, layers_here.stop + place.is_last_stage * len(draft.layers))
    # Kernels need a block to be whole rows: of one head's token, and of a state's matrix.
    state_row_bytes = config.delta.key_dim * types.state.itemsize if config.delta else 1
    align_bytes = math.lcm(16, state_row_bytes, *(field.token_bytes for field in groups[0].fields))
    return keep_layers(pack(page_size, groups, align_bytes), layers_here, align_bytes)


def draft_field(
    target: ModelConfig, draft: ModelConfig, place: ParallelRank, types: CacheTypes, digest: str
) -> CacheField:
    """Its name keeps it from being handed to a worker with another draft."""
    layers = tuple(range(target.num_layers, target.num_layers + draft.num_layers))
    return replace(_page_field(draft, place, types, layers), name=DRAFT_PREFIX + digest)


def _page_field(config: ModelConfig, place: ParallelRank, types: CacheTypes, layers: tuple[int, ...]) -> CacheField:
    if config.mla is not None:
        return CacheField("latent", layers, (0,), 1, (config.mla.rank + config.rotary_dim) * types.pages.itemsize)
    return CacheField(
        "kv", layers, tuple(place.shard.of(config.num_kv_heads)), 2, config.head_dim * types.pages.itemsize
    )


def _state_fields(
    config: ModelConfig, place: ParallelRank, types: CacheTypes, layers: tuple[int, ...]
) -> tuple[CacheField, ...]:
    """The convolution's tail is split by the heads that its channels belong to, which ranks share out apart."""
    delta = config.delta
    assert delta is not None
    key_heads, value_heads = (tuple(place.shard.of(heads)) for heads in (delta.key_heads, delta.value_heads))
    channel_bytes = (delta.conv_width - 1) * types.activations.itemsize
    return (
        CacheField("delta", layers, value_heads, 1, delta.value_dim * delta.key_dim * types.state.itemsize),
        CacheField("conv_qk", layers, key_heads, 2, delta.key_dim * channel_bytes),
        CacheField("conv_v", layers, value_heads, 1, delta.value_dim * channel_bytes),
    )


def attention_shape(config: ModelConfig, place: ParallelRank, types: CacheTypes, window: int | None) -> AttentionShape:
    latent = None
    if config.mla is not None:
        latent = MlaShape(config.mla.rank, config.mla.nope_dim, config.rotary_dim, config.mla.value_dim)
    heads, kv_heads = (len(place.shard.of(count)) for count in (config.num_heads, config.num_kv_heads))
    return AttentionShape(
        heads, kv_heads, config.head_dim, types.activations, types.pages, config.attention_scale, window, latent
    )

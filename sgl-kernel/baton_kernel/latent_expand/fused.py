"""The expansion of cached latents, as one Triton GEMM that gathers its rows from the KV cache."""

import triton.language as tl
from torch import Tensor

from baton_kernel.cache_access import load_cached
from baton_kernel.fitting import fitted
from baton_kernel.fp8_casts import kernel_view
from baton_kernel.launch import cdiv, jit, next_power_of_2
from baton_kernel.pdl import await_inputs, pdl_options


def latent_expand(cache: Tensor, blocks: Tensor, places: Tensor, up: Tensor, rope_at: int) -> Tensor:
    (heads, width, rank), keys = up.shape, len(blocks)
    rope_dim = cache.shape[3] - rank
    out = up.new_empty((keys, heads, width + rope_dim))
    _expand_latents[lambda tile: (cdiv(keys, tile["BLOCK_KEYS"]), cdiv(width, tile["BLOCK_COLUMNS"]), heads)](
        kernel_view(cache),
        blocks,
        places,
        up,
        out,
        keys,
        cache.stride(0),
        cache.stride(2),
        *up.stride()[:2],
        RANK=rank,
        WIDTH=width,
        ROPE_AT=rope_at,
        ROPE_DIM=rope_dim,
        BLOCK_ROPE=next_power_of_2(rope_dim),
        **_tiling(up.element_size()),
        **pdl_options(),
    )
    return out


def _tiling(element_bytes: int) -> dict[str, int]:
    if element_bytes == 4:
        return {"BLOCK_KEYS": 64, "BLOCK_COLUMNS": 64, "BLOCK_RANK": 32, "num_warps": 8, "num_stages": 1}
    # The loop is short. An H100's SM holds two such programs, so one multiplies while the other stores.
    return {"BLOCK_KEYS": 128, "BLOCK_COLUMNS": 128, "BLOCK_RANK": 64, "num_warps": 4, "num_stages": 3}


@fitted({"BLOCK_RANK": 32}, {"BLOCK_KEYS": 64, "num_stages": 1})
@jit("blocks", "places", "keys")
def _expand_latents(
    cache: tl.tensor,
    blocks: tl.tensor,
    places: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    keys: tl.tensor,
    block_stride: tl.tensor,
    slot_stride: tl.tensor,
    up_head_stride: tl.tensor,
    up_stride: tl.tensor,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    ROPE_AT: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    key, head = tl.program_id(0) * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS), tl.program_id(2).to(tl.int64)
    column = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    dtype = out.dtype.element_ty
    block, place = tl.load(blocks + key, key < keys, other=0), tl.load(places + key, key < keys, other=0)
    entries, real = cache + (block.to(tl.int64) * block_stride + place * slot_stride)[:, None], (key < keys)[:, None]
    weights = up + head * up_head_stride + column * up_stride

    projected = tl.zeros((BLOCK_KEYS, BLOCK_COLUMNS), tl.float32)
    for start in range(0, RANK, BLOCK_RANK):
        dim = start + tl.arange(0, BLOCK_RANK)
        latents = load_cached(entries + dim[None, :], real & (dim < RANK)[None, :], dtype)
        weight = tl.load(weights + dim[:, None], (column < WIDTH) & (dim < RANK)[:, None], other=0.0)
        projected = tl.dot(latents, weight, projected, input_precision="ieee")

    rows = out + (key.to(tl.int64) * tl.num_programs(2) + head)[:, None] * (WIDTH + ROPE_DIM)
    tl.store(rows + column + tl.where(column < ROPE_AT, 0, ROPE_DIM), projected.to(dtype), real & (column < WIDTH))
    if tl.program_id(1) == 0:
        rope_dim = tl.arange(0, BLOCK_ROPE)[None, :]
        inside = real & (rope_dim < ROPE_DIM)
        tl.store(rows + ROPE_AT + rope_dim, load_cached(entries + RANK + rope_dim, inside, dtype), inside)

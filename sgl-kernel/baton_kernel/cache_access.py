"""KV cache loads and stores inside a kernel. An FP8 cache must be passed as its `kernel_view`."""

import triton
import triton.language as tl
from torch import Tensor

from baton_kernel.fp8_casts import kernel_view, to_fp8, to_fp16, widen
from baton_kernel.launch import jit
from baton_kernel.paged_field import PagedField

_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)
_FP16_MAX = tl.constexpr(65504.0)


def field_arguments(field: PagedField | None) -> tuple[Tensor | int | None, ...]:
    """A field as a kernel takes it: its cache and its table, the stride of each, its page size and its ratio."""
    if field is None:
        return None, None, 0, 0, 1, 1
    return kernel_view(field.cache), field.table, field.cache.stride(0), field.table.stride(0), *field[2:]


@jit()
def key_offsets(
    blocks: tl.tensor,
    number: tl.tensor,
    present: tl.tensor,
    block_stride: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    RATIO: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    """The cache offsets of some keys of a `PagedField`, given their row of its table."""
    position = ((number + 1) * RATIO - 1).to(tl.uint32)
    block = tl.load(blocks + position // PAGE_SIZE, present, other=0)
    return block.to(tl.int64) * block_stride + (position % PAGE_SIZE // RATIO).to(tl.int64) * DIM


@jit()
def visible_keys(
    positions: tl.tensor, firsts: tl.tensor | None, token: tl.tensor, RATIO: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`PagedField.visible`, for one token."""
    stop = (tl.load(positions + token).to(tl.int32) + 1) // RATIO
    first = 0 * stop
    if firsts is not None:
        first = tl.cdiv(tl.load(firsts + token).to(tl.int32), RATIO)
    return first, stop


@jit()
def tile_blocks(
    blocks: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    IN_RUNS: tl.constexpr = False,
) -> tl.tensor:
    """The block of each position in the tile from `first`, or block 0 from `stop` on.

    IN_RUNS promises that `first` is a multiple of BLOCK_KEYS, and loads one id for each run of keys in a page.
    """
    run: tl.constexpr = min(PAGE_SIZE & -PAGE_SIZE, BLOCK_KEYS) if IN_RUNS else 1
    position = first + run * tl.arange(0, BLOCK_KEYS // run)
    # A signed division takes more instructions.
    block = tl.load(blocks + position.to(tl.uint32) // PAGE_SIZE, position < stop, other=0)
    if run > 1:
        block = tl.reshape(tl.broadcast_to(block[:, None], (BLOCK_KEYS // run, run)), (BLOCK_KEYS,))
    return block


@jit()
def tile_offsets(
    block: tl.tensor,
    first: tl.tensor,
    block_stride: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """The cache offsets of the tile that lies in these `tile_blocks`, as a column.

    ALIGNED promises that `first` is a multiple of the tile's size.
    """
    key = tl.arange(0, block.shape[0])
    slot = (key if ALIGNED and block.shape[0] % PAGE_SIZE == 0 else first + key).to(tl.uint32) % PAGE_SIZE
    return (block.to(tl.int64) * block_stride + slot.to(tl.int64) * SLOT_STRIDE)[:, None]


@jit()
def cast_for_cache(q: tl.tensor, cache: tl.tensor) -> tl.tensor:
    """Casts bf16 queries of an FP8 cache to fp16, to which the cache widens in a quarter of the instructions.

    The queries saturate at fp16's largest value, as the cache does at its own.
    """
    if q.dtype == tl.bfloat16 and cache.dtype.element_ty.primitive_bitwidth == 8:
        q = tl.clamp(q.to(tl.float32), -_FP16_MAX, _FP16_MAX, tl.PropagateNan.ALL).to(tl.float16)
    return q


@jit()
def load_cached(source: tl.tensor, mask: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    values = tl.load(source, mask, other=0.0)
    if values.dtype.primitive_bitwidth == 8:
        values = to_fp16(values) if dtype == tl.float16 else widen(values)
    return values.to(dtype)


@jit()
def load_values(source: tl.tensor, mask: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`load_cached` for a tile of values, which the tensor cores take transposed."""
    values = load_cached(source, mask, dtype)
    if _COMPILED and tl.target_info.is_cuda() and dtype == tl.float16 and source.dtype.element_ty != dtype:
        # Triton would transpose FP8 byte by byte, and then widen it. It moves no change of layout across this copy.
        values = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], tl.float16, is_pure=False, pack=2)
    return values


@jit()
def store_in_cache(target: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    if target.dtype.element_ty.primitive_bitwidth == 8:
        values = to_fp8(values, target.dtype.element_ty)
    tl.store(target, values, mask)


@jit()
def slot_offset(slot: tl.tensor, block_stride: tl.tensor, slot_stride: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    wide = slot.to(tl.int64)
    return wide // PAGE_SIZE * block_stride + wide % PAGE_SIZE * slot_stride

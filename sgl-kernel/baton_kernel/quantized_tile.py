"""The loading of a tile of 4-bit weights inside a GEMM. Codes stay packed in memory, and are widened in registers."""

import triton.language as tl
from torch import Tensor

from baton_kernel import quantized
from baton_kernel.fp8 import Fp8
from baton_kernel.fp8_casts import kernel_view, widen
from baton_kernel.launch import jit
from baton_kernel.quantized import Quantized

_INT4_ZERO = tl.constexpr(quantized.INT4_ZERO)


def quantized_arguments(weight: Tensor | Fp8 | Quantized) -> dict[str, Tensor | str | int | None]:
    """The arguments that a GEMM takes beside a weight's values and scales. All its tensors are contiguous."""
    if not isinstance(weight, Quantized):
        return dict.fromkeys(("w_zeros", "w_factors", "w_groups", "CODE", "GROUP"))
    code = "mxfp4" if weight.scales.dtype.itemsize == 1 and not weight.scales.is_floating_point() else weight.code
    parts = {"w_zeros": weight.zeros, "w_factors": weight.factors, "w_groups": weight.groups}
    return {**parts, "CODE": code, "GROUP": weight.group_size}


def scales_of(weight: Tensor | Fp8 | Quantized) -> Tensor | None:
    return None if isinstance(weight, Tensor) else kernel_view(weight.scales)


@jit()
def load_quantized(
    w: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor | None,
    groups: tl.tensor | None,
    offset: tl.tensor,
    DEPTH: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> tl.tensor:
    """Returns fp32 [rows, BLOCK_DEPTH] from the column `offset` on, without the rows' factors, and zeros past DEPTH.

    `w`, `scales` and `zeros` are columns of pointers to the tile's rows. "mxfp4" is e2m1 under scales in e8m0.
    """
    byte, column = offset // 2 + tl.arange(0, BLOCK_DEPTH // 2)[None, :], offset + tl.arange(0, BLOCK_DEPTH)[None, :]
    both = tl.load(w + byte) if DEPTH % BLOCK_DEPTH == 0 else tl.load(w + byte, byte < DEPTH // 2, other=0)
    codes = tl.interleave(both & 15, both >> 4).to(tl.int16)
    if groups is None:
        size: tl.constexpr = min(GROUP, BLOCK_DEPTH)
        group = tl.minimum(offset // GROUP + tl.arange(0, BLOCK_DEPTH // size), (DEPTH - 1) // GROUP)[None, :]
    else:
        group = tl.load(groups + column, column < DEPTH, other=0)
    scale = tl.load(scales + group)
    if CODE == "int4":
        zero = _INT4_ZERO if zeros is None else _spread(tl.load(zeros + group).to(tl.int16), BLOCK_DEPTH)
        values = (codes - zero).to(tl.float32)
    else:
        # Shifted into the fields of an fp16, the bits stand for 2**-14 times the value, the subnormal too.
        values = ((((codes & 7) << 9) | ((codes & 8) << 12)).to(tl.float16, bitcast=True) * 2.0**14).to(tl.float32)
    if CODE == "mxfp4":
        scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif scale.dtype.primitive_bitwidth == 8:
        scale = widen(scale)
    values *= _spread(scale.to(tl.float32), BLOCK_DEPTH)
    return values if DEPTH % BLOCK_DEPTH == 0 else tl.where(column < DEPTH, values, 0.0)


@jit()
def _spread(by_group: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    rows: tl.constexpr = by_group.shape[0]
    groups: tl.constexpr = by_group.shape[1]
    return tl.broadcast_to(by_group[:, :, None], (rows, groups, COLUMNS // groups)).reshape(rows, COLUMNS)

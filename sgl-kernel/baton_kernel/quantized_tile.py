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
    """Returns fp32 [rows, BLOCK_DEPTH] from the column `offset` on, without the rows' factors. Past DEPTH it is finite.

    `w`, `scales` and `zeros` are columns of pointers to the tile's rows. "mxfp4" is e2m1 under scales in e8m0.
    """
    byte, column = offset // 2 + tl.arange(0, BLOCK_DEPTH // 2)[None, :], offset + tl.arange(0, BLOCK_DEPTH)[None, :]
    both = tl.load(w + byte) if DEPTH % BLOCK_DEPTH == 0 else tl.load(w + byte, byte < DEPTH // 2, other=0)
    # A byte's two codes go to the low bits of a word's halves, so that each instruction widens both.
    pairs = both.to(tl.uint32) * 0x1001
    if groups is None:
        size: tl.constexpr = min(GROUP, BLOCK_DEPTH)
        group = tl.minimum(offset // GROUP + tl.arange(0, BLOCK_DEPTH // size), (DEPTH - 1) // GROUP)[None, :]
    else:
        group = tl.load(groups + column, column < DEPTH, other=0)
    scale = tl.load(scales + group)
    if CODE == "mxfp4":
        scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif scale.dtype.primitive_bitwidth == 8:
        scale = widen(scale)
    if CODE == "int4":
        # As the last bits of the fp16 1024, a code adds itself to that. A cast from an integer is 8 times as slow.
        zero = 1024.0 + (_INT4_ZERO if zeros is None else _spread(tl.load(zeros + group).to(tl.float16), BLOCK_DEPTH))
        values = _halves(pairs & 0x000F000F | 0x64006400) - zero
    else:
        # Shifted into the fields of an fp16, the bits stand for 2**-14 times the value, the subnormal too.
        values, scale = _halves((pairs << 9) & 0x0E000E00 | (pairs << 12) & 0x80008000), scale.to(tl.float32) * 2.0**14
    return values.to(tl.float32) * _spread(scale.to(tl.float32), BLOCK_DEPTH)


@jit()
def _halves(words: tl.tensor) -> tl.tensor:
    return tl.interleave(words.to(tl.uint16), (words >> 16).to(tl.uint16)).to(tl.float16, bitcast=True)


@jit()
def _spread(by_group: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    rows: tl.constexpr = by_group.shape[0]
    groups: tl.constexpr = by_group.shape[1]
    return tl.broadcast_to(by_group[:, :, None], (rows, groups, COLUMNS // groups)).reshape(rows, COLUMNS)

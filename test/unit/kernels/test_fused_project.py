"""The GEMM with a fused prologue and epilogue, against its reference."""

import pytest
import torch

from baton_kernel.limits import limits_of
from baton_kernel.prologue_epilogue import RmsNorm
from baton_kernel.tile import Tile
from support.stages import require
from unit.kernels.cases import REFERENCE
from unit.kernels.moe_cases import uneven_fp8

# Rows and depth, in the interpreter and on a GPU; the blocks of FP8; and what is fused.
CASES = {
    "qkv": ((10, 1100), (6144, 4096), None, "norm residual bias"),
    "first qkv": ((10, 72), (4096, 1024), None, "norm"),
    "output": ((19, 300), (4096, 14336), None, "residual"),
    "llama's gate and up": ((22, 300), (28672, 4096), None, "norm residual silu"),
    "gemma's gate and up": ((22, 72), (13824, 1152), None, "norm fp32_gain residual bias gelu"),
    "head": ((9, 50), (49159, 576), None, ""),
    "fp8 down": ((19, 1100), (7168, 2304), (8, 128), "bias"),
    "fp8 gate and up": ((32, 96), (4608, 7168), (8, 32), "norm residual silu"),
    "fp8 in low blocks": ((12, 96), (2120, 1376), (2, 64), "norm gelu"),
}


def tiles_for(*arguments):
    return require("baton_kernel.project.tiles").tiles_for(*arguments)


@pytest.mark.parametrize(
    ("case", "tokens"),
    [(case, n) for case, (_, _, block, _) in CASES.items() for n in ((1, 3, 4) if block else (1, 3, 17))]
    + [("llama's gate and up", 50), ("gemma's gate and up", 125)],
)
def test_every_tile_of_project(fused, target, case, tokens):
    small, real, block, parts = CASES[case]
    (rows, depth), parts = target.pick(small, real), parts.split()
    x, residual = (target.randn(tokens, depth + 16)[:, :depth] for _ in range(2))
    if "norm" in parts:
        x, residual = x.mul_(3e-3), residual.mul_(3e-3)  # small enough for eps to matter
    weight = target.randn(rows, depth) * depth**-0.5
    weight = uneven_fp8((rows, depth), block, target.device, depth**-0.5) if block else weight
    gain = 1 + target.randn(depth).to(torch.float32 if "fp32_gain" in parts else target.dtype) / 4
    norm, bias = RmsNorm(gain, 1e-5) if "norm" in parts else None, target.randn(rows) if "bias" in parts else None
    activation = next((name for name in ("silu", "gelu") if name in parts), None)

    def run(kernels, tile):
        stream = residual.clone() if "residual" in parts else None
        return kernels.project(x, stream, norm, weight, bias, activation, tile)

    tiles, x_before = tiles_for(tokens, real[0], depth, block and block[1], limits_of(x.device)), x.clone()
    expected, expected_stream = run(REFERENCE, tiles[0])
    for tile in tiles:
        out, stream = run(fused, tile)
        target.assert_close(out, expected, magnitude=4 if activation else 1)
        torch.testing.assert_close(stream, expected_stream, atol=0, rtol=0)
        assert torch.equal(x, x_before)


@pytest.mark.parametrize("tile", [Tile(1, 8, 256, 1, 1), Tile(16, 64, 128, 4, 4)], ids=["one", "few"])
def test_each_step_is_rounded_as_separate_kernels_round_it(fused, target, tile):
    """With one weight in each row, no sum depends on its order."""
    x, residual, norm = target.randn(1, 64), target.randn(1, 64), RmsNorm(1 + target.randn(64) / 4, 1e-6)
    weight = torch.cat([target.randn(64).diag(), target.randn(64).diag()])
    normed, _ = fused.add_rms_norm(x, residual.clone(), *norm)
    expected = fused.silu_and_mul(torch.nn.functional.linear(normed, weight))
    out, _ = fused.project(x, residual, norm, weight, None, "silu", tile)
    target.assert_close(out, expected)
    assert target.dtype == torch.float32 or (out != expected).sum() <= 2

"""Calls of the fused products, and of the kernels that overlap, for `compile_all_for_h100`."""

import torch

from baton_kernel.neighbours import RmsNorm
from baton_kernel.overlap import set_overlap
from baton_kernel.project.tiles import tiles_for
from unit.kernels import compile_for_h100 as dense
from unit.kernels.compile_moe_for_h100 import matrix


def project(kernels, tokens, rows, depth, block=None, activation=None, gain=None, tiles=slice(None)):
    x, weight, norm = matrix(tokens, depth), matrix(rows, depth, block=block), gain and matrix(depth, dtype=gain)
    for tile in tiles_for(tokens, rows, depth, block and block[1])[tiles]:
        kernels.project(x, x, gain and RmsNorm(norm, 1e-6), weight, None, activation, tile)


def overlapped(call, *args):
    set_overlap(True)
    call(*args)
    set_overlap(False)


def decode_layer(kernels, n):
    for tokens in (1, min(16, n + 1)):
        project(kernels, tokens, 28672, 4096, activation="silu", gain=torch.bfloat16, tiles=slice(1))
    kernels.silu_and_mul(matrix(n, 2 * 14336))
    dense.rope(kernels, n, 32, 8, 16, 128, None, 128)
    table, indices = torch.empty(n, 16, dtype=torch.int32), dense.vector(n)
    kernels.decode_attention(
        matrix(n, 32, 128), *dense.caches(torch.bfloat16, 8, 16, 128), table, indices, indices, 0.1
    )


def every_tile(kernels):
    for tokens in (1, 16, 32):
        project(kernels, tokens, 28672, 4096, activation="silu", gain=torch.bfloat16)
        project(kernels, tokens, 1024, 3072)
        project(kernels, tokens, 13824, 1152, activation="gelu", gain=torch.float32)
        project(kernels, tokens, 4608, 7168, (128, 128), "silu", torch.bfloat16)
        project(kernels, tokens, 12288, 1536, (64, 128))

"""Compiles the kernels around FlashMLA and cuBLAS's NVFP4 for one GPU, and prints each step's launches as JSON."""

import json
import sys
from unittest.mock import patch

import torch

from baton_kernel.paged_field import PagedField, Places
from baton_kernel.pdl import set_pdl
from baton_kernel.quantized import Quantized
from baton_kernel.quantized_linear import cublas
from baton_kernel.sparse_attention import flash_mla
from baton_kernel.sparse_attention.reference import KeySet
from unit.kernels.absent_gpu import absent_gpu, describe


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def around_flash_mla(tokens):
    def field(dim, ratio):
        cache = pool.view(3, -1, dim)[:, tokens % 7 :][:, : 32 // ratio]
        return PagedField(cache, empty(4, 4096 + tokens % 2, dtype=torch.int32), 32, ratio)

    def forward(q, *others):
        return [q.new_empty((*q.shape[:2], 512))]

    pool, chosen = empty(3, 576 * 512), empty(tokens, 512, dtype=torch.int32)
    places, sinks = Places(*empty(3, tokens, dtype=torch.int64)), empty(64, dtype=torch.float32)
    with patch.object(flash_mla, "import_module") as load:
        load().flash_mla_sparse_fwd = forward
        q = empty(16, tokens, 512).transpose(0, 1), empty(tokens, 16, 64)
        flash_mla.sparse_attention(*q, places, 0.1, None, KeySet(field(576, 1), chosen))
        sets = KeySet(field(512, 1), window=128), KeySet(field(512, 4), chosen)
        flash_mla.sparse_attention(empty(tokens, 64, 512), None, places._replace(firsts=None), 0.1, sinks, *sets)


def around_cublas(tokens):
    parts = empty(1024, 3584, dtype=torch.uint8), empty(1024, 448, dtype=torch.float8_e4m3fn)
    weight = Quantized(*parts, None, empty(1024, 1, dtype=torch.float32), None, "e2m1", 16, takes_fp4_tokens=True)
    cublas.quantized_linear(empty(tokens, 7168), weight, empty(1024))


def main(target):
    set_pdl(True)
    calls = {"sm_90": [around_flash_mla], "sm_100": [around_flash_mla, around_cublas], "sm_120": [around_cublas]}
    with absent_gpu(target) as gpu:

        def launches(tokens):
            gpu.tried.clear()
            for call in calls[target]:
                call(tokens)
            return [describe(kernel) for kernel in gpu.tried]

        print(json.dumps([launches(tokens) for tokens in (256, 257, 8191)]))


if __name__ == "__main__":
    main(sys.argv[1])

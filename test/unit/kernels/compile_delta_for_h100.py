"""As `compile_for_h100`, for the kernels of the gated delta net."""

import json

import torch
from compile_for_h100 import compile_instead_of_launching, describe, vector

from baton_kernel.causal_conv.fused import causal_conv
from baton_kernel.delta_decode.fused import delta_decode
from baton_kernel.delta_prefill.fused import delta_prefill
from baton_kernel.gated_rms_norm.fused import gated_rms_norm


def layer(n, dtype, state_dtype, key_heads=16, value_heads=32, key_dim=128, value_dim=128):
    channels = 2 * key_heads * key_dim + value_heads * value_dim
    projected = torch.empty(n, channels + value_heads * (value_dim + 2), dtype=dtype)
    x, gate, a, b = projected.split([channels, value_heads * value_dim, value_heads, value_heads], dim=1)
    table, rows, starts = torch.empty(n, 16 * n + n % 2, dtype=torch.int32), vector(n), vector(n + 1)
    pool = torch.empty(2, 768 * key_dim, dtype=state_dtype)

    conv = (x, x.new_empty(channels, 4), pool.view(dtype), table, vector(channels, torch.int32), rows)
    causal_conv(*conv, None, 1)
    qkv = causal_conv(*conv, starts, 16 * n)
    paged = (pool, table, vector(value_heads, torch.int32), rows)
    delta = (qkv, a, b, torch.empty(value_heads), torch.empty(value_heads), *paged, key_heads, key_dim)
    delta_decode(*delta)
    gated_rms_norm(delta_prefill(*delta, starts, 16 * n), gate, x.new_empty(value_dim), 1e-6)


def main():
    launched = compile_instead_of_launching()

    def launched_by(*args):
        launched.clear()
        layer(*args)
        return [describe(kernel) for kernel in launched]

    usual = {n: launched_by(n, torch.bfloat16, torch.float32) for n in (1, 2, 7, 16, 300)}
    bf16_state = launched_by(2, torch.bfloat16, torch.bfloat16)
    fp32 = launched_by(2, torch.float32, torch.float32, 2, 4, 16, 8)
    print(json.dumps({"usual": usual, "bf16_state": bf16_state, "fp32": fp32}))


if __name__ == "__main__":
    main()

"""Calls of the kernels of the gated delta net, for `compile_all_for_h100`."""

import torch

from unit.kernels.compile_for_h100 import vector


def layer(kernels, n, dtype, state_dtype, key_heads=16, value_heads=32, key_dim=128, value_dim=128):
    channels = 2 * key_heads * key_dim + value_heads * value_dim
    projected = torch.empty(n, channels + value_heads * (value_dim + 2), dtype=dtype)
    x, gate, a, b = projected.split([channels, value_heads * value_dim, value_heads, value_heads], dim=1)
    table, rows, starts = torch.empty(n, 16 * n + n % 2, dtype=torch.int32), vector(n), vector(n + 1)
    pool = torch.empty(2, 768 * key_dim, dtype=state_dtype)

    conv = (x, x.new_empty(channels, 4), pool.view(dtype), table, vector(channels, torch.int32), rows)
    qkv = kernels.causal_conv(*conv, starts, 16 * n)
    paged = (pool, table, vector(value_heads, torch.int32), rows)
    delta = (qkv, a, b, torch.empty(value_heads), torch.empty(value_heads), *paged, key_heads, key_dim)
    kernels.gated_rms_norm(kernels.delta_prefill(*delta, starts, 16 * n), gate, x.new_empty(value_dim), 1e-6)
    for longest in (1, 4):
        kernels.causal_conv_runs(*conv, longest, n % 2 == 0)
        kernels.delta_runs(*delta, longest, n % 2 == 0)

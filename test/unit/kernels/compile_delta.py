"""Compiles a gated delta net layer of Qwen3-Next at TP 4 for an H100, with PDL, and prints its launches as JSON."""

import json
from unittest.mock import patch

import torch

from baton_kernel import load_kernels
from baton_kernel.delta_prefill import flashinfer
from baton_kernel.pdl import set_pdl
from unit.kernels.absent_gpu import absent_gpu, describe

KEY_HEADS, HEADS, DIM = 4, 8, 128
CHANNELS = (2 * KEY_HEADS + HEADS) * DIM
STEPS = {"long": [8192], "short": [300], "long among short": [7000, *[5] * 200], "many": [512] * 16}


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def layer(kernels, lengths):
    tokens, batch = sum(lengths), len(lengths)
    x, gate = empty(tokens, CHANNELS + HEADS * DIM).split([CHANNELS, HEADS * DIM], dim=1)
    pool, table = empty(2, 768 * DIM, dtype=torch.float32), empty(batch, 2, dtype=torch.int32)
    rows, starts = empty(batch, dtype=torch.int64), empty(batch + 1, dtype=torch.int64)
    conv = x, empty(CHANNELS, 4), pool.view(x.dtype), table, empty(CHANNELS, dtype=torch.int32), rows
    gates = *empty(tokens, 2 * HEADS).chunk(2, dim=1), *(empty(HEADS, dtype=torch.float32) for _ in range(2))
    delta = *gates, pool, table, empty(HEADS, dtype=torch.int32), rows, KEY_HEADS, DIM
    if tokens == batch:
        mixed = kernels.delta_runs(kernels.causal_conv_runs(*conv, 1, False), *delta, 1, False)
    else:
        mixed = kernels.delta_prefill(kernels.causal_conv(*conv, starts), *delta, starts, max(lengths))
    kernels.gated_rms_norm(mixed, gate, empty(DIM), 1e-6)


def main():
    kernels = load_kernels("triton")
    set_pdl(True)
    with absent_gpu("sm_90") as gpu, patch.object(gpu, "launch", wraps=gpu.launch) as launch:

        def launches(lengths):
            gpu.tried.clear()
            launch.reset_mock()
            layer(kernels, lengths)
            return [
                describe(kernel) | {"grid": call.kwargs["grid"], "segment": segment_of(*call.args)}
                for kernel, call in zip(gpu.tried, launch.call_args_list, strict=True)
            ]

        found = {name: launches(lengths) for name, lengths in (STEPS | {"decode": [1] * 32}).items()}
        kernels.delta_prefill = flashinfer.delta_prefill
        with patch.object(flashinfer, "import_module"):
            found |= {"flashinfer": launches([8192]), "flashinfer, odd": launches([2049, 3, 7])}
    print(json.dumps(found))


def segment_of(function, *arguments):
    return dict(zip(function.arg_names, arguments, strict=False)).get("segment")


if __name__ == "__main__":
    main()

"""Compiles the `usual` or the `varied` calls for an H100, in one process, and prints what came out as JSON.

The usual ones reach every kernel. The varied ones take three times as long, and belong to the integration stage.
"""

import json
import sys

import torch

from baton_kernel import load_kernels
from unit.kernels import compile_delta_for_h100 as delta
from unit.kernels import compile_for_h100 as dense
from unit.kernels import compile_moe_for_h100 as moe
from unit.kernels import compile_project_for_h100 as project

BATCHES = (1, 2, 7, 16, 300)


def usual(kernels, launched_by):
    return {
        "dense": [launched_by(dense.usual_shapes, kernels, n) for n in BATCHES],
        "delta": [launched_by(delta.layer, kernels, n, torch.bfloat16, torch.float32) for n in BATCHES],
        "moe": [launched_by(moe.each_kernel)],
        "overlapped": [launched_by(project.overlapped, project.decode_layer, kernels, n) for n in BATCHES],
    }


def varied(kernels, launched_by):
    return {
        "unusual": launched_by(dense.unusual_shapes, kernels),
        "wide": launched_by(dense.wide_shapes, kernels),
        "firsts": [launched_by(dense.from_first_positions, kernels, n) for n in BATCHES],
        "bf16_state": launched_by(delta.layer, kernels, 2, torch.bfloat16, torch.bfloat16),
        "fp32_delta": launched_by(delta.layer, kernels, 2, torch.float32, torch.float32, 2, 4, 16, 8),
        "tiles": launched_by(project.overlapped, project.every_tile, kernels),
        "moe": {name: [launched_by(call, n) for n in batches] for name, (call, batches) in moe.REGIMES.items()},
    }


def main(calls):
    launched = dense.compile_instead_of_launching()

    def launched_by(call, *args):
        launched.clear()
        call(*args)
        return [dense.describe(kernel) for kernel in launched]

    print(json.dumps({"usual": usual, "varied": varied}[calls](load_kernels("triton"), launched_by)))


if __name__ == "__main__":
    main(sys.argv[1])

"""What the adapters of DeepGEMM share: where the library runs, and which operands it takes."""

import os
import shutil
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from baton_kernel.fp8 import Fp8
from baton_kernel.limits import limits_of
from baton_kernel.prologue_epilogue import ExpertEpilogue

# Its kernels store whole tiles of this many rows, so no other expert's may lie within one.
ROW_ALIGNMENT = 128
_BLOCK = 128


def suits(device: torch.device) -> bool:
    """Only on Hopper does it take fp32 scales as they are. It compiles its kernels, with the nvcc that this finds."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = (
        shutil.which(f"{home}/bin/nvcc") if home else shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    )
    return device.type == "cuda" and limits_of(device).target == "sm_90" and bool(nvcc and find_spec("deep_gemm"))


def library() -> Any:
    return import_module("deep_gemm")


def takes(x: Fp8, epilogue: ExpertEpilogue, *matrices: object) -> bool:
    return (
        x.block == (1, _BLOCK)
        and all(part is None for part in epilogue)
        and all(
            isinstance(w, Fp8) and w.block == (_BLOCK, _BLOCK) and w.shape[1] % _BLOCK == w.shape[2] % _BLOCK == 0
            for w in matrices
        )
    )


def pair(operand: object) -> tuple[Tensor, Tensor]:
    assert isinstance(operand, Fp8)
    return operand.values, operand.scales

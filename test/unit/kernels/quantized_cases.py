"""Random `Quantized` weights of every kind."""

import torch

from baton.core.arithmetic import cdiv
from baton_kernel.prologue_epilogue import ClampedSwiglu, ExpertEpilogue
from baton_kernel.quantized import Quantized

FOUR_BIT_KINDS = "int4", "asymmetric", "act-order", "nvfp4", "mxfp4"
GROUP_SIZES = {"int4": 128, "asymmetric": 8, "act-order": 32, "nvfp4": 16, "mxfp4": 32}


def random_quantized(kind, *shape, group_size, device="cpu"):
    """Its elements have about the spread that keeps a product's."""
    *rows, columns = shape
    groups, code = (
        (*rows, cdiv(columns, group_size)),
        {"nvfp4": "e2m1", "mxfp4": "e2m1", "fp8": "e4m3"}.get(kind, "int4"),
    )
    values = torch.randint(256, (*rows, columns if kind == "fp8" else columns // 2), dtype=torch.uint8)
    spread = columns**-0.5 / (100 if kind == "fp8" else 4)
    scales, factors = ((0.5 + torch.rand(groups)) * spread).half(), None
    if kind == "fp8":
        values[values & 0x7F == 0x7F] = 1  # not NaN
    elif kind == "nvfp4":
        scales, factors = (400 * torch.rand(groups)).to(torch.float8_e4m3fn), torch.rand(*rows, 1) * spread / 100
    elif kind == "mxfp4":
        scales = (scales.log2() + 127).to(torch.uint8)
    zeros = torch.randint(16, groups, dtype=torch.uint8) if kind in ("asymmetric", "act-order") else None
    scattered = torch.randint(groups[-1], (*rows[:-1], 1, columns), dtype=torch.int32) if kind == "act-order" else None
    parts = (None if part is None else part.to(device) for part in (values, scales, zeros, factors, scattered))
    return Quantized(*parts, code, group_size)


def random_epilogue(experts, hidden, inner, like):
    biases = (torch.randn(experts, rows).to(like) for rows in (2 * inner, hidden))
    return ExpertEpilogue(ClampedSwiglu(0.8, 1.702, 1.0), *biases)

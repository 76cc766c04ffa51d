"""Inputs and checks shared by the tests of experts and of FP8."""

from importlib import import_module

import torch

from baton.core.arithmetic import cdiv
from baton_kernel.fp8 import Fp8
from baton_kernel.routing import Routing
from baton_kernel.run_experts.reference import run_experts
from support.stages import require

# The number of experts, the routing, and whether it has a bias.
ROUTERS = {
    "deepseek_v3": (256, Routing(8, "sigmoid", True, 2.5, 8, 4, 2), True),
    "deepseek_v2": (160, Routing(6, "softmax", False, 16.0, 8, 3, 1), False),
    "qwen3_next": (512, Routing(10, "softmax", True, 1.0, 1, 1, 1), False),
    "odd_groups": (15, Routing(5, "sigmoid", False, 1.0, 3, 2, 2), True),
    "deepseek_v4": (256, Routing(6, "sqrtsoftplus", True, 1.5, 1, 1, 1), True),
    "every_expert": (3, Routing(3, "softmax", False, 1.0, 1, 1, 1), False),
}


def fused_module(kernel):
    require("triton")
    return import_module(f"baton_kernel.{kernel}.fused")


def uneven_fp8(shape, block, device="cpu", size=1.0):
    """Elements of about this size, under scales that differ up to 16-fold, so that a misplaced one shows."""
    *stack, rows, columns = shape
    exponents = 4 * torch.rand(*stack, cdiv(rows, block[0]), cdiv(columns, block[1]), device=device) - 3
    return Fp8((32 * torch.randn(shape, device=device)).to(torch.float8_e4m3fn), 2**exponents * size / 32, block)


def scaled_mm(a, b, a_scales, b_scales, out_dtype):
    """Stands in for `torch._scaled_mm` with scales for blocks of 1 x 128 and 128 x 128, and asks what cuBLAS does."""
    (tokens, depth), groups = a.shape, a.shape[1] // 128
    assert (a.stride(), b.stride()) == ((depth, 1), (1, depth)) and tokens % 4 == groups % 4 == 0
    assert (a_scales.shape, a_scales.stride()) == ((tokens, groups), (1, tokens))
    assert (b_scales.shape, b_scales.stride()) == ((groups, cdiv(b.shape[1], 128)), (1, groups))
    left, right = Fp8(a, a_scales, (1, 128)), Fp8(b.T, b_scales.T, (128, 128))
    return (left.dequantize(torch.float32) @ right.dequantize(torch.float32).T).to(out_dtype)


def random_choices(tokens, experts, top_k, device="cpu"):
    weights, ids = torch.rand(tokens, experts, device=device).topk(top_k)
    return ids.int(), weights * (0.2 + torch.rand_like(weights))


def masked_tokens(device, counts, room, hidden):
    """FP8 tokens as DeepEP's low-latency mode delivers them, with NaN past the counts. Also marks the rows before."""
    counts = torch.tensor(counts, dtype=torch.int32, device=device)
    counted, x = (
        torch.arange(room, device=device) < counts[:, None],
        uneven_fp8((len(counts), room, hidden), (1, 128), device),
    )
    return Fp8(x.values, x.scales.where(counted[..., None], torch.nan).mT.contiguous().mT, x.block), counts, counted


def expected_of_masked(x, counted, gate_up, down):
    ids = counted.nonzero()[:, :1]
    rows = Fp8(x.values[counted], x.scales[counted], x.block) if isinstance(x, Fp8) else x[counted]
    return run_experts(rows, ids, torch.ones(ids.shape, device=ids.device), gate_up, down)


def assert_rows_close(actual, expected, tolerance):
    """Each row's error is within this share of its length, so a row of zeros must be exact."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    errors, lengths = (actual.float() - expected.float()).norm(dim=1), expected.float().norm(dim=1)
    assert (errors <= tolerance * lengths).all(), errors / lengths


def captured(call):
    """Returns a CUDA graph of `call`, and the result that each replay overwrites."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result

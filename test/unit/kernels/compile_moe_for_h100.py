"""Calls of the kernels of experts and FP8, for `compile_all_for_h100`."""

import torch

from baton_kernel.fp8 import Fp8
from baton_kernel.fp8_linear.fused import fp8_linear
from baton_kernel.route.fused import route
from baton_kernel.run_experts.fused import run_experts
from unit.kernels.compile_for_h100 import vector
from unit.kernels.moe_cases import ROUTERS

EXPERTS, TOP_K, HIDDEN = 16, 8, 7168


def matrix(*shape, block=None, dtype=torch.bfloat16):
    if block is None:
        return torch.empty(shape, dtype=dtype)
    scales = torch.empty(*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))
    return Fp8(torch.empty(shape, dtype=torch.float8_e4m3fn), scales, block)


def routers(n):
    for experts, routing, has_bias in ROUTERS.values():
        route(matrix(n, experts), torch.empty(experts) if has_bias else None, routing)


def experts(x, top_k=TOP_K, inner=2048, index=torch.int32, **weights):
    n, hidden = x.shape
    ids, shares = (vector(n * top_k, dtype).view(n, top_k) for dtype in (index, torch.float32))
    gate_up, down = matrix(EXPERTS, 2 * inner, hidden, **weights), matrix(EXPERTS, hidden, inner, **weights)
    run_experts(x, ids, shares, gate_up, down)


def dispatched(n, **weights):
    x = matrix(n, HIDDEN, block=(1, 128))
    experts(Fp8(x.values, x.scales.T.contiguous().T, x.block), top_k=1, index=torch.int64, **weights)


def linear(n):
    fp8_linear(matrix(n, HIDDEN + 64)[:, :HIDDEN], matrix(2112, HIDDEN, block=(128, 128)), None)


def each_kernel():
    experts_count, routing, _ = next(iter(ROUTERS.values()))
    route(matrix(1, experts_count), None, routing)
    experts(matrix(17, HIDDEN), block=(128, 128))
    linear(17)


def unusual(n):
    experts(matrix(n, 2048), inner=96, block=(32, 32))
    experts(matrix(n, 72, dtype=torch.float32), inner=40, dtype=torch.float32)
    fp8_linear(matrix(n, 1000), matrix(100, 1000, block=(4, 64)), matrix(100))


# Each call, with batches that must share their compiled kernels: the first and the last of a range among them.
REGIMES = {
    "route": (routers, [1, 2, 16, 301]),
    "bf16, few": (lambda n: experts(matrix(n, HIDDEN)), [1, 2, 7, 16]),
    "bf16, some": (lambda n: experts(matrix(n, HIDDEN)), [17, 32, 128]),
    "bf16, many": (lambda n: experts(matrix(n, HIDDEN)), [129, 1024]),
    "fp8, few": (lambda n: experts(matrix(n, HIDDEN), inner=256, block=(128, 128)), [1, 2, 7, 16]),
    "fp8, many": (lambda n: experts(matrix(n, HIDDEN), block=(128, 128)), [17, 128, 129, 1024]),
    "fp8, dispatched": (lambda n: dispatched(n, block=(128, 128)), [129, 16384]),
    "bf16, dispatched": (dispatched, [129, 16384]),
    "fp8, linear many": (linear, [17, 64, 4099]),
    "bf16, linear few": (linear, [1, 2, 7, 16]),
    "unusual, few": (unusual, [1]),
    "unusual, many": (unusual, [300]),
}

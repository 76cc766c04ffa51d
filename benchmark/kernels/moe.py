"""MoE kernels beside the time to read the experts' weights, and the FP8 GEMM beside torch's in bf16.

    python -m benchmark.kernels.moe [--json results.json]

It needs a GPU. With --tiny it runs the references on a CPU, which only shows that it works.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import linear

from baton_kernel.fp8 import Fp8, quantize
from baton_kernel.routing import Routing
from benchmark.common.arguments import new_parser, parse_for_gpu
from benchmark.common.output import MIB, Json, print_table, write_json
from benchmark.kernels.timing import copy_bandwidth, device_time_s

BLOCK = (128, 128)
TARGET_SHARE_OF_FLOOR = 0.75
TARGET_SPEEDUP = 1.3

Weight = TypeVar("Weight")


@dataclass(frozen=True)
class MoeShape:
    """The sizes of one MoE layer."""

    experts: int
    top_k: int
    hidden: int
    inner: int


@dataclass(frozen=True)
class MoeSetup:
    """The device, kernel implementation and shapes of a run."""

    device: str
    implementation: str
    uncached_bytes: int  # copies of the weights take turns until this much is read, so that none stays in the cache
    layers: dict[str, MoeShape]
    batches: tuple[int, ...]
    linears: tuple[tuple[int, int], ...]
    linear_tokens: tuple[int, ...]

    def kernel(self, name: str) -> Any:
        return getattr(import_module(f"baton_kernel.{name}.{self.implementation}"), name)

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device)

    def matrix(self, *shape: int, fp8: bool) -> Tensor | Fp8:
        plain = self.randn(*shape).mul_(shape[-1] ** -0.5)
        return quantize(plain, BLOCK) if fp8 else plain

    def uncached_time_s(self, call: Callable[[Weight], object], make: Callable[[], Weight], read_bytes: int) -> float:
        copies = [make() for _ in range(math.ceil(self.uncached_bytes / read_bytes))]
        return device_time_s(lambda: [call(copy) for copy in copies], self.device) / len(copies)


FULL = MoeSetup(
    device="cuda",
    implementation="fused",
    uncached_bytes=200 * MIB,
    layers={
        "DeepSeek-V3, TP 8": MoeShape(256, 8, 7168, 256),
        "DeepSeek-V3, 32 experts": MoeShape(32, 8, 7168, 2048),
        "Qwen3-30B-A3B": MoeShape(128, 8, 2048, 768),
        "Qwen3-Next": MoeShape(512, 10, 2048, 512),
        "Granite 1B": MoeShape(32, 8, 1024, 512),
    },
    batches=(1, 4, 16, 64, 256),
    linears=((2112, 7168), (7168, 2048), (24576, 1536), (24576, 4096), (4096, 12288)),
    linear_tokens=(1, 16, 64, 512, 8192),
)
TINY = MoeSetup("cpu", "reference", 1, {"tiny": MoeShape(4, 2, 128, 128)}, (1, 16), ((128, 512),), (1, 64))


def weight_bytes(elements: int, fp8: bool) -> int:
    return elements + 4 * elements // math.prod(BLOCK) if fp8 else 2 * elements


def measure_experts(setup: MoeSetup, layer: MoeShape, tokens: int, fp8: bool, bandwidth: float) -> Json:
    routing = Routing(layer.top_k, scoring="softmax", normalize=True, scale=1.0, groups=1, top_groups=1, group_best=1)
    route = partial(setup.kernel("route"), setup.randn(tokens, layer.experts), None, routing)
    ids, weights = route()
    run = partial(setup.kernel("run_experts"), setup.randn(tokens, layer.hidden), ids, weights)
    touched = len(ids.unique())
    read_bytes = weight_bytes(touched * 3 * layer.hidden * layer.inner, fp8)
    shapes = (layer.experts, 2 * layer.inner, layer.hidden), (layer.experts, layer.hidden, layer.inner)
    time_s = setup.uncached_time_s(
        lambda matrices: run(*matrices, ids.numel() / layer.experts),
        lambda: [setup.matrix(*shape, fp8=fp8) for shape in shapes],
        read_bytes,
    )
    return {
        "weights": "fp8" if fp8 else "bf16",
        "tokens": tokens,
        "experts_touched": touched,
        "route_us": 1e6 * device_time_s(route, setup.device),
        "experts_us": 1e6 * time_s,
        "share_of_floor": read_bytes / bandwidth / time_s,
    }


def measure_linear(setup: MoeSetup, shape: tuple[int, int], tokens: int, bandwidth: float) -> Json:
    x, elements = setup.randn(tokens, shape[1]), math.prod(shape)

    def time_s(gemm: Callable[..., Tensor], fp8: bool) -> float:
        make = partial(setup.matrix, *shape, fp8=fp8)
        return setup.uncached_time_s(lambda weight: gemm(x, weight, None), make, weight_bytes(elements, fp8))

    bf16_s, own_s, cublas_s = time_s(linear, fp8=False), time_s(setup.kernel("fp8_linear"), fp8=True), None
    if setup.device == "cuda":
        from baton_kernel.fp8_linear import cublas

        if cublas.suits(x.device) and cublas.takes(tokens, quantize(setup.randn(*shape), BLOCK)):
            cublas_s = time_s(cublas.fp8_linear, fp8=True)
    fp8_s = cublas_s or own_s  # as a worker chooses
    return {
        "weight": f"{shape[0]} x {shape[1]}",
        "tokens": tokens,
        "bf16_us": 1e6 * bf16_s,
        "own_fp8_us": 1e6 * own_s,
        "cublas_fp8_us": cublas_s and 1e6 * cublas_s,
        "speedup": bf16_s / fp8_s,
        "fp8_tflops": 2 * tokens * elements / fp8_s / 1e12,
        "share_of_floor": weight_bytes(elements, fp8=True) / bandwidth / fp8_s,
    }


def expert_rows(setup: MoeSetup, bandwidth: float) -> Iterator[Json]:
    for name, layer in setup.layers.items():
        for fp8 in (False, True):
            for tokens in setup.batches:
                yield {"layer": name, **measure_experts(setup, layer, tokens, fp8, bandwidth)}


def main() -> None:
    arguments = parse_for_gpu(new_parser("kernels.moe", __doc__))
    setup = TINY if arguments.tiny else FULL
    torch.manual_seed(0)
    bandwidth = copy_bandwidth(setup.device)
    print(f"A copy on {setup.device} moves {bandwidth / 1e9:,.0f} GB/s. A floor is the weights' bytes at that speed.")
    experts = list(expert_rows(setup, bandwidth))
    print_table(f"Experts (target: {TARGET_SHARE_OF_FLOOR} of the floor)", experts)
    linears = [measure_linear(setup, shape, n, bandwidth) for shape in setup.linears for n in setup.linear_tokens]
    print_table(f"FP8 linear (target: a speedup of {TARGET_SPEEDUP} with many tokens, the floor with few)", linears)
    if arguments.json:
        settings = {"device": setup.device, "copy_gb_per_s": bandwidth / 1e9}
        write_json(arguments.json, {**settings, "experts": experts, "linear": linears})


if __name__ == "__main__":
    main()

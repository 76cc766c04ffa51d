"""The choices that only timing can make: how to run each GEMM with its neighbours, and whether kernels overlap.

It imports Triton, which a host without a GPU may lack.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from baton.device.platforms import Launch, Platform, gpu_of
from baton.layers.fused_linear import MANY_TOKENS, FusedLinear, KernelVariant, Unfused
from baton.layers.linear import Linear
from baton.selection.compare import FP8_TOLERANCE, ONE_ROUNDING, KernelCall, Work, tolerance_for
from baton.selection.kernels import size_bytes
from baton.selection.selector import Benchmark, Implementation, Operation, Selector
from baton_kernel import load_kernel, load_kernels
from baton_kernel.cublas_fp8_linear.reference import suits_cublas
from baton_kernel.fp8 import Fp8
from baton_kernel.fp8_linear.fused import MAX_UNQUANTIZED_TOKENS
from baton_kernel.neighbours import Activation, RmsNorm
from baton_kernel.overlap import pdl_options, set_pdl
from baton_kernel.project.tiles import tiles_for
from baton_kernel.tile import Tile

# A choice is timed at one of these numbers of tokens, and holds down to the one before.
_TIMED_TOKENS = 1, 4, 8, 16, 32, 256, MANY_TOKENS
_TIMED_BYTES = 256 << 20
_MAX_TIMED_LAYERS = 16
_RELAY_WIDTH = 2048
_RELAY_REPLAYS = 8


@dataclass(frozen=True)
class _GemmShape:
    """All about a chain that its speed depends on."""

    rows: int
    depth: int
    fp8_block: tuple[int, int] | None
    has_bias: bool
    norm_dtype: torch.dtype | None
    activation: Activation | None

    @staticmethod
    def of(chain: FusedLinear) -> "_GemmShape":
        weight, norm_dtype = chain.linear.weight, None if chain.norm is None else chain.norm.weight.dtype
        block = weight.block if isinstance(weight, Fp8) else None
        rows, depth = weight.shape
        return _GemmShape(rows, depth, block, chain.linear.bias is not None, norm_dtype, chain.activation)

    def __str__(self) -> str:
        fp8 = self.fp8_block and "fp8_{}x{}".format(*self.fp8_block)
        norm = self.norm_dtype and ("norm32" if self.norm_dtype == torch.float32 else "norm")
        parts = norm, f"gemm_{self.rows}x{self.depth}", fp8, self.has_bias and "bias", self.activation
        return "_".join(part for part in parts if part)


def tune_gemms(selector: Selector, fused_linears: Sequence[FusedLinear], dtype: torch.dtype) -> None:
    """Sets the `variants` of a loaded model's chains."""
    alike = defaultdict(list)
    for chain in fused_linears:
        alike[_GemmShape.of(chain)].append(chain)
    races = {
        (shape, tokens): _race(selector.platform, shape, group, tokens, dtype)
        for shape, group in alike.items()
        for tokens in _TIMED_TOKENS
    }
    races = {key: race for key, race in races.items() if len(race.operation.implementations) > 1}
    selector.race(list(races.values()))
    for shape, group in alike.items():
        variants: dict[int, KernelVariant] = {}
        for fewer, tokens in pairwise((0, *_TIMED_TOKENS)):
            if (race := races.get((shape, tokens))) and (way := selector.choose(race.operation)) is not Unfused.PLAIN:
                variants |= dict.fromkeys(range(fewer + 1, tokens + 1), way)
        for chain in group:
            chain.variants = variants


def _race(
    platform: Platform, shape: _GemmShape, fused_linears: list[FusedLinear], tokens: int, dtype: torch.dtype
) -> Benchmark[KernelVariant]:
    """Several layers run one after another, each with weights of its own, as in a step."""
    first = fused_linears[0]
    weight_bytes = size_bytes(first.linear.weight)
    timed = fused_linears[: min(_MAX_TIMED_LAYERS, 1 + _TIMED_BYTES // weight_bytes)]

    def inputs() -> Tensor:
        return _noise(platform, dtype, 2, tokens, shape.depth)

    def call() -> KernelCall[KernelVariant]:
        """The separate kernels are the reference: each of them has been proved against torch's."""
        x, residual = inputs()
        operations = 2 * tokens * shape.rows * shape.depth
        return KernelCall(
            lambda way: first.run(x, residual.clone(), way),
            FP8_TOLERANCE if shape.fp8_block else tolerance_for(dtype, ONE_ROUNDING),
            lambda result: Work(weight_bytes + x.nbytes + result[0].nbytes, operations),
        )

    def launch(way: KernelVariant) -> Launch:
        x, residual = inputs()

        def run_layers() -> None:
            for chain in timed:
                chain.run(x, residual, way)

        return run_layers

    implementations = [Implementation(_name(way), partial(_load, first, way)) for way in _ways(platform, shape, tokens)]
    return Benchmark(Operation(f"{shape}_at_{tokens}", implementations, f"{dtype} {pdl_options()}"), call, launch)


def _ways(platform: Platform, shape: _GemmShape, tokens: int) -> list[KernelVariant]:
    block = shape.fp8_block
    tiles = tiles_for(tokens, shape.rows, shape.depth, None if block is None else block[1], platform.limits)
    takes_cublas = tokens > MAX_UNQUANTIZED_TOKENS and suits_cublas(shape.rows, shape.depth, block)
    return [*[Unfused.CUBLAS_FP8] * (takes_cublas and _has_block_scaled_cublas(platform)), *tiles, Unfused.PLAIN]


def _has_block_scaled_cublas(platform: Platform) -> bool:
    return platform.limits.target == "sm_90" and tuple(map(int, (torch.version.cuda or "0").split("."))) >= (12, 9)


def _name(way: KernelVariant) -> str:
    if isinstance(way, Tile):
        return f"triton_{way.rows}x{way.depth}"
    return "cublas_fp8" if way is Unfused.CUBLAS_FP8 else "separate"


def _load(chain: FusedLinear, way: KernelVariant) -> KernelVariant:
    if way is not Unfused.PLAIN:
        kernel = "project" if isinstance(way, Tile) else "cublas_fp8_linear"
        setattr(chain.kernels, kernel, load_kernel(kernel, "triton"))
    return way


def choose_pdl(selector: Selector, dtype: torch.dtype) -> None:
    """Whether a kernel starts before the one that it follows has ended. That changes how each is compiled."""

    def launch(overlaps: bool) -> Launch:
        return partial(_PdlProbe(selector.platform, dtype).run, overlaps)

    def call() -> KernelCall[bool]:
        relay = _PdlProbe(selector.platform, dtype)
        return KernelCall(relay.replayed, 0, lambda result: Work(relay.weight_bytes))

    variants = [Implementation("overlapped", lambda: True), Implementation("serial", lambda: False)]
    selector.race([race := Benchmark(Operation("kernel_launch", variants, str(dtype)), call, launch)])
    set_pdl(selector.choose(race.operation))


class _PdlProbe:
    """Square chains that each take what the one before gave, so that starting too early would change the result."""

    def __init__(self, platform: Platform, dtype: torch.dtype) -> None:
        weights = _noise(platform, dtype, _MAX_TIMED_LAYERS, _RELAY_WIDTH, _RELAY_WIDTH).mul_(_RELAY_WIDTH**-0.5)
        kernels, norm = load_kernels("triton"), RmsNorm(weights.new_ones(_RELAY_WIDTH), 1e-6)
        tile = tiles_for(1, _RELAY_WIDTH, _RELAY_WIDTH, None, platform.limits)[0]
        self.weight_bytes = weights.nbytes
        self._chains = [FusedLinear(kernels, norm, Linear(weight), None) for weight in weights]
        # Some links are separate kernels, so that ours come both before and after cuBLAS.
        self._ways: list[KernelVariant] = [tile, tile, tile, Unfused.PLAIN]
        self._x, self._result = _noise(platform, dtype, 2, 1, _RELAY_WIDTH)

    def replayed(self, overlaps: bool) -> Tensor:
        """Only in a graph do launches follow each other closely enough to overlap."""
        replay = gpu_of(self._x.device).graph_capture()(partial(self.run, overlaps))
        results: Tensor = self._result.new_empty((_RELAY_REPLAYS, _RELAY_WIDTH))
        for number in range(_RELAY_REPLAYS):
            replay()
            results[number] = self._result[0]
        return results

    def run(self, overlaps: bool) -> None:
        x, residual = self._x.clone(), None
        set_pdl(overlaps)
        try:
            for number, chain in enumerate(self._chains):
                x, residual = chain.run(x, residual, self._ways[number % len(self._ways)])
        finally:
            set_pdl(False)
        self._result.copy_(x)


def _noise(platform: Platform, dtype: torch.dtype, *size: int) -> Tensor:
    generator = torch.Generator(platform.device).manual_seed(0)
    return torch.empty(size, device=platform.device, dtype=dtype).normal_(generator=generator)

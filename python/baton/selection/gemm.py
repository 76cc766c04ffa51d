"""Autotuning of each GEMM's kernel variant, and of programmatic dependent launch (PDL).

A variant is the fused kernel with one of its tiles, or else None: separate kernels for the prologue, the GEMM and the
epilogue. This module imports Triton, which a host without a GPU may lack.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from baton.device.platforms import Launch, Platform, gpu_of
from baton.layers.fused_linear import FusedLinear
from baton.layers.linear import Linear
from baton.selection.compare import ONE_ROUNDING, KernelCall, Work, tolerance_for
from baton.selection.kernels import size_bytes
from baton.selection.selector import Benchmark, Implementation, Operation, Selector
from baton_kernel import load_kernel, load_kernels
from baton_kernel.fp8 import Fp8
from baton_kernel.pdl import pdl_options, set_pdl
from baton_kernel.project.tiles import tiles_for
from baton_kernel.prologue_epilogue import Activation, RmsNorm
from baton_kernel.tile import Tile

KernelVariant = Tile | None

# A choice is timed at one of these numbers of tokens, and holds down to the one before.
_TIMED_TOKENS = 1, 4, 8, 16, 32, 64, 128
_TIMED_BYTES = 256 << 20
_MAX_TIMED_LAYERS = 16
_PROBE_WIDTH = 2048
_PROBE_REPLAYS = 8


@dataclass(frozen=True)
class _GemmShape:
    """The properties of a GEMM, its prologue and its epilogue that its speed depends on."""

    rows: int
    depth: int
    fp8_block: tuple[int, int] | None
    has_bias: bool
    norm_dtype: torch.dtype | None
    activation: Activation | None

    @staticmethod
    def of(fused: FusedLinear) -> "_GemmShape":
        weight, norm_dtype = fused.linear.weight, None if fused.norm is None else fused.norm.weight.dtype
        block = weight.block if isinstance(weight, Fp8) else None
        rows, depth = weight.shape
        return _GemmShape(rows, depth, block, fused.linear.bias is not None, norm_dtype, fused.activation)

    def __str__(self) -> str:
        fp8 = self.fp8_block and "fp8_{}x{}".format(*self.fp8_block)
        norm = self.norm_dtype and ("norm32" if self.norm_dtype == torch.float32 else "norm")
        parts = norm, f"gemm_{self.rows}x{self.depth}", fp8, self.has_bias and "bias", self.activation
        return "_".join(part for part in parts if part)


def tune_gemms(
    selector: Selector, fused_linears: Sequence[FusedLinear], dtype: torch.dtype, for_prompts: bool = False
) -> None:
    """Autotunes a loaded model's GEMMs, and sets the `tiles` of each.

    Time may run out, so it begins with the fewest tokens, or `for_prompts` with the most.
    """
    alike = defaultdict(list)
    for fused in fused_linears:
        alike[_GemmShape.of(fused)].append(fused)
    benchmarks = {
        (shape, tokens): _benchmark(selector.platform, shape, group, tokens, dtype)
        for tokens in sorted(_TIMED_TOKENS, reverse=for_prompts)
        for shape, group in alike.items()
    }
    benchmarks = {key: each for key, each in benchmarks.items() if len(each.operation.implementations) > 1}
    selector.autotune(list(benchmarks.values()))
    for shape, group in alike.items():
        tiles: dict[int, Tile] = {}
        for fewer, tokens in pairwise((0, *_TIMED_TOKENS)):
            benchmark = benchmarks.get((shape, tokens))
            if benchmark and (tile := selector.choose(benchmark.operation)) is not None:
                tiles |= dict.fromkeys(range(fewer + 1, tokens + 1), tile)
        for fused in group:
            fused.tiles = tiles


def _benchmark(
    platform: Platform, shape: _GemmShape, fused_linears: list[FusedLinear], tokens: int, dtype: torch.dtype
) -> Benchmark[KernelVariant]:
    """The benchmark of one shape. Several layers run in turn, each with weights of its own, as in a step."""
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
            lambda variant: first.run(x, residual.clone(), variant),
            tolerance_for(dtype, ONE_ROUNDING, may_quantize=shape.fp8_block is not None),
            lambda result: Work(weight_bytes + x.nbytes + result[0].nbytes, operations),
        )

    def launch(variant: KernelVariant) -> Launch:
        x, residual = inputs()

        def run_layers() -> None:
            for fused in timed:
                fused.run(x, residual, variant)

        return run_layers

    fp8_depth = None if shape.fp8_block is None else shape.fp8_block[1]
    variants = [*tiles_for(tokens, shape.rows, shape.depth, fp8_depth, platform.limits), None]
    implementations = [Implementation(_name(variant), partial(_load, first, variant)) for variant in variants]
    return Benchmark(Operation(f"{shape}_at_{tokens}", implementations, f"{dtype} {pdl_options()}"), call, launch)


def _name(tile: KernelVariant) -> str:
    return "separate" if tile is None else f"triton_{tile.rows}x{tile.depth}"


def _load(fused: FusedLinear, tile: KernelVariant) -> KernelVariant:
    if tile is not None:
        fused.kernels.project = load_kernel("project", "triton")
    return tile


def choose_pdl(selector: Selector, dtype: torch.dtype) -> None:
    """Autotunes whether kernels are launched with PDL, which changes how each is compiled."""

    def launch(uses_pdl: bool) -> Launch:
        return partial(_PdlProbe(selector.platform, dtype).run, uses_pdl)

    def call() -> KernelCall[bool]:
        probe = _PdlProbe(selector.platform, dtype)
        return KernelCall(probe.replayed, 0, lambda result: Work(probe.weight_bytes))

    variants = [Implementation("overlapped", lambda: True), Implementation("serial", lambda: False)]
    benchmark = Benchmark(Operation("kernel_launch", variants, str(dtype)), call, launch)
    selector.autotune([benchmark])
    set_pdl(selector.choose(benchmark.operation))


class _PdlProbe:
    """A test of PDL: square GEMMs that each take the last one's output, so that starting too early would show."""

    def __init__(self, platform: Platform, dtype: torch.dtype) -> None:
        weights = _noise(platform, dtype, _MAX_TIMED_LAYERS, _PROBE_WIDTH, _PROBE_WIDTH).mul_(_PROBE_WIDTH**-0.5)
        kernels, norm = load_kernels("triton"), RmsNorm(weights.new_ones(_PROBE_WIDTH), 1e-6)
        tile = tiles_for(1, _PROBE_WIDTH, _PROBE_WIDTH, None, platform.limits)[0]
        self.weight_bytes = weights.nbytes
        self._layers = [FusedLinear(kernels, norm, Linear(weight), None) for weight in weights]
        # Some layers run as separate kernels, so that ours come both before and after cuBLAS.
        self._variants: list[KernelVariant] = [tile, tile, tile, None]
        self._x, self._result = _noise(platform, dtype, 2, 1, _PROBE_WIDTH)

    def replayed(self, uses_pdl: bool) -> Tensor:
        """The results of several replays. Only in a CUDA graph are launches close enough for PDL to matter."""
        replay = gpu_of(self._x.device).graph_capture()(partial(self.run, uses_pdl))
        results: Tensor = self._result.new_empty((_PROBE_REPLAYS, _PROBE_WIDTH))
        for number in range(_PROBE_REPLAYS):
            replay()
            results[number] = self._result[0]
        return results

    def run(self, uses_pdl: bool) -> None:
        x, residual = self._x.clone(), None
        set_pdl(uses_pdl)
        try:
            for number, fused in enumerate(self._layers):
                x, residual = fused.run(x, residual, self._variants[number % len(self._variants)])
        finally:
            set_pdl(False)
        self._result.copy_(x)


def _noise(platform: Platform, dtype: torch.dtype, *size: int) -> Tensor:
    generator = torch.Generator(platform.device).manual_seed(0)
    return torch.empty(size, device=platform.device, dtype=dtype).normal_(generator=generator)

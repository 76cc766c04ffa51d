"""Stand-ins for a model's products. Its own weights are not loaded yet, and would say nothing more."""

from dataclasses import dataclass

import torch
from torch import Tensor

from baton.layers.chain import Chain, Separate, Way
from baton.layers.linear import Fp8Linear, Linear
from baton_kernel import Kernels
from baton_kernel.fp8 import Fp8
from baton_kernel.neighbours import Activation, RmsNorm

_TRIAL_BYTES = 256 << 20
_MOST_COPIES = 16
# Of the largest output. Sums in another order differ by a step or two of the type, and an activation multiplies two.
_TOLERANCE_STEPS = 4


@dataclass(frozen=True)
class Shape:
    """All about a chain that its speed depends on."""

    rows: int
    depth: int
    fp8_block: tuple[int, int] | None = None
    has_bias: bool = False
    norm_dtype: torch.dtype | None = None
    activation: Activation | None = None

    @staticmethod
    def of(chain: Chain) -> "Shape":
        weight, norm_dtype = chain.linear.weight, None if chain.norm is None else chain.norm.weight.dtype
        block = weight.block if isinstance(weight, Fp8) else None
        rows, depth = weight.shape
        return Shape(rows, depth, block, chain.linear.bias is not None, norm_dtype, chain.activation)


@dataclass(frozen=True)
class Trial:
    """Chains of one shape, each with weights of its own, launched one after another as a model's layers are."""

    chains: list[Chain]
    x: Tensor
    residual: Tensor
    way: Way

    def __call__(self) -> None:
        for chain in self.chains:
            chain.run(self.x, self.residual, self.way)

    def agrees_with_the_plain_way(self) -> bool:
        (out, stream), (expected, expected_stream) = (
            self.chains[0].run(self.x, self.residual.clone(), way) for way in (self.way, Separate.PLAIN)
        )
        assert stream is not None and expected_stream is not None
        allowed = _TOLERANCE_STEPS * max(torch.finfo(out.dtype).eps, 1e-5) * expected.abs().max()
        return bool(((out - expected).abs() <= allowed).all()) and torch.equal(stream, expected_stream)


@dataclass(frozen=True)
class Relay:
    """Square chains that each take what the one before gave, so that starting too early would change the result."""

    chains: list[Chain]
    x: Tensor
    ways: list[Way]
    result: Tensor

    def __call__(self) -> None:
        x, residual = self.x.clone(), None
        for number, chain in enumerate(self.chains):
            x, residual = chain.run(x, residual, self.ways[number % len(self.ways)])
        self.result.copy_(x)


class StandIns:
    def __init__(self, kernels: Kernels, device: torch.device, dtype: torch.dtype) -> None:
        self._kernels, self._device, self._dtype = kernels, device, dtype
        self._generator = torch.Generator(device).manual_seed(0)

    def noise(self, *size: int, mean: float = 0.0, std: float = 1.0) -> Tensor:
        return torch.empty(size, device=self._device, dtype=self._dtype).normal_(mean, std, generator=self._generator)

    def chains(self, shape: Shape) -> list[Chain]:
        weight_bytes = shape.rows * shape.depth * (1 if shape.fp8_block else self._dtype.itemsize)
        return [self._chain(shape) for _ in range(min(_MOST_COPIES, 1 + _TRIAL_BYTES // weight_bytes))]

    def _chain(self, shape: Shape) -> Chain:
        norm = None
        if shape.norm_dtype is not None:
            norm = RmsNorm(self.noise(shape.depth, mean=1, std=0.1).to(shape.norm_dtype), 1e-6)
        return Chain(self._kernels, norm, self._linear(shape), shape.activation)

    def _linear(self, shape: Shape) -> Linear | Fp8Linear:
        bias, size = self.noise(shape.rows) if shape.has_bias else None, shape.depth**-0.5
        if (block := shape.fp8_block) is None:
            return Linear(self.noise(shape.rows, shape.depth, std=size), bias)
        values = self.noise(shape.rows, shape.depth).to(torch.float8_e4m3fn)
        scales = self.noise(-(-shape.rows // block[0]), -(-shape.depth // block[1]), mean=size, std=size / 4)
        return Fp8Linear(Fp8(values, scales.float(), block), bias, self._kernels)

"""A matrix product with the norm before it and the activation after it, if it has them."""

from enum import Enum, auto

from torch import Tensor

from baton.layers.linear import Fp8Linear, Linear
from baton_kernel import Kernels
from baton_kernel.prologue_epilogue import Activation, RmsNorm
from baton_kernel.tile import Tile

MANY_TOKENS = 2048  # more run in the same way as this many


class Unfused(Enum):
    """Ways to run a chain as a kernel for each link."""

    PLAIN = auto()
    CUBLAS_FP8 = auto()  # cuBLAS's product in place of ours


KernelVariant = Unfused | Tile  # a tile is the fused kernel's


class FusedLinear:
    def __init__(
        self, kernels: Kernels, norm: RmsNorm | None, linear: Linear | Fp8Linear, activation: Activation | None
    ) -> None:
        self.kernels = kernels
        self.norm = norm
        self.linear = linear
        self.activation = activation
        self.variants: dict[
            int, KernelVariant
        ] = {}  # for the numbers of tokens at which one was measured to beat the plain way

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Also returns the residual stream. A norm adds `x` to it, perhaps in place; without one it is passed on."""
        return self.run(x, residual, self.variants.get(min(x.shape[0], MANY_TOKENS), Unfused.PLAIN))

    def run(self, x: Tensor, residual: Tensor | None, way: KernelVariant) -> tuple[Tensor, Tensor | None]:
        linear = self.linear
        if isinstance(way, Tile):
            return self.kernels.project(x, residual, self.norm, linear.weight, linear.bias, self.activation, way)
        if self.norm is not None:
            x, residual = self.kernels.add_rms_norm(x, residual, *self.norm)
        if way is Unfused.PLAIN:
            x = linear(x)
        else:
            assert isinstance(linear, Fp8Linear)
            x = self.kernels.cublas_fp8_linear(x, linear.weight, linear.bias)
        if self.activation is not None:
            x = self.kernels.silu_and_mul(x) if self.activation == "silu" else self.kernels.gelu_and_mul(x)
        return x, residual

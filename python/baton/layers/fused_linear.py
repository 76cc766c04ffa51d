"""The fused linear layer: a GEMM with an optional norm as its prologue and activation as its epilogue."""

from dataclasses import dataclass, field
from enum import Enum, auto

from torch import Tensor

from baton.layers.linear import Fp8Linear, Linear, LinearLayer
from baton_kernel import Kernels
from baton_kernel.prologue_epilogue import Activation, RmsNorm
from baton_kernel.tile import Tile

MANY_TOKENS = 2048  # a larger batch takes the variant of this many tokens


class Unfused(Enum):
    """The variants of a fused linear layer that launch separate kernels for norm, GEMM and activation."""

    PLAIN = auto()
    CUBLAS_FP8 = auto()  # cuBLAS's GEMM in place of ours


KernelVariant = Unfused | Tile  # a tile is the fused kernel's


@dataclass(eq=False)
class FusedLinear:
    """A linear layer with the norm before it and the activation after it, run as the autotuner has chosen."""

    kernels: Kernels
    norm: RmsNorm | None
    linear: LinearLayer
    activation: Activation | None
    # By number of tokens, where the autotuner has found one faster than `Unfused.PLAIN`.
    variants: dict[int, KernelVariant] = field(default_factory=dict)

    @property
    def is_tunable(self) -> bool:
        """Whether the fused kernel takes this weight format. Any other always runs as `Unfused.PLAIN`."""
        return isinstance(self.linear, Linear | Fp8Linear)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Returns the output and the residual stream, to which a norm adds `x`, perhaps in place."""
        return self.run(x, residual, self.variants.get(min(x.shape[0], MANY_TOKENS), Unfused.PLAIN))

    def run(self, x: Tensor, residual: Tensor | None, variant: KernelVariant) -> tuple[Tensor, Tensor | None]:
        linear = self.linear
        if isinstance(variant, Tile):
            return self.kernels.project(x, residual, self.norm, linear.weight, linear.bias, self.activation, variant)
        if self.norm is not None:
            x, residual = self.kernels.add_rms_norm(x, residual, *self.norm)
        if variant is Unfused.PLAIN:
            x = linear(x)
        else:
            assert isinstance(linear, Fp8Linear)
            x = self.kernels.cublas_fp8_linear(x, linear.weight, linear.bias)
        if self.activation is not None:
            x = self.kernels.silu_and_mul(x) if self.activation == "silu" else self.kernels.gelu_and_mul(x)
        return x, residual

"""The fused linear layer: a GEMM with an optional norm as its prologue and activation as its epilogue."""

from dataclasses import dataclass, field

from torch import Tensor

from baton.layers.linear import Fp8Linear, Linear, LinearLayer
from baton_kernel import Kernels
from baton_kernel.fp8_linear.reference import MAX_UNQUANTIZED_TOKENS
from baton_kernel.prologue_epilogue import Activation, RmsNorm
from baton_kernel.tile import Tile


@dataclass(eq=False)
class FusedLinear:
    """A linear layer with the norm before it and the activation after it, run as the autotuner has chosen."""

    kernels: Kernels
    norm: RmsNorm | None
    linear: LinearLayer
    activation: Activation | None
    # By number of tokens, the fused kernel's tile, where the autotuner has found it faster than separate kernels.
    tiles: dict[int, Tile] = field(default_factory=dict)

    @property
    def is_tunable(self) -> bool:
        """Whether the fused kernel takes this weight format. Any other always runs as separate kernels."""
        return isinstance(self.linear, Linear | Fp8Linear)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Returns the output and the residual stream, to which a norm adds `x`, perhaps in place."""
        return self.run(x, residual, self.tiles.get(x.shape[0]))

    def feed(self, following: "FusedLinear", x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Runs this layer and the next. If that quantizes its input, it takes the activation as its prologue."""
        if isinstance(following.linear, Fp8Linear) and len(x) > MAX_UNQUANTIZED_TOKENS and len(x) not in self.tiles:
            x, residual = self._norm_and_gemm(x, residual)
            return following.linear(x, self.activation), residual
        return following(*self(x, residual))

    def run(self, x: Tensor, residual: Tensor | None, tile: Tile | None) -> tuple[Tensor, Tensor | None]:
        linear = self.linear
        if tile is not None:
            return self.kernels.project(x, residual, self.norm, linear.weight, linear.bias, self.activation, tile)
        x, residual = self._norm_and_gemm(x, residual)
        if self.activation is not None:
            x = self.kernels.silu_and_mul(x) if self.activation == "silu" else self.kernels.gelu_and_mul(x)
        return x, residual

    def _norm_and_gemm(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if self.norm is None:
            return self.linear(x), residual
        if isinstance(self.linear, Fp8Linear):
            return self.linear(x, self.norm, residual), x if residual is None else residual
        x, residual = self.kernels.add_rms_norm(x, residual, *self.norm)
        return self.linear(x), residual

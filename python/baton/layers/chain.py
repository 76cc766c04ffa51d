"""A matrix product with the norm before it and the activation after it, if it has them."""

from torch import Tensor

from baton.layers.linear import Fp8Linear, Linear
from baton_kernel import Kernels
from baton_kernel.neighbours import Activation, RmsNorm
from baton_kernel.tile import Tile


class Chain:
    def __init__(
        self, kernels: Kernels, norm: RmsNorm | None, linear: Linear | Fp8Linear, activation: Activation | None
    ) -> None:
        self.kernels = kernels
        self.norm = norm
        self.linear = linear
        self.activation = activation
        self.tiles: dict[int, Tile] = {}  # for the numbers of tokens at which the fused kernel was measured to win
        self._activate = {None: None, "silu": kernels.silu_and_mul, "gelu": kernels.gelu_and_mul}[activation]

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Also returns the residual stream. A norm adds `x` to it, perhaps in place; without one it is passed on."""
        return self.run(x, residual, self.tiles.get(x.shape[0]))

    def run(self, x: Tensor, residual: Tensor | None, tile: Tile | None) -> tuple[Tensor, Tensor | None]:
        """Fused, or without a tile as separate kernels."""
        linear = self.linear
        if tile is not None:
            return self.kernels.project(x, residual, self.norm, linear.weight, linear.bias, self.activation, tile)
        if self.norm is not None:
            x, residual = self.kernels.add_rms_norm(x, residual, *self.norm)
        x = linear(x)
        return x if self._activate is None else self._activate(x), residual

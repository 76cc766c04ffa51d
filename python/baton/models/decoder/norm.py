"""RMS normalisation."""

from torch import Tensor

from baton.models.base import Blueprint
from baton_kernel.neighbours import RmsNorm


def norm_weight(blueprint: Blueprint, module: str, size: int) -> Tensor:
    return blueprint.parameters.tensor(f"{module}.weight", size, offset=blueprint.config.norm_offset)


class Norm:
    def __init__(self, blueprint: Blueprint, module: str, size: int | None = None, eps: float | None = None) -> None:
        weight = norm_weight(blueprint, module, size or blueprint.config.hidden_size)
        self.settings = RmsNorm(weight, eps or blueprint.config.rms_norm_eps)
        self._kernels = blueprint.kernels

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Adds a sublayer's output to the residual stream. Returns the sum normalised, and as it is."""
        return self._kernels.add_rms_norm(x, residual, *self.settings)

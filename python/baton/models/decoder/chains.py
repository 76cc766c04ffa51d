"""Joins a projection to its neighbours."""

from baton.layers.chain import Chain
from baton.layers.tuning import chooser_for
from baton.layers.tuning.trials import Shape
from baton.models.base import Blueprint
from baton.models.decoder.norm import Norm
from baton.models.parameters import Projection
from baton_kernel.neighbours import Activation


def chain_of(
    blueprint: Blueprint, linear: Projection, norm: Norm | None = None, activation: Activation | None = None
) -> Chain:
    """On a GPU, the first of its shape measures how best to run."""
    chain = Chain(blueprint.kernels, None if norm is None else norm.settings, linear, activation)
    if (
        blueprint.may_tune
        and (chooser := chooser_for(blueprint.parameters.device, blueprint.parameters.dtype)) is not None
    ):
        chain.ways = chooser.ways(Shape.of(chain))
    return chain

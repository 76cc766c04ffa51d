"""Joins a projection to its neighbours."""

from baton.layers.chain import Chain
from baton.models.base import Blueprint
from baton.models.decoder.norm import Norm
from baton.models.parameters import Projection
from baton_kernel.neighbours import Activation


def chain_of(
    blueprint: Blueprint, linear: Projection, norm: Norm | None = None, activation: Activation | None = None
) -> Chain:
    chain = Chain(blueprint.kernels, None if norm is None else norm.settings, linear, activation)
    blueprint.chains.append(chain)
    return chain

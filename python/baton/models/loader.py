"""Builds a model and fills it with weights."""

from pathlib import Path

from baton.models.base import Blueprint
from baton.models.decoder.model import Decoder
from baton.models.dummy import fill_dummy
from baton.models.hashing import Hasher
from baton.models.parameters import Parameters
from baton.models.weights import check_fit, load_weights


def load_model(blueprint: Blueprint, folder: Path | None, hasher: Hasher | None = None) -> Decoder:
    """With no folder, the weights are dummies."""
    model = Decoder(blueprint)
    fill(blueprint.parameters, folder, hasher)
    return model


def fill(parameters: Parameters, folder: Path | None, hasher: Hasher | None = None) -> None:
    if folder is None:
        fill_dummy(parameters.slots, parameters.device)
    else:
        check_fit(folder, parameters)
        load_weights(parameters, hasher)
    parameters.seal()

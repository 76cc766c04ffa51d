"""Builds a model and fills it with weights."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from baton.errors import StartupError
from baton.models import dense
from baton.models.base import Blueprint, Model
from baton.models.weights import fill_dummy, load_weights, tensor_names

FAMILIES: dict[str, Callable[[Blueprint], Model]] = {"llama": dense.llama, "qwen2": dense.qwen2, "qwen3": dense.qwen3}


def load_model(blueprint: Blueprint, folder: Path | None) -> Model:
    """With no folder, the weights are dummies."""
    config = blueprint.config
    if (family := FAMILIES.get(config.model_type)) is None:
        raise StartupError(f"Baton cannot run {config.architecture}; it supports the types {', '.join(FAMILIES)}.")
    if folder is not None and "lm_head.weight" in tensor_names(folder):
        # A head that the checkpoint stores is the one that it was trained with, whatever the flag says.
        blueprint = replace(blueprint, config=replace(config, tie_word_embeddings=False))
    model = family(blueprint)
    if folder is None:
        fill_dummy(blueprint.parameters.slots)
    else:
        load_weights(folder, blueprint.parameters.slots)
    blueprint.parameters.seal()
    return model

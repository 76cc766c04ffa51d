"""On gfx942, FP8 weights are held as e4m3fnuz, and are the very numbers that other GPUs hold."""

import pytest
import torch

from baton.layers.quantization.base import choose_quant_method
from baton.models.config import read_config
from baton.models.context import BuildContext
from baton.models.loader.checkpoint import read_checkpoint
from baton.models.loader.hashing import Sharing
from baton.models.loader.updates import Updater
from baton.models.loader.weights import load_model
from baton.models.parameters import Parameters
from baton_kernel import load_kernels
from baton_kernel.fp8 import Fp8
from support.gpus import pretending
from support.variants import as_fp8, read_tensors

FAMILY = "qwen3_moe"


def load(folder, is_dummy=False):
    config, kernels = read_config(folder), load_kernels("torch")
    quant = choose_quant_method(config.quant_config, "fp8", kernels, is_dummy)
    parameters = Parameters(torch.device("cpu"), torch.bfloat16, read_checkpoint(folder, config), quant)
    load_model(BuildContext(config, parameters, kernels, context_length=64), None if is_dummy else folder)
    return parameters


def fp8_weights(parameters):
    return [part.target for slot in parameters.slots.values() for part in slot.parts if isinstance(part.target, Fp8)]


@pytest.mark.parametrize("source", ["fp8 checkpoint", "plain checkpoint", "dummy", "disk update", "tensor update"])
def test_the_numbers_are_those_of_e4m3fn(checkpoint, tmp_path, source):
    plain = checkpoint(FAMILY, seed=1)
    folder = plain if source == "plain checkpoint" else as_fp8(plain, tmp_path)[0]
    expected = fp8_weights(load(folder, source == "dummy"))

    with pretending("gfx942"):
        first = as_fp8(checkpoint(FAMILY), tmp_path / "old")[0] if "update" in source else folder
        parameters = load(first, source == "dummy")
        if "update" in source:
            updater = Updater(parameters, read_config(first), Sharing())
            updater.stage_checkpoint(folder, 1) if "disk" in source else updater.stage_tensors(read_tensors(folder))
            updater.commit()

    held = fp8_weights(parameters)
    assert {weight.values.dtype for weight in held} == {torch.float8_e4m3fnuz}
    for ours, theirs in zip(held, expected, strict=True):
        assert torch.equal(ours.dequantize(torch.float32), theirs.dequantize(torch.float32))

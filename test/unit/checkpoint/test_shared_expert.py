"""A shared expert runs as one more routed one where it can, and the logits stay transformers'."""

import pytest
import torch

from baton.layers.quantization.base import choose_quant_method
from baton.models.config import read_config
from baton.models.context import BuildContext
from baton.models.loader.checkpoint import read_checkpoint
from baton.models.loader.weights import load_model
from baton.models.parameters import Parameters
from baton_kernel import load_kernels
from baton_kernel.fp8 import Fp8
from support.draft_rig import CPU
from support.inline import InlineEngine
from support.oracle import oracle_for, random_prompt
from support.variants import as_fp8, as_packed_experts, read_tensors, rewrite

SAME_SIZE = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}


def last_moe(folder):
    """The last layer's MoE, as a GPU would hold it."""
    config, kernels = read_config(folder), load_kernels("torch")
    quant = choose_quant_method(config.quant_config, None, kernels)
    parameters = Parameters(CPU, torch.float32, read_checkpoint(folder, config), quant)
    return load_model(BuildContext(config, parameters, kernels, 64), folder)._layers[-1].mlp, config.moe


@pytest.mark.parametrize(
    ("family", "keys", "is_packed", "is_fused"),
    [
        ("deepseek_v3", {}, False, True),
        ("deepseek_v2", {}, False, False),  # its shared experts are twice as wide
        ("qwen3_next", SAME_SIZE, False, True),
        ("qwen3_5_moe", SAME_SIZE, True, True),
    ],
)
def test_one_of_the_routed_experts_size_is_fused(checkpoint, tmp_path, family, keys, is_packed, is_fused):
    source = checkpoint(family, **keys)
    folder = as_packed_experts(source, tmp_path) if is_packed else source
    layer, moe = last_moe(folder)
    assert (layer._experts._matrices[0].shape[0], layer._shared is None) == (moe.experts + is_fused, is_fused)
    InlineEngine(folder).check_greedy(oracle_for(source), [random_prompt(9), random_prompt(2)], [4, 4])


@pytest.mark.parametrize("is_plain", [False, True])
def test_a_plain_one_does_not_widen_fp8_experts(checkpoint, tmp_path, is_plain):
    folder, twin = as_fp8(checkpoint("deepseek_v3"), tmp_path)
    if is_plain:
        tensors = {name: tensor for name, tensor in read_tensors(folder).items() if "shared_experts" not in name}
        tensors |= {name: tensor for name, tensor in read_tensors(twin).items() if "shared_experts" in name}
        folder = rewrite(folder, tmp_path / "mixed", tensors)
    layer, moe = last_moe(folder)
    assert all(
        isinstance(stack, Fp8) and stack.shape[0] == moe.experts + (not is_plain) for stack in layer._experts._matrices
    )

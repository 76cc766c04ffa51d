"""The checkpoints that other tests rest on: a fault must show in them, and a rewritten one must mean the same."""

import pytest
import torch

from baton.layers.quantization.formats import QuantConfig
from baton.models.config import read_config
from support.checkpoints import FAMILIES, WRAPPERS
from support.oracle import oracle_for, random_prompt
from support.variants import as_fp8, as_packed_experts, as_per_expert, read_tensors, rewrite


def last_logprobs(folder, prompt):
    return oracle_for(folder).logits(prompt, [0]).log_softmax(-1)


def effect_of_the_first_token(folder, length):
    prompt = random_prompt(length)
    return (last_logprobs(folder, prompt) - last_logprobs(folder, [prompt[0] ^ 1, *prompt[1:]])).abs().max()


@pytest.mark.parametrize("family", FAMILIES + WRAPPERS)
def test_every_tensor_is_random_and_an_early_token_matters(checkpoint, family):
    tensors = read_tensors(checkpoint(family))
    assert [name for name, tensor in tensors.items() if tensor.min() == tensor.max() and tensor.numel() > 1] == []
    # Mistral's two windows reach back 18 tokens.
    assert effect_of_the_first_token(checkpoint(family), 16 if family == "mistral" else 40) > 0.02


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5"])
def test_recurrent_state_alone_remembers_tens_of_tokens(checkpoint, family, tmp_path):
    tensors = read_tensors(checkpoint(family))
    tensors["model.layers.3.self_attn.o_proj.weight"].zero_()
    assert effect_of_the_first_token(rewrite(checkpoint(family), tmp_path, tensors), 40) > 0.02


def test_experts_are_packed_as_transformers_packs_them_and_come_apart_again(checkpoint, tmp_path):
    source = checkpoint("qwen3_5_moe")
    packed = as_packed_experts(source, tmp_path / "packed")
    torch.testing.assert_close(read_tensors(packed), dict(oracle_for(source).model.state_dict()))
    torch.testing.assert_close(read_tensors(as_per_expert(packed, tmp_path / "apart")), read_tensors(source))


def test_granites_experts_come_apart(checkpoint, tmp_path):
    source, block = checkpoint("granitemoe"), "model.layers.1.block_sparse_moe"
    packed, apart = read_tensors(source), read_tensors(as_per_expert(source, tmp_path))
    assert torch.equal(apart[f"{block}.experts.5.up_proj.weight"], packed[f"{block}.input_linear.weight"][5, 32:])
    assert torch.equal(apart[f"{block}.experts.5.down_proj.weight"], packed[f"{block}.output_linear.weight"][5])


@pytest.mark.parametrize("family", ["deepseek_v3", "granitemoe", "qwen3_5_vl"])
def test_an_fp8_checkpoint_and_its_twin(checkpoint, tmp_path, family):
    quantized, twin = as_fp8(checkpoint(family), tmp_path, block=(32, 16))
    assert read_config(quantized).quant_config == QuantConfig("fp8", {"weight_block_size": (32, 16)})
    assert read_config(twin).quant_config is None
    stored, dequantized = read_tensors(quantized), read_tensors(twin)
    torch.testing.assert_close(dequantized, read_tensors(checkpoint(family)), rtol=1 / 16, atol=1e-4)
    scaled = [name for name in stored if f"{name}_scale_inv" in stored]
    assert scaled == [name for name in stored if stored[name].dtype == torch.float8_e4m3fn] != []
    for name in scaled:
        rows, columns = map(torch.arange, stored[name].shape[-2:])
        scales = stored[f"{name}_scale_inv"][..., rows[:, None] // 32, columns // 16]
        assert torch.equal(stored[name].float() * scales, dequantized[name])

"""The references against facts that owe nothing to them."""

import subprocess
import sys

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from support.stages import require
from unit.kernels.cases import REFERENCE, Target, layer_caches, nan_pool, paged_sequences, rope_table

CPU = Target("cpu", torch.float32)


@pytest.fixture
def llama():
    return require("transformers.models.llama.modeling_llama")


def random_norm(llama, size, dtype):
    norm = llama.LlamaRMSNorm(size, eps=1e-5).requires_grad_(False)
    norm.weight.normal_()
    return norm.to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_norm_rounds_as_transformers_does(llama, dtype):
    norm = random_norm(llama, 96, dtype)
    x, residual = torch.randn(2, 5, 96).to(dtype)
    summed = x + residual
    torch.testing.assert_close(REFERENCE.add_rms_norm(x, None, norm.weight, 1e-5), (norm(x), x), atol=0, rtol=0)
    torch.testing.assert_close(
        REFERENCE.add_rms_norm(x, residual, norm.weight, 1e-5), (norm(summed), summed), atol=0, rtol=0
    )


def test_an_fp32_weight_gives_the_norm_of_gemma():
    norm = require("transformers.models.gemma3.modeling_gemma3").Gemma3RMSNorm(96, eps=1e-5).requires_grad_(False)
    x, weight = torch.randn(5, 96).bfloat16(), 1 + norm.weight.normal_()
    torch.testing.assert_close(REFERENCE.add_rms_norm(x, None, weight, 1e-5)[0], norm(x), atol=0, rtol=0)


def test_the_gate_comes_first():
    gate, up = torch.randn(2, 3, 10)
    torch.testing.assert_close(REFERENCE.silu_and_mul(torch.cat((gate, up), 1)), gate * gate.sigmoid() * up)
    gelu = gate * (1 + ((2 / torch.pi) ** 0.5 * (gate + 0.044715 * gate**3)).tanh()) / 2
    torch.testing.assert_close(REFERENCE.gelu_and_mul(torch.cat((gate, up), 1)), gelu * up)


@pytest.mark.parametrize("rotary_dim", [16, 4])
def test_rope_matches_transformers_and_fills_the_named_slots(llama, rotary_dim):
    neox = require("transformers.models.gpt_neox.modeling_gpt_neox")
    q, k, v = torch.randn(3, 4, 16), torch.randn(3, 2, 16), torch.randn(3, 2, 16)
    q_norm, k_norm = (random_norm(llama, 16, torch.float32) for _ in range(2))
    positions, cos_sin = torch.tensor([9, 0, 31]), rope_table(32, rotary_dim)
    cos, sin = (half.repeat(1, 2) for half in cos_sin[positions].chunk(2, 1))
    expected_q, expected_k = neox.apply_rotary_pos_emb(q_norm(q), k_norm(k), cos, sin)
    kv_pool, expected_pool = (nan_pool(CPU, 3, 2, 6, 16) for _ in range(2))
    for token, block, offset in [(0, 2, 1), (2, 0, 5)]:
        expected_pool[block, :, 1, :, offset] = torch.stack((expected_k[token], v[token]), 1)

    qkv, slots = torch.cat((q, k, v), 1).flatten(1), torch.tensor([13, -1, 5])
    actual_q = REFERENCE.rope_and_cache(
        qkv, positions, cos_sin, q_norm.weight, k_norm.weight, 1e-5, *layer_caches(kv_pool), slots
    )

    torch.testing.assert_close(actual_q, expected_q)
    torch.testing.assert_close(kv_pool, expected_pool, equal_nan=True)


@pytest.mark.parametrize("interleaved", [False, True])
def test_latent_rope_matches_transformers(llama, interleaved):
    deepseek = require("transformers.models.deepseek_v3.modeling_deepseek_v3")
    q, kv, norm = torch.randn(3, 4, 10 + 8), torch.randn(3, 24 + 8), random_norm(llama, 24, torch.float32)
    positions, cos_sin, cache = torch.tensor([9, 0, 31]), rope_table(32, 8), torch.zeros(1, 1, 3, 32)
    cos, sin = (half.repeat(1, 2) for half in cos_sin[positions].chunk(2, 1))
    rotate = deepseek.apply_rotary_pos_emb_interleave if interleaved else deepseek.apply_rotary_pos_emb
    # Transformers moves the even dimensions to the front, of queries and keys alike.
    order = [0, 4, 1, 5, 2, 6, 3, 7] if interleaved else list(range(8))
    q_tail, key = (x[..., order] for x in rotate(q[..., 10:], kv[:, None, 24:], cos, sin))

    actual_q = REFERENCE.latent_rope_and_cache(
        q.clone(), kv, positions, cos_sin, norm.weight, 1e-5, interleaved, cache, torch.arange(3)
    )

    torch.testing.assert_close(actual_q, torch.cat((q[..., :10], q_tail), 2))
    torch.testing.assert_close(cache[0, 0], torch.cat((norm(kv[:, :24]), key[:, 0]), 1))


def test_attention_matches_torch():
    paged = paged_sequences(CPU, [20], 2, 6, 16)
    k_cache, v_cache, table, rows, _ = paged
    k, v = (torch.cat([cache[block] for block in table[rows[0], :4]], 1)[:, :20] for cache in (k_cache, v_cache))
    q = torch.randn(20, 6, 16)
    expected = scaled_dot_product_attention(q.transpose(0, 1), k, v, is_causal=True, scale=0.3, enable_gqa=True)
    expected = expected.transpose(0, 1)

    torch.testing.assert_close(REFERENCE.prefill_attention(q[13:], *paged, torch.tensor([0, 7]), 0.3), expected[13:])
    torch.testing.assert_close(REFERENCE.decode_attention(q[19:], *paged, 0.3), expected[19:])

    sees = torch.arange(20)[:, None] // 4 >= torch.arange(20) // 4
    expected = scaled_dot_product_attention(q.transpose(0, 1), k, v, sees, scale=0.3, enable_gqa=True).transpose(0, 1)
    by_blocks = REFERENCE.prefill_attention(q[12:], *paged, torch.tensor([0, 8]), 0.3, block=4)
    torch.testing.assert_close(by_blocks, expected[12:])


def test_references_load_without_triton():
    script = "import sys; sys.modules['triton'] = None; import baton_kernel; baton_kernel.load_kernels('torch')"
    subprocess.run([sys.executable, "-c", script], check=True)

"""The Triton kernels of norms, activations and RoPE, against their references."""

import pytest
import torch

from unit.kernels.cases import REFERENCE, layer_caches, nan_pool, rope_table, same_bits


@pytest.mark.parametrize("hidden", [48, 576, 4096])
@pytest.mark.parametrize("has_residual", [False, True])
def test_add_rms_norm(fused, target, hidden, has_residual):
    tokens = target.pick(5, 1031)
    x, weight = target.randn(tokens, hidden + 16)[:, :hidden], target.randn(hidden)
    x[0] *= 1e-3  # Small enough for eps to matter.
    residual = target.randn(tokens, hidden) if has_residual else None
    x_before = x.clone()
    expected = REFERENCE.add_rms_norm(x, residual.clone() if has_residual else None, weight, 1e-5)

    normed, summed = fused.add_rms_norm(x, residual, weight, 1e-5)

    target.assert_close(normed, expected[0])
    assert torch.equal(summed, expected[1])
    assert torch.equal(x, x_before)


def test_a_norm_with_an_fp32_weight_rounds_only_once(fused, target):
    x, weight = target.randn(5, 576), torch.randn(576, device=target.device)
    normed, expected = (kernels.add_rms_norm(x, None, weight, 1e-5)[0] for kernels in (fused, REFERENCE))
    target.assert_close(normed, expected)
    assert target.dtype == torch.float32 or (normed != expected).float().mean() < 0.01


@pytest.mark.filterwarnings("ignore:overflow")  # the interpreter's numpy, where the sigmoid is 0
@pytest.mark.parametrize("name", ["silu_and_mul", "gelu_and_mul"])
@pytest.mark.parametrize("width", [50, 1536, 14336])
def test_activation(fused, target, name, width):
    x = 4 * target.randn(target.pick(3, 1031), 2 * width)
    target.assert_close(getattr(fused, name)(x), getattr(REFERENCE, name)(x))


@pytest.mark.parametrize(
    ("q_heads", "kv_heads", "page_size", "head_dim", "rotary_dim", "normed"),
    [
        (4, 2, 1, 16, 16, "qk"),
        (9, 3, 6, 64, 64, ""),
        (14, 2, 16, 80, 80, "qk"),
        (3, 3, 6, 96, 24, "k"),
        (32, 8, 16, 128, 128, "qk"),
        (2, 1, 64, 256, 256, "q"),
        (16, 2, 16, 256, 64, "qk"),
    ],
)
def test_rope_and_cache(fused, target, q_heads, kv_heads, page_size, head_dim, rotary_dim, normed):
    tokens = target.pick(7, 1031)
    blocks = tokens // page_size + 3
    slots = torch.randperm(blocks * page_size)[:tokens].tolist()
    slots[1], slots[4] = -1, -page_size - 2
    qkv = target.randn(tokens, (q_heads + 2 * kv_heads) * head_dim + 16)[:, 16:]
    positions = target.indices(torch.randint(500, (tokens,)).tolist())
    norm_dtype = torch.float32 if head_dim == 256 else target.dtype
    norms = [1 + target.randn(head_dim).to(norm_dtype) / 4 if name in normed else None for name in "qk"]
    inputs = (qkv, positions, rope_table(500, rotary_dim, target.device), *norms, 1e-6)
    # A block on either side of the cache catches a negative slot that is taken as an address.
    kv_pool, expected_pool = (nan_pool(target, blocks + 4, kv_heads, page_size, head_dim) for _ in range(2))
    expected = REFERENCE.rope_and_cache(*inputs, *layer_caches(expected_pool[3:-1]), target.indices(slots))

    q = fused.rope_and_cache(*inputs, *layer_caches(kv_pool[3:-1]), target.indices(slots))

    assert q.is_contiguous()
    target.assert_close(q, expected, magnitude=4)
    untouched = expected_pool.isnan()
    assert (~untouched).sum() == (tokens - 2) * 2 * kv_heads * head_dim
    assert same_bits(kv_pool[untouched], expected_pool[untouched])
    target.assert_close(kv_pool[~untouched], expected_pool[~untouched], magnitude=4)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("heads", "nope_dim", "rope_dim", "rank"), [(3, 10, 12, 40), (128, 128, 64, 512)])
def test_latent_rope_and_cache(fused, target, heads, nope_dim, rope_dim, rank, interleaved):
    tokens, q_width = target.pick(3, 1031), heads * (nope_dim + rope_dim)
    projected, norm = target.randn(tokens, q_width + rank + rope_dim), 1 + target.randn(rank) / 4
    rotation = target.indices(torch.randint(500, (tokens,)).tolist()), rope_table(500, rope_dim, target.device)
    slots = target.indices(torch.randperm(tokens).tolist())

    def run(kernels):
        row, cache = projected.clone(), target.randn(tokens // 6 + 1, 1, 6, rank + rope_dim).zero_()
        q, kv = row[:, :q_width].unflatten(1, (heads, -1)), row[:, q_width:]
        return kernels.latent_rope_and_cache(q, kv, *rotation, norm, 1e-6, interleaved, cache, slots), row, cache

    target.assert_close(run(fused), run(REFERENCE), magnitude=4)

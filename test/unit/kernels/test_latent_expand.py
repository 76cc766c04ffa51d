"""The kernel that expands MLA's cached latents, against its reference."""

import pytest
import torch

from unit.kernels.cases import REFERENCE, paged_sequences


@pytest.mark.parametrize("is_fp8", [False, True], ids=["plain", "fp8"])
@pytest.mark.parametrize("is_rope_last", [False, True], ids=["rope-in-the-key", "rope-last"])
def test_latent_expand(fused, target, is_fp8, is_rope_last):
    keys, heads, rank, nope, rope, value = target.pick((131, 2, 72, 40, 6, 100), (3001, 16, 512, 128, 64, 128))
    cache, _, table, rows, _ = paged_sequences(target, [keys], 1, 6, rank + rope)
    positions = target.indices(range(keys))
    slots = table[rows, positions // 6].long(), positions % 6
    up = (target.randn(heads, nope + value + 8, rank) / rank**0.5)[:, 8:]
    inputs = cache.to(torch.float8_e4m3fn) if is_fp8 else cache, *slots, up, nope + value * is_rope_last
    target.assert_close(fused.latent_expand(*inputs), REFERENCE.latent_expand(*inputs))

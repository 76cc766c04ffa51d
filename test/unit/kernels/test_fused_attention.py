"""The Triton kernels of GQA and MLA, against their references."""

from itertools import accumulate

import pytest
import torch

from support.stages import require
from unit.kernels.cases import REFERENCE, layer_caches, paged_sequences, rope_table

SHAPES = pytest.mark.parametrize(
    ("q_heads", "kv_heads", "page_size", "head_dim"),
    [(2, 2, 1, 16), (9, 3, 6, 64), (7, 1, 16, 80), (8, 2, 16, 128), (2, 1, 64, 256), (20, 1, 5, 8)],
)


def check_decode(fused, target, lengths, q_heads, kv_heads, page_size, head_dim):
    q = 2 * target.randn(len(lengths), q_heads, head_dim)
    inputs = (q, *paged_sequences(target, lengths, kv_heads, page_size, head_dim), head_dim**-0.5)
    target.assert_close(fused.decode_attention(*inputs), REFERENCE.decode_attention(*inputs))


def check_prefill(fused, target, spans, q_heads, kv_heads, page_size, head_dim):
    """A span is (tokens already cached, new tokens)."""
    new = [count for _, count in spans]
    q = 2 * target.randn(sum(new), q_heads, head_dim)
    paged = paged_sequences(target, [sum(span) for span in spans], kv_heads, page_size, head_dim)
    inputs = (q, *paged, target.indices([0, *accumulate(new)]), head_dim**-0.5)
    target.assert_close(fused.prefill_attention(*inputs), REFERENCE.prefill_attention(*inputs))


@SHAPES
def test_decode(fused, target, q_heads, kv_heads, page_size, head_dim):
    lengths = target.pick([1, 64, 139], [1, 63, 64, 65, 1024, 1500, 9001])
    check_decode(fused, target, lengths, q_heads, kv_heads, page_size, head_dim)


def test_decode_of_a_batch_too_large_to_split(fused, target):
    lengths = [70, *torch.randint(1, target.pick(80, 700), (target.pick(7, 1200),)).tolist()]
    check_decode(fused, target, lengths, 4, 2, 16, 64)


@SHAPES
def test_prefill_of_a_mixed_batch(fused, target, q_heads, kv_heads, page_size, head_dim):
    spans = target.pick([(0, 1), (60, 9), (31, 1), (0, 5)], [(0, 1), (0, 1025), (2000, 300), (63, 1), (128, 128)])
    check_prefill(fused, target, spans, q_heads, kv_heads, page_size, head_dim)


def test_prefill_of_a_long_prompt_among_many_decodes(fused, target):
    decodes = [(length, 1) for length in range(target.pick(2, 300))]
    check_prefill(fused, target, [*decodes, (0, target.pick(128, 2048)), *decodes], 2, 1, 16, 64)


@pytest.mark.parametrize(
    ("lengths", "rank", "sms", "hides"),
    [([1, 400, 70, 3], 32, 6, False), ([250, 1, 170], 32, 6, True), ([1, 1, 1200], 512, 20, False)],
    ids=["ragged", "from-a-first", "more-splits-than-a-merge-tile"],
)
def test_latent_decode_deals_splits_by_length(fused, target, lengths, rank, sms, hides, monkeypatch):
    if target.device == "cpu":
        monkeypatch.setattr("baton_kernel.latent_decode.fused.sm_count", lambda device: sms)
        monkeypatch.setattr("baton_kernel.latent_decode.fused._SEARCH_BLOCK", require("triton.language").constexpr(2))
    lengths = lengths * target.pick(1, 200 if rank == 32 else 1)
    cache, _, *pages = paged_sequences(target, lengths, 1, 16, rank + 16)
    q_latent, q_rope = target.randn(len(lengths), 5, rank + 16).split([rank, 16], dim=2)
    inputs = q_latent, q_rope, cache, *pages, 2 * rank**-0.5, pages[2] // 5 if hides else None
    target.assert_close(fused.latent_decode(*inputs), REFERENCE.latent_decode(*inputs))


def test_latent_prefill_starts_and_resumes(fused, target):
    q, expanded, k_rope = target.randn(12, 2, 24), target.randn(80, 2, 16 + 32), target.randn(80, 8)
    pieces = target.indices([0, 5, 1, 8, 5, 4, 0, 76, 76, 4, 100, 0, 27, 0]).view(7, 2)
    out, log_totals = target.randn(12, 2, 32), 4 + torch.randn(12, 2, device=target.device)
    out[8:], log_totals[8:] = torch.nan, torch.nan
    expected = out.clone(), log_totals.clone()
    REFERENCE.latent_prefill(q, expanded, k_rope, pieces, 9, 0.2, *expected)
    fused.latent_prefill(q, expanded, k_rope, pieces, 9, 0.2, out, log_totals)
    target.assert_close((out, log_totals), expected)


@pytest.mark.parametrize("firsts", [None, [82, 1]], ids=["whole", "from-a-first"])
def test_a_window(fused, target, firsts):
    limits = 11, firsts and target.indices(firsts)
    q, paged = target.randn(9, 4, 16), paged_sequences(target, [90, 6], 2, 6, 16)
    prefill, decode = (q, *paged, target.indices([0, 5, 9]), 0.3, *limits), (q[:2], *paged, 0.3, *limits)
    target.assert_close(fused.prefill_attention(*prefill), REFERENCE.prefill_attention(*prefill))
    target.assert_close(fused.decode_attention(*decode), REFERENCE.decode_attention(*decode))


def test_a_page_past_32_bit_offsets_is_written_and_read(fused, target):
    # Only the pages in use are touched, so on a CPU the KV pool takes no memory.
    block_elements = 2 * 3 * 2 * 16 * 64
    last = 2**31 // block_elements + 1
    kv_pool = torch.empty(
        (last + 1, 2, 3, 2, 16, 64), dtype=target.pick(torch.float16, target.dtype), device=target.device
    )
    qkv, positions = target.randn(5, 8 * 64).to(kv_pool.dtype), target.indices(range(5))
    rope = (qkv, positions, rope_table(5, 64, target.device), None, None, 1e-6, *layer_caches(kv_pool))
    table = torch.tensor([[0], [last]], dtype=torch.int32, device=target.device)

    def attend(kernels, row):
        q = kernels.rope_and_cache(*rope, positions + 16 * table[row].long())
        paged = (*layer_caches(kv_pool), table, target.indices([row]), target.indices([5]))
        prefilled = kernels.prefill_attention(q, *paged, target.indices([0, 5]), 0.125)
        return prefilled, kernels.decode_attention(q[-1:], *paged, 0.125), kv_pool[table[row], :, 1, :, :5]

    torch.testing.assert_close(attend(fused, 1), attend(REFERENCE, 0), atol=2e-2, rtol=2e-2)

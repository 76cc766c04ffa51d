"""The Triton kernels of GQA and MLA, against their references."""

import math
import random
from itertools import accumulate
from unittest.mock import Mock

import pytest
import torch

from support.gpus import pretending
from support.stages import require
from unit.kernels.cases import REFERENCE, Target, layer_caches, paged_sequences, rope_table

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


@pytest.mark.parametrize("seed", range(4))
def test_decode_deals_splits_by_what_each_sequence_sees(fused, target, seed, monkeypatch):
    module, chance = require("baton_kernel.decode_attention.fused"), random.Random(seed)
    monkeypatch.setattr(module, "merge_splits", merge := Mock(wraps=module.merge_splits))
    if target.pick(True, False):
        monkeypatch.setattr(module, "sm_count", lambda device: 4)
        monkeypatch.setattr("baton_kernel.flash_decoding._SEARCH_BLOCK", require("triton.language").constexpr(2))
    longest = target.pick(600, 30_000)
    lengths = [chance.randint(1, 32) for _ in range(target.pick(4, 300))]
    lengths.insert(long := chance.randrange(len(lengths)), longest)
    *pages, seen = paged_sequences(target, lengths, 1, 16, 32)
    window, firsts = longest - 70 if seed % 2 else None, seen // 5 if seed // 2 else None
    inputs = 2 * target.randn(len(lengths), 3, 32), *pages, seen, 0.2, window, firsts
    target.assert_close(fused.decode_attention(*inputs), REFERENCE.decode_attention(*inputs))
    used = merge.call_args.args[0].runs[:, 1].tolist()
    assert used.pop(long) >= target.pick(4, 100) and set(used) == {1}


@pytest.mark.stage("integration")
@pytest.mark.parametrize("tiles", [133, 265])  # one more than the SMs, and than the splits
def test_one_long_stream_with_one_kv_head_fills_an_h100(fused, monkeypatch, tiles):
    module = require("baton_kernel.decode_attention.fused")
    monkeypatch.setattr(module, "merge_splits", merge := Mock(wraps=module.merge_splits))
    with pretending("sm_90"):
        check_decode(fused, Target("cpu", torch.float32), [64 * tiles - 5], 2, 1, 16, 24)
    ((_, used),) = merge.call_args.args[0].runs.tolist()
    assert used > 100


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
        monkeypatch.setattr("baton_kernel.flash_decoding._SEARCH_BLOCK", require("triton.language").constexpr(2))
    lengths = lengths * target.pick(1, 200 if rank == 32 else 1)
    cache, _, *pages = paged_sequences(target, lengths, 1, 16, rank + 16)
    q_latent, q_rope = target.randn(len(lengths), 5, rank + 16).split([rank, 16], dim=2)
    inputs = q_latent, q_rope, cache, *pages, 2 * rank**-0.5, pages[2] // 5 if hides else None
    target.assert_close(fused.latent_decode(*inputs), REFERENCE.latent_decode(*inputs))


@pytest.mark.parametrize(
    ("page_size", "hides", "is_fp8"), [(1, False, False), (24, False, True), (16, True, False), (128, False, False)]
)
def test_latent_decode_with_many_heads(fused, target, page_size, hides, is_fp8):
    heads, rank, rope_dim = target.pick((20, 32, 16), (128, 512, 64))
    cache, _, *pages = paged_sequences(target, [150, 3], 1, page_size, rank + rope_dim)
    queries = target.randn(2, heads, rank + rope_dim).split([rank, rope_dim], dim=2)
    cache = cache.to(torch.float8_e4m3fn) if is_fp8 else cache
    inputs = *queries, cache, *pages, 2 * rank**-0.5, pages[2] // 5 if hides else None
    target.assert_close(fused.latent_decode(*inputs), REFERENCE.latent_decode(*inputs))


@pytest.mark.parametrize("splits", [11, 300], ids=["whole-heads", "slices-in-two-tiles"])
def test_splits_merge_by_their_totals(target, splits):
    flash_decoding, out = require("baton_kernel.flash_decoding"), target.randn(2, 2, 20)
    results, log_totals, runs = partials = flash_decoding.empty_partials(out, splits + 1)
    results.normal_()[0], log_totals.normal_(std=4)[0] = torch.nan, torch.nan
    runs.copy_(torch.tensor([[0, 1], [1, splits]]))
    expected = out.clone()  # an only split has written its own output
    expected[1] = (results[1:] * (math.log(2) * log_totals[1:]).softmax(0)[..., None]).sum(0)
    flash_decoding.merge_splits(partials, out)
    target.assert_close(out, expected)


def test_queries_beyond_fp16_stay_finite_over_an_fp8_cache(fused, target):
    *caches, table, rows, lengths = paged_sequences(target, [37], 1, 16, 32)
    q = target.randn(1, 2, 32)
    q[0, :, 0] = torch.finfo(q.dtype).max ** 0.25 * torch.tensor([1, -1], device=q.device)
    caches[0][table[rows[0], 0], 0, 3:5, 0] = torch.tensor([8, -8], dtype=q.dtype, device=q.device)
    inputs = q, *(cache.to(torch.float8_e4m3fn) for cache in caches), table, rows, lengths, 0.2
    target.assert_close(fused.decode_attention(*inputs), REFERENCE.decode_attention(*inputs))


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


@pytest.mark.parametrize("block", [4, 12, 96])
def test_tokens_of_a_block_see_each_other(fused, target, block):
    q, paged = target.randn(96 + block, 6, 16), paged_sequences(target, [2 * block, 192], 2, 12, 16)
    inputs = q, *paged, target.indices([0, block, 96 + block]), 0.3
    target.assert_close(
        fused.prefill_attention(*inputs, block=block), REFERENCE.prefill_attention(*inputs, block=block)
    )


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

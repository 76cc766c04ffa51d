from itertools import accumulate

import pytest
import torch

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
    inputs = (q, *paged, target.indices([0, *accumulate(new)]), max(new), head_dim**-0.5)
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


def test_a_page_past_32_bit_offsets_is_written_and_read(fused, target):
    # Only the pages in use are touched, so on a CPU the arena takes no memory.
    block_elements = 2 * 3 * 2 * 16 * 64
    last = 2**31 // block_elements + 1
    arena = torch.empty(
        (last + 1, 2, 3, 2, 16, 64), dtype=target.pick(torch.float16, target.dtype), device=target.device
    )
    qkv, positions = target.randn(5, 8 * 64).to(arena.dtype), target.indices(range(5))
    rope = (qkv, positions, rope_table(5, 64, target.device), None, None, 1e-6, *layer_caches(arena))
    table = torch.tensor([[0], [last]], dtype=torch.int32, device=target.device)

    def attend(kernels, row):
        q = kernels.rope_and_cache(*rope, positions + 16 * table[row].long())
        paged = (*layer_caches(arena), table, target.indices([row]), target.indices([5]))
        prefilled = kernels.prefill_attention(q, *paged, target.indices([0, 5]), 5, 0.125)
        return prefilled, kernels.decode_attention(q[-1:], *paged, 0.125), arena[table[row], :, 1, :, :5]

    torch.testing.assert_close(attend(fused, 1), attend(REFERENCE, 0), atol=2e-2, rtol=2e-2)

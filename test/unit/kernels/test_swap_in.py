"""HiSparse's swap-in: against its reference, against a plain LRU cache, and as sparse attention reads its result."""

import random

import pytest
import torch

from baton.layers.attention.sparse import swapped_in
from baton_kernel.paged_field import Places
from baton_kernel.sparse_attention.reference import KeySet
from baton_kernel.swap_in.reference import EMPTY, MAX_RUN_TOKENS, HotBuffer
from unit.kernels.cases import REFERENCE, Target, same_bits
from unit.kernels.test_fused_sparse import FP8, field_for, places_at

CPU = Target("cpu", torch.float32)


def buffer_for(field, rows, slots):
    keys = torch.full((rows, slots, field.cache.shape[2]), torch.nan).to(field.cache.device, field.cache.dtype)
    numbers = torch.full((rows, slots), EMPTY, dtype=torch.int32, device=keys.device)
    return HotBuffer(keys, numbers, torch.zeros_like(numbers), numbers.new_zeros((rows, 2), dtype=torch.int64))


def chosen_at_random(field, places, count):
    scores = torch.randn(len(places.rows), field.capacity, device=places.rows.device)
    return KeySet(field, REFERENCE.top_k(scores, places, field, count))


@pytest.mark.parametrize(
    ("is_window", "ratio", "dtype", "first"), [(False, 1, None, None), (False, 4, FP8, 5), (True, 1, None, None)]
)
def test_steps_with_drafts_leave_what_the_reference_does(target, fused, is_window, ratio, dtype, first):
    """Keys are written anew after a rejection, a row's tokens want more than it holds, and the last has no buffer."""
    count, slots, dim = target.pick((5, 9, 24), (2048, 4100, 576))
    chance, ends = random.Random(0), [0, 3 * count * ratio, 2 * count * ratio]
    field = field_for(target, places_at(target, [ends[1] + 60] * 3), dim, ratio=ratio, dtype=dtype)
    ours, theirs = (buffer_for(field, 2, slots) for _ in range(2))
    for lengths in ((1, 1, 1), (2, 4, 1), (1, 1, 2), (3, 2, 1), (1, 1, 1)):
        tokens = [(row, ends[row] + n) for row, length in enumerate(lengths) for n in range(length)]
        firsts = first and target.indices([first * (row == 1) for row, _ in tokens])
        places = Places(*(target.indices(column) for column in zip(*tokens, strict=True)), firsts)
        field.write(places, target.randn(len(tokens), dim))
        keys = KeySet(field, window=count) if is_window else chosen_at_random(field, places, count)
        hot = swapped_in(fused, keys, places, ours)
        assert torch.equal(hot.slots, REFERENCE.swap_in(keys, places, theirs))
        assert same_bits(ours.keys, theirs.keys) and all(map(torch.equal, ours[1:], theirs[1:]))
        numbers = keys.numbers(places)
        assert torch.equal(hot.read(places, numbers, slice(None)), field.read(places.rows, numbers))
        ends = [end + chance.randint(1, length) for end, length in zip(ends, lengths, strict=True)]
    assert (ours.counts[1] > 0).all()


def test_a_long_run_and_a_buffer_of_several_tiles(target, fused):
    places = Places(target.indices([0] * 19), target.indices(range(2100, 2119)))
    field = field_for(target, places_at(target, [2120]), 8, page_size=64)
    ours, theirs = (buffer_for(field, 1, 2050) for _ in range(2))
    for buffer in (ours, theirs):
        buffer.numbers[0] = torch.arange(2050, device=target.device)
        buffer.ages[0] = torch.arange(2050, device=target.device) // 1024  # so the first victims lie in the last tile
    keys = chosen_at_random(field, places, 40)
    slots = fused.swap_in(keys, places, ours)
    assert torch.equal(slots, REFERENCE.swap_in(keys, places, theirs)) and all(map(torch.equal, ours[1:], theirs[1:]))
    assert (slots[:MAX_RUN_TOKENS] >= 0).all() and (slots[MAX_RUN_TOKENS:] == -1).all()


@pytest.mark.parametrize("seed", range(3))
def test_it_misses_exactly_when_an_lru_cache_would(seed):
    chance, places, held, misses = random.Random(seed), places_at(CPU, [20]), [], 0
    buffer = buffer_for(field := field_for(CPU, places, 4), 1, 5)
    for _ in range(60):
        number = chance.randrange(9)
        misses += number not in held
        held = [*(each for each in held if each != number), number][-5:]
        REFERENCE.swap_in(KeySet(field, torch.tensor([[number]], dtype=torch.int32)), places, buffer)
        assert set(buffer.numbers[0].tolist()) - {EMPTY} == set(held)
    assert buffer.counts.tolist() == [[60 - misses, misses]]


@pytest.mark.parametrize("dtype", [None, FP8])
def test_attention_reads_the_buffer_and_only_the_rest_from_the_field(target, fused, dtype):
    heads, dim, count = target.pick((3, 32, 6), (64, 512, 512))
    places = places_at(target, [8 * count, 8 * count])
    recent = KeySet(field_for(target, places, dim, dtype=dtype), window=4)
    chosen = chosen_at_random(field_for(target, places, dim, ratio=4, dtype=dtype), places, count)
    arguments = target.randn(2, heads, dim), None, places, 0.2, None
    expected = fused.sparse_attention(*arguments, recent, chosen)
    sets = [swapped_in(REFERENCE, keys, places, buffer_for(keys.field, 1, count)) for keys in (recent, chosen)]
    for keys in sets:
        keys.field.cache.view(torch.uint8)[keys.field.table[0].long()] = 0xFF
    assert torch.equal(fused.sparse_attention(*arguments, *sets), expected)
    target.assert_close(REFERENCE.sparse_attention(*arguments, *sets), expected)

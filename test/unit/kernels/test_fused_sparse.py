"""The kernels of sparse and compressed attention, and of hyper-connections, against their references.

Every slot that no token may see holds NaN.
"""

from contextlib import nullcontext

import pytest
import torch

from baton.core.arithmetic import cdiv
from baton_kernel.paged_field import PagedField, Places
from baton_kernel.rotate_heads.reference import HeadNorm, Rope
from baton_kernel.sparse_attention.reference import KeySet
from baton_kernel.stream_weights.reference import HyperConnection
from support.gpus import pretending
from unit.kernels.cases import REFERENCE, rope_table

FP8 = torch.float8_e4m3fn


def places_at(target, positions, firsts=None):
    """Each token has a row of its own."""
    return Places(target.indices(range(len(positions))), target.indices(positions), firsts and target.indices(firsts))


def field_for(target, places, dim, page_size=6, ratio=1, window=None, dtype=None):
    """A field on scattered pages, with the keys that these tokens may see."""
    lengths = (places.positions + 1).tolist()
    pages, slots = cdiv(max(lengths), page_size), cdiv(page_size, ratio)
    pool = torch.full((1 + len(lengths) * pages, 2, slots, dim), torch.nan).to(target.device, dtype or target.dtype)
    table = (1 + torch.randperm(len(lengths) * pages)).view(-1, pages).to(target.device, torch.int32)
    field = PagedField(pool[:, 1], table, page_size, ratio)
    for row, length in enumerate(lengths):
        first = max(0 if places.firsts is None else int(places.firsts[row]), length - (window or length))
        positions = torch.arange(first, length, device=target.device)
        field.write(Places(torch.full_like(positions, row), positions), target.randn(len(positions), dim))
    return field


def copy_of(field):
    return field and field._replace(cache=field.cache.clone())


def assert_same_cache(target, actual, expected):
    tolerance = 0.13 if actual.cache.dtype == FP8 else 2e-5 if target.dtype == torch.float32 else 2e-2
    torch.testing.assert_close(
        actual.cache.float(), expected.cache.float(), atol=tolerance, rtol=tolerance, equal_nan=True
    )


@pytest.mark.parametrize(
    ("heads", "start", "interleaved", "is_inverse", "norm", "ratio", "dtype"),
    [
        (3, 24, True, False, "unweighted", None, None),
        (5, 24, True, True, None, None, None),
        (1, 0, False, False, "layer", 1, FP8),
        (1, 24, False, False, "partial", 1, None),
        (1, 24, True, False, "whole", 4, None),
    ],
)
def test_rotate_heads(target, fused, heads, start, interleaved, is_inverse, norm, ratio, dtype):
    places, x = places_at(target, [0, 3, 7, 8, 35]), target.randn(5, heads + 1, 40)[:, 1:]
    rope = Rope(rope_table(40, 16, target.device), start, interleaved, is_inverse)
    gains = {
        "unweighted": (),
        "layer": target.randn(2, 40),
        "partial": target.randn(1, 24),
        "whole": target.randn(1, 40),
    }
    norm = norm and HeadNorm(1e-6, *gains[norm])
    theirs = copy_of(ours := ratio and field_for(target, places, 40, ratio=ratio, dtype=dtype))
    expected = REFERENCE.rotate_heads(x, places, rope, norm, theirs)
    target.assert_close(fused.rotate_heads(x, places, rope, norm, ours), expected, magnitude=4)
    if ratio:
        assert_same_cache(target, ours, theirs)


@pytest.mark.parametrize(("ratio", "firsts", "dtype"), [(1, None, None), (1, [0, 2, 60], FP8), (4, None, None)])
def test_index_scores(target, fused, ratio, firsts, dtype):
    heads, dim, longest = target.pick((5, 24, 150), (64, 128, 9000))
    places = places_at(target, [0, 6, longest], firsts)
    keys = field_for(target, places, dim, ratio=ratio, dtype=dtype)
    arguments = target.randn(3, heads, dim), target.randn(3, heads + 1)[:, 1:], places, keys
    actual, expected = fused.index_scores(*arguments), REFERENCE.index_scores(*arguments)
    for token, (first, stop) in enumerate(zip(*keys.visible(places), strict=True)):
        target.assert_close(actual[token, first:stop], expected[token, first:stop], magnitude=heads)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", ["spread", "close", "tied", "negative", "not finite"])
def test_top_k_chooses_exactly_what_a_stable_sort_does(target, fused, kind):
    count, longest = target.pick((9, 2100), (2048, 70_000))
    places = places_at(target, [0, count - 1, count, count + 40, longest], [0, 0, 0, 7, 3])
    scores = torch.randn(5, longest + 5, device=target.device)
    if kind == "not finite":
        for start, value in enumerate((torch.nan, -torch.nan, torch.inf, -torch.inf)):
            scores[:, start :: longest // 2] = value
    zeros = (scores / 7).round()  # of both signs
    scores = {"close": 1 + scores * 1e-6, "tied": zeros, "negative": -scores.abs() - 1}.get(kind, scores)
    keys = PagedField(None, None, 16, 1)
    chosen = fused.top_k(scores, places, keys, count)
    assert torch.equal(chosen, REFERENCE.top_k(scores, places, keys, count))
    assert (chosen >= 0).sum(1).tolist() == [1, count, count, count, count]


@pytest.mark.parametrize("gpu", [None, "sm_90"])  # a GPU's many SMs make a few tokens split their keys
@pytest.mark.parametrize(("firsts", "dtype"), [(None, None), ([0, 4, 20], FP8)])
def test_attention_over_chosen_latents(target, fused, firsts, dtype, gpu):
    heads, rank, rope, count = target.pick((3, 24, 8, 260 if gpu else 9), (128, 512, 64, 2048))
    places = places_at(target, [0, 30, 2 * count + 20], firsts)
    field = field_for(target, places, rank + rope, dtype=dtype)
    chosen = REFERENCE.top_k(torch.randn(3, field.capacity, device=target.device), places, field, count)
    q = target.randn(heads, 3, rank).transpose(0, 1), target.randn(3, heads, rope)
    arguments = *q, places, rank**-0.5, None, KeySet(field, chosen)
    with pretending(gpu) if gpu and target.device == "cpu" else nullcontext():
        target.assert_close(fused.sparse_attention(*arguments), REFERENCE.sparse_attention(*arguments))


@pytest.mark.parametrize(("ratio", "count"), [(None, None), (4, 5), (16, None)])
def test_attention_over_a_window_and_compressed_keys(target, fused, ratio, count):
    heads, dim, window, longest = target.pick((18, 24, 10, 300), (64, 512, 128, 9000))
    places, compressed = places_at(target, [0, 2, 15, longest]), None
    recent = KeySet(field_for(target, places, dim, window=window), window=window)
    if ratio:
        field = field_for(target, places, dim, ratio=ratio)
        scores = torch.randn(4, field.capacity, device=target.device)
        compressed = KeySet(field, count and REFERENCE.top_k(scores, places, field, count))
    arguments = target.randn(4, heads, dim), None, places, dim**-0.5, target.randn(heads).float(), recent, compressed
    target.assert_close(fused.sparse_attention(*arguments), REFERENCE.sparse_attention(*arguments))


@pytest.mark.parametrize(("ratio", "pairs"), [(4, 2), (3, 2), (16, 1)])
def test_compress_pools_cached_and_new_tokens(target, fused, ratio, pairs):
    dim, before = target.pick(24, 512), places_at(target, [0, 5 * ratio + 1])
    ours = [field_for(target, before, dim, window=ratio * pairs + 3) for _ in range(2 * pairs)]
    theirs = list(map(copy_of, ours))
    spans = range(ratio + 1), range(5 * ratio - 1, 5 * ratio + 2)
    places = Places(
        target.indices([row for row, span in enumerate(spans) for _ in span]), target.indices([*spans[0], *spans[1]])
    )
    inputs, bias = target.randn(len(places.rows), 1 + 2 * pairs, dim)[:, 1:], target.randn(ratio, pairs * dim).float()
    expected = REFERENCE.compress(inputs, bias, places, theirs)
    target.assert_close(fused.compress(inputs, bias, places, ours), expected)
    assert int(expected.any(1).sum()) == 2
    for fields in zip(ours, theirs, strict=True):
        assert_same_cache(target, *fields)


@pytest.mark.parametrize(("streams", "only_reads"), [(4, False), (3, False), (4, True)])
def test_hyper_connections(target, fused, streams, only_reads):
    tokens, hidden = target.pick((18, 150), (300, 7168))
    x, outputs = target.randn(tokens, streams * hidden + 8)[:, 8:], streams if only_reads else streams * (2 + streams)
    weight, bias, scales = (target.randn(*shape).float() for shape in ((outputs, x.shape[1]), (outputs,), (3,)))
    connection = HyperConnection(weight / x.shape[1] ** 0.5, bias, scales, streams, 1e-6, 1e-6, 5)
    weights = REFERENCE.stream_weights(x, connection)
    torch.testing.assert_close(fused.stream_weights(x, connection), weights, atol=2e-5, rtol=1e-4)
    arguments = x, weights[:, :, None]
    if not only_reads:
        mixing, gains = weights[:, 2 * streams :].unflatten(1, (streams, -1)), weights[:, streams : 2 * streams]
        arguments = x, mixing, target.randn(tokens, hidden), gains
    target.assert_close(fused.mix_streams(*arguments), REFERENCE.mix_streams(*arguments))

"""Each back end against dense attention, on a cache that is NaN wherever no query looks."""

from contextlib import nullcontext
from dataclasses import replace
from importlib import import_module
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from baton.core.arithmetic import cdiv
from baton.device.platforms import GraphCapture
from baton.layers.attention.backends import open_attention
from baton.layers.attention.base import AttentionShape, MlaShape, prepare, upload_metadata
from baton.layers.attention.mla import MlaBackend
from support.stages import require
from unit.attention.dense import FP8, Step
from unit.attention.launches import deepseek_launches
from unit.executor import flashinfer_double


@pytest.fixture(params=["torch_native", "triton"])
def name(request):
    if request.param == "triton":
        require("triton")
    return request.param


def gqa_shape(target, heads, kv_heads, head_dim, fp8=False, window=None):
    scale = 1.7 * head_dim**-0.5
    return AttentionShape(heads, kv_heads, head_dim, target.dtype, FP8 if fp8 else target.dtype, scale, window)


def mla_shape(target, heads, fp8=False):
    mla = target.pick(MlaShape(48, 16, 8, 12), MlaShape(512, 128, 64, 128))
    return replace(gqa_shape(target, heads, 1, mla.nope_dim + mla.rope_dim, fp8), mla=mla)


def check(target, backend, step):
    attend, expected = prepare(backend, step.sequences), step.expected()
    target.assert_close(attend(*step.inputs), expected, magnitude=2)


def check_named(target, name, shape, spans, page_size, firsts=None):
    step = Step(shape, spans, page_size, target.device, firsts)
    check(target, open_attention(name, shape, step.table, page_size), step)


@pytest.mark.parametrize(
    ("page_size", "heads", "head_dim", "fp8", "window"),
    [
        (1, 2, 16, True, None),
        (4, 3, 16, False, 1),
        (6, 2, 256, True, 7),
        (16, 1, 32, False, 70),
        (6, 1, 16, False, 500),
    ],
)
def test_a_mixed_step(target, name, page_size, heads, head_dim, fp8, window):
    spans = target.pick([(0, 1), (150, 1), (0, 9), (83, 20)], [(0, 1), (5000, 1), (0, 700), (1083, 300), (499, 2)])
    kv_heads = target.pick(1, 4)
    check_named(target, name, gqa_shape(target, heads * kv_heads, kv_heads, head_dim, fp8, window), spans, page_size)


@pytest.mark.parametrize("window", [5, 210])
def test_a_chunk_longer_than_the_window(target, name, window, monkeypatch):
    """The narrow window hides whole tiles from some queries, and the wide one leaves tiles that need no mask."""
    monkeypatch.setattr("baton.layers.attention.torch_native._MAX_QUERIES", 50)
    check_named(target, name, gqa_shape(target, 1, 1, 16, window=window), [(180, 140)], 4)


@pytest.mark.parametrize("window", [None, 90])
def test_nothing_before_the_first_visible_position_is_read(target, name, window):
    """With the window, either limit is the nearer one for some sequences, and the last one's queries meet both."""
    spans, firsts = [(9, 1), (200, 1), (150, 1), (7, 3), (170, 4), (100, 30)], [9, 33, 101, 7, 5, 27]
    check_named(target, name, gqa_shape(target, 2, 1, 16, window=window), spans, 6, firsts)


def test_work_follows_the_window_and_not_the_length(target, name):
    """The sequences grow by 2**30 tokens, whose blocks would lie outside the KV pool."""
    shape, page_size, skipped = gqa_shape(target, 4, 2, 16, window=20), 1024, 2**30
    step = Step(shape, [(90, 1), (70, 9)], page_size, target.device)
    table = torch.cat((step.table.new_full((len(step.table), skipped // page_size), 2**30), step.table), dim=1)
    near = step.sequences
    step.sequences = replace(near, lengths=near.lengths + skipped, device_lengths=near.device_lengths + skipped)
    check(target, open_attention(name, shape, table, page_size), step)


@pytest.mark.parametrize(("page_size", "heads", "fp8"), [(1, 4, False), (4, 16, True), (6, 20, False), (16, 128, True)])
def test_mla_decode(target, name, page_size, heads, fp8):
    spans = target.pick([(0, 1), (69, 1)], [(0, 1), (63, 1), (64, 1), (9000, 1), (700, 1)])
    check_named(target, name, mla_shape(target, heads, fp8), spans, page_size)


def open_mla(name, step, chunk_tokens):
    """Returns the back end, and its MLA kernels, which record their calls."""
    shape, table = step.shape, step.table
    real = open_attention(name, shape, table, step.page_size)._kernels
    kernels = Mock(wraps=real, chunk_tokens=chunk_tokens, min_heads=1)
    return MlaBackend(shape, table, step.page_size, kernels), kernels


@pytest.mark.parametrize(("page_size", "fp8", "chunk_tokens"), [(1, False, 13), (6, True, 32), (16, False, 1000)])
def test_mla_prefill_merges_chunks_of_bounded_size(target, name, page_size, fp8, chunk_tokens, monkeypatch):
    monkeypatch.setattr("baton.layers.attention.torch_native._MAX_MLA_QUERIES", 16)
    spans = target.pick([(5, 1), (0, 3), (30, 2), (21, 40), (0, 7)], [(5, 1), (0, 3), (900, 2), (1500, 300), (0, 700)])
    step = Step(mla_shape(target, target.pick(2, 16), fp8), spans, page_size, target.device)
    backend, kernels = open_mla(name, step, chunk_tokens)

    check(target, backend, step)

    sizes = [call.args[0].keys.sum() for call in kernels.mha.call_args_list]
    assert sum(sizes) == sum(sum(spans[index]) for index in (1, 3, 4)), "two queries over a context are absorbed"
    assert max(sizes) <= chunk_tokens and len(sizes) == cdiv(sum(sizes), chunk_tokens)


def test_both_mla_paths_start_at_the_first_visible_position(target, name):
    chunk = target.pick(40, 400)  # long enough for the MHA path, which a wider latent makes dearer
    spans, firsts = [(9, 1), (190, 1), (50, 2), (41, 3), (30, chunk)], [9, 45, 13, 41, 11]
    step = Step(mla_shape(target, 2), spans, 6, target.device, firsts)
    backend, kernels = open_mla(name, step, 32)
    check(target, backend, step)
    assert [call.args[0].counts.tolist() for call in kernels.absorbed.call_args_list] == [[1, 1], [2]]
    assert sum(call.args[0].keys.sum() for call in kernels.mha.call_args_list) == 3 + 19 + chunk


@pytest.mark.parametrize("is_mla", [False, True], ids=["gqa", "mla"])
def test_sequences_may_share_a_row(target, name, is_mla):
    shape = mla_shape(target, 2) if is_mla else gqa_shape(target, 2, 1, 16)
    step = Step(shape, [(14, 3), (2, 1)], 16, target.device)
    step.sequences = step.one_for_each_query()
    check(target, open_attention(name, shape, step.table, 16), step)


def test_mla_prefill_of_many_tiles_in_each_chunk(target, name):
    step = Step(mla_shape(target, target.pick(1, 128)), [(90, target.pick(140, 1400))], 4, target.device)
    check(target, open_mla(name, step, target.pick(150, 600))[0], step)


def test_absorbed_prefill_takes_a_bounded_number_of_queries_at_once(target, name):
    step = Step(mla_shape(target, 2), [(20, 3), (0, 4), (25, 2), (30, 2), (17, 3)], 6, target.device)
    backend, kernels = open_mla(name, step, 16)
    check(target, backend, step)
    assert [call.args[0].counts.tolist() for call in kernels.absorbed.call_args_list] == [[3, 2], [2, 3]]


@pytest.mark.parametrize("is_mla", [False, True], ids=["window", "mla"])
@pytest.mark.parametrize("firsts", [None, [70, 1]], ids=["whole", "from-a-first"])
def test_a_graph_follows_the_positions_on_the_device(target, is_mla, firsts):
    require("triton")
    shape = mla_shape(target, 16) if is_mla else gqa_shape(target, 4, 2, 64, window=100)
    step = Step(shape, [(target.pick(140, 3000), 1), (2, 1)], 16, target.device, firsts)
    real, ones = step.sequences, step.sequences.counts
    padding = upload_metadata(step.table.device, real.rows, ones, ones, firsts and 0 * ones)
    attend = open_attention("triton", shape, step.table, 16).decode(padding, in_graph=True)
    outputs = []

    def launch():
        outputs.append(attend(*step.inputs))

    replay = GraphCapture()(launch) if target.device == "cuda" else launch
    padding.device_lengths.copy_(real.device_lengths)
    if firsts:
        padding.device_firsts.copy_(real.device_firsts)
    replay()
    target.assert_close(outputs[-1], step.expected(), magnitude=2)


@pytest.fixture
def flashinfer(target, monkeypatch):
    """It also gets the small batches that would go to Baton's own kernel."""
    with nullcontext() if target.device == "cuda" else flashinfer_double.standing_in():
        library = require("flashinfer")
        monkeypatch.setattr(import_module(flashinfer_double.ADAPTER), "MIN_PLANNED_BATCH", 1)
        yield library


@pytest.mark.parametrize("fp8", [False, True])
def test_flashinfer_runs_a_mixed_step(target, flashinfer, fp8):
    require("triton")
    target = target.pick(target, replace(target, dtype=torch.bfloat16))  # FlashInfer has no fp32
    check_named(target, "flashinfer", gqa_shape(target, 4, 2, 64, fp8), [(30, 1), (20, 5)], 16)


def test_a_flashinfer_graph_holds_more_pages_than_the_table(target, flashinfer):
    target = target.pick(target, replace(target, dtype=torch.bfloat16))
    step = Step(gqa_shape(target, 4, 2, 64), [(30, 4)], 16, target.device)
    backend, sequences = open_attention("flashinfer", step.shape, step.table, 16), step.one_for_each_query()
    for size in (3, 4, 2):
        q, *caches = step.inputs
        out = backend.decode(sequences[:size], in_graph=True)(q[:size], *caches)
        target.assert_close(out, step.expected()[:size], magnitude=2)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "planned_graphs"),
    [(32, 8, 128, [1024, 512, 256]), (64, 8, 128, [512, 256]), (24, 4, 256, [512, 256]), (64, 2, 128, [])],
)
def test_flashinfer_plans_fit_its_workspace(target, flashinfer, heads, kv_heads, head_dim, planned_graphs):
    require("triton")
    shape = gqa_shape(replace(target, dtype=torch.bfloat16), heads, kv_heads, head_dim)
    table = torch.zeros((1, 2048), dtype=torch.int32, device=target.device)
    backend = open_attention("flashinfer", shape, table, 16)

    def sequences(size, length, count):
        return upload_metadata(table.device, *np.tile([[0], [length], [count]], size), None)

    for count in (2, 8, 136, 2000):  # a short chunk after a long prefix is split the most
        backend.prefill(sequences(1, 32_768, count))
    for size in (1024, 512, 256):
        backend.decode(sequences(size, 100, 1), in_graph=True)
    assert list(backend._graph_decodes) == planned_graphs


def test_flashinfer_plans_without_visiting_each_sequence(target, flashinfer, monkeypatch):
    require("triton")
    table = torch.zeros((1, 8), dtype=torch.int32, device=target.device)
    backend = open_attention("flashinfer", gqa_shape(replace(target, dtype=torch.bfloat16), 4, 2, 64), table, 16)
    sequences = upload_metadata(table.device, *np.tile([[0], [100], [1]], 64), None)
    backend.decode(sequences)
    monkeypatch.setattr(torch.Tensor, "__iter__", lambda tensor: pytest.fail("it walks a tensor in Python"))
    assert callable(backend.decode(sequences))


def test_flashinfer_refuses_first_visible_positions(target, flashinfer):
    step = Step(gqa_shape(target, 4, 2, 64), [(30, 1)], 16, target.device, firsts=[3])
    with pytest.raises(AssertionError, match="from its start"):
        open_attention("flashinfer", step.shape, step.table, 16).decode(step.sequences)


@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, FP8])
@pytest.mark.parametrize(("cached", "new"), [(0, 512), (0, 8192), (4000, 512)])
def test_a_deepseek_prompt_takes_two_launches_a_layer(cache_dtype, cached, new):
    assert deepseek_launches("triton", cache_dtype, cached, new) == ["_expand_latents", "_attend_chunk"]


@pytest.mark.parametrize("is_mla", [False, True])
def test_a_mixed_step_fills_the_output_that_it_is_given(target, name, is_mla):
    shape = mla_shape(target, 4) if is_mla else gqa_shape(target, 4, 2, 32)
    step = Step(shape, [(20, 1), (0, 9), (30, 2)], 4, target.device)
    attend = prepare(open_attention(name, shape, step.table, 4), step.sequences)
    out = step.inputs[0].new_full(step.expected().shape, torch.nan)
    assert attend(*step.inputs, out) is out
    target.assert_close(out, step.expected(), magnitude=2)

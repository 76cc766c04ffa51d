"""The `fa3` back end against dense attention: on a CPU through the library's own Python layer, and on a GPU."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from baton.device.platforms import GraphCapture
from baton.layers.attention.backends import obstacle, open_attention, suits
from baton.layers.attention.base import MlaShape, prepare, upload_metadata
from baton.selection.selector import Selector
from support.commands import ROOT
from support.inline import InlineEngine
from support.oracle import oracle_for, random_prompt
from support.planted import plant
from support.stages import missing, require
from unit.attention import fa3_double
from unit.attention.dense import FP8, Step
from unit.attention.launches import deepseek_launches
from unit.attention.test_backends import check, gqa_shape
from unit.executor.test_gpu_path import replay_by_calling
from unit.kernels.cases import Target

INTEGRATION = pytest.mark.stage("integration")
pytestmark = pytest.mark.timeout(1200)  # the first test installs the wheel


@pytest.fixture(scope="module")
def double():
    require("triton")
    with fa3_double.standing_in() as calls:
        yield calls


@pytest.fixture(
    params=[
        pytest.param(Target("cpu", torch.float16), id="double", marks=INTEGRATION),
        pytest.param(Target("cuda", torch.bfloat16), id="gpu", marks=pytest.mark.stage("1-gpu")),
    ]
)
def target(request):
    if request.param.device == "cpu":
        request.getfixturevalue("double")
    elif not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9:
        missing("fa3 runs only on Hopper")
    return request.param


@pytest.fixture
def library(target, monkeypatch):
    """The library's entry point, which records its calls."""
    adapter = require("baton.layers.attention.fa3")
    monkeypatch.setattr(adapter, "flash_attn_with_kvcache", Mock(wraps=adapter.flash_attn_with_kvcache))
    return adapter.flash_attn_with_kvcache


def mla_shape(target, heads, fp8=False):
    return replace(gqa_shape(target, heads, 1, 192, fp8), mla=MlaShape(512, 128, 64, 128))


def opened(step):
    assert suits("fa3", step.shape, "prefill")
    return open_attention("fa3", step.shape, step.table, step.page_size)


def test_the_double_has_the_pinned_release():
    assert fa3_double.PINS.read_text() in (ROOT / "constraints.txt").read_text()


@INTEGRATION
def test_the_wheel_names_the_torch_that_it_needs(double, monkeypatch):
    hopper = Mock(limits=Mock(target="sm_90"))
    monkeypatch.setattr(torch, "__version__", "2.13.0+cu130")
    assert obstacle("fa3", hopper) is None
    monkeypatch.setattr(torch, "__version__", "2.14.1+cu130")
    assert obstacle("fa3", hopper) == "needs a release of sglang-kernel for torch 2.14.1"


@pytest.mark.parametrize(
    ("page_size", "group", "head_dim", "window"),
    [
        (1, 1, 64, None),
        (16, 4, 128, None),
        (128, 8, 128, None),  # whole tiles, which FA3 would like to load by TMA
        (6, 7, 80, 1),
        (16, 2, 256, 70),
        (256, 3, 96, 500),
    ],
)
def test_a_mixed_step_reads_nothing_beyond_a_length_or_behind_a_window(
    target, library, page_size, group, head_dim, window
):
    spans = target.pick([(0, 1), (150, 1), (0, 90), (83, 20)], [(0, 1), (5000, 1), (0, 700), (1083, 300), (499, 2)])
    step = Step(gqa_shape(target, 2 * group, 2, head_dim, window=window), spans, page_size, target.device)
    out = step.inputs[0].new_full(step.inputs[0].shape, torch.nan)
    assert prepare(opened(step), step.sequences)(*step.inputs, out) is out
    target.assert_close(out, step.expected(), magnitude=2)
    assert library.call_count == 2


def test_a_short_chunk_after_a_long_prefix_is_split(target, library):
    step = Step(gqa_shape(target, 8, 1, 128), [(3000, 5)], 16, target.device)
    check(target, opened(step), step)
    assert library.call_args.kwargs["num_splits"] > 1


@pytest.mark.parametrize("page_size", [16, 64])
def test_mla_absorbs_through_qv(target, library, page_size):
    spans = target.pick([(0, 1), (69, 1), (130, 3)], [(0, 1), (63, 1), (64, 1), (9000, 1), (700, 3), (2000, 40)])
    step = Step(mla_shape(target, target.pick(4, 128)), spans, page_size, target.device)
    check(target, opened(step), step)
    assert [call.kwargs["qv"] is not None for call in library.call_args_list] == [True, True]


@pytest.mark.parametrize("is_mla", [False, True], ids=["window", "mla"])
def test_a_graph_follows_the_rows_and_lengths_on_the_device(target, library, is_mla):
    """The host's are wrong throughout. The last two sequences share a row, as those that verify drafts do."""
    shape = mla_shape(target, target.pick(2, 128)) if is_mla else gqa_shape(target, 4, 2, 64, window=100)
    step = Step(shape, [(target.pick(140, 3000), 1), (2, 2)], 16, target.device)
    real, backend, outputs = step.one_for_each_query(), opened(step), []
    padding = upload_metadata(step.table.device, real.rows[[1, 1, 1]], real.counts, real.counts, None)
    attend = backend.decode(padding, in_graph=True)

    def launch():
        outputs.append(attend(*step.inputs))

    replay = GraphCapture()(launch) if target.device == "cuda" else launch
    padding.device_rows.copy_(real.device_rows)
    padding.device_lengths.copy_(real.device_lengths)
    backend.decode(padding, in_graph=True)
    backend.decode(upload_metadata(step.table.device, padding.rows, real.counts, real.counts, None))  # an eager step
    replay()
    target.assert_close(outputs[-1], step.expected(), magnitude=2)
    assert library.called


@pytest.mark.parametrize(
    ("spans", "fp8", "chunk_tokens", "min_pairs", "calls"),
    [
        ([(0, 70)], False, 1000, 1 << 20, 1),
        ([(0, 70)], True, 1000, 1 << 20, 1),
        ([(90, 140)], False, 64, 1 << 20, 4),  # chunks that end in the prefix, among the queries, and with them
        ([(0, 30), (300, 2), (10, 50), (0, 9)], False, 64, 0, 5),  # one is absorbed, and lies between the others
        ([(0, 30), (0, 140), (0, 9)], False, 64, 1 << 20, 1),  # Triton begins and ends what FA3 goes on with
    ],
)
def test_mla_expands_in_chunks(target, library, monkeypatch, spans, fp8, chunk_tokens, min_pairs, calls):
    heads, scale = target.pick((1, 1), (16, 10))
    monkeypatch.setattr("baton.layers.attention.baton_kernels._CHUNK_BYTES", scale * chunk_tokens * heads * 640)
    monkeypatch.setattr("baton.layers.attention.fa3._MIN_PIECE_PAIRS", min_pairs)
    step = Step(mla_shape(target, heads, fp8), [(scale * old, scale * new) for old, new in spans], 16, target.device)
    check(target, opened(step), step)
    assert library.call_count == calls


def test_triton_absorbs_over_an_fp8_cache(target, library):
    step = Step(mla_shape(target, 2, fp8=True), [(200, 2)], 16, target.device)
    check(target, opened(step), step)
    assert not library.called and not suits("fa3", step.shape, "decode")


def test_a_prompt_with_nan_spoils_no_other(target, library, monkeypatch):
    monkeypatch.setattr("baton.layers.attention.fa3._MIN_PIECE_PAIRS", 0)
    step = Step(mla_shape(target, 1), [(0, 20), (0, 9)], 16, target.device)
    step.inputs[1][step.table[step.sequences.rows[1], 0].long()] = torch.nan
    out = opened(step).prefill(step.sequences)(*step.inputs)
    target.assert_close(out[:20], step.expected()[:20], magnitude=2)
    assert out[20:].isnan().all() and library.call_count == 2


def test_layers_with_gaps_are_refused(target):
    step = Step(gqa_shape(target, 4, 2, 64), [(30, 1)], 16, target.device, firsts=[3])
    for plan in (opened(step).prefill, opened(step).decode):
        with pytest.raises(AssertionError, match="gaps"):
            plan(step.sequences)


@INTEGRATION
@pytest.mark.parametrize("batch", [1, 32, 256, 2048])
def test_the_splits_of_wide_mla_decode_take_bounded_memory(double, batch):
    shape, meta = mla_shape(Target("cpu", torch.bfloat16), 128), torch.device("meta")
    table, ones = torch.empty((1, 8192), dtype=torch.int32, device=meta), torch.ones(batch, dtype=torch.int64).numpy()
    attend = open_attention("fa3", shape, table, 16).decode(upload_metadata(meta, 0 * ones, ones, ones, None))
    attend(
        *(table.new_empty(size, dtype=shape.dtype) for size in ((batch, 128, 192), (9, 1, 16, 576), (128, 256, 512)))
    )
    splits = double[-1].num_splits
    assert splits == 1 or 0 < splits * batch * 128 * 512 * 4 <= 256 << 20
    assert 2 * batch * splits >= 132, "a tile has 64 heads, and an H100 132 SMs"


@INTEGRATION
@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, FP8])
@pytest.mark.parametrize(("cached", "new"), [(0, 512), (0, 8192), (4000, 512)])
def test_a_deepseek_prompt_takes_three_launches_a_layer(double, cache_dtype, cached, new):
    launches = deepseek_launches("fa3", cache_dtype, cached, new)
    assert launches[:2] == ["_expand_latents", "attention"] and len(launches) == 3


@INTEGRATION
@pytest.mark.parametrize(
    ("family", "sizes", "kinds"),
    [
        ("gemma3", {}, ["", "window_"]),
        (
            "deepseek_v3",
            {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
            ["mla_"],
        ),
    ],
)
def test_it_passes_the_startup_checks_and_serves(double, checkpoint, monkeypatch, family, sizes, kinds):
    monkeypatch.setattr("baton.layers.attention.backends.obstacle", lambda name, platform: None)
    monkeypatch.setattr("baton.executor.build.choose_own_kernels", lambda *arguments: "triton")
    plant(monkeypatch)  # no fault: the references only stand in for the interpreter
    model, flags = checkpoint(family, **sizes), {"chunked_prefill_size": 16, "cuda_graph_max_bs": 4, "dtype": "float16"}
    engine = InlineEngine(model, replay_by_calling, Selector, attention_backend="fa3", **flags)
    double.clear()
    for _ in ("cold", "with prefix hits"):
        engine.check_greedy(oracle_for(model), [random_prompt(length) for length in (1, 17, 50)], [9, 3, 6], 0.05)
    chosen = {name: choice.implementation for name, choice in engine.worker.kernels.items() if "attention" in name}
    assert chosen == {f"{kind}{phase}_attention": "fa3" for kind in kinds for phase in ("prefill", "decode")}
    assert double and engine.executor.graph_steps and engine.core.counters().cached_tokens

"""The kernels that take runs of tokens, against the same tokens decoded one at a time."""

from copy import copy

import pytest
import torch

from unit.kernels.cases import Target
from unit.kernels.conftest import ON_GPU
from unit.kernels.delta_cases import ODD, QWEN3_NEXT, ConvCase, DeltaCase, RunsCase, Shape
from unit.kernels.test_delta_padding import replayer

pytestmark = pytest.mark.parametrize(
    "target",
    [
        pytest.param(Target("cpu", torch.float32), id="interpreted-fp32"),
        pytest.param(Target("cpu", torch.float16), id="interpreted-fp16", marks=pytest.mark.stage("integration")),
        pytest.param(Target("cuda", torch.bfloat16), id="gpu-bf16", marks=ON_GPU),
        pytest.param(Target("cuda", torch.float32), id="gpu-fp32", marks=ON_GPU),
    ],
    indirect=True,
)

ONE_HEAD = Shape(1, 1, 16, 8)
each_kind = pytest.mark.parametrize("kind", ["reference", "fused"])
each_layer = pytest.mark.parametrize("make_case", [ConvCase, DeltaCase])
each_mode = pytest.mark.parametrize("keeps_all", [False, True], ids=["drafts", "accepted"])


def decode_each_token(case, keeps_all):
    """As `preview`, with the references of one token."""
    state, before = case.state, case.state.memory.clone()
    step, outs, values = copy(case), [], state.values()
    step.state = copy(state)
    for sequence, (start, length) in enumerate(zip(case.starts.tolist(), case.lengths, strict=False)):
        step.state.rows = state.rows[sequence : sequence + 1]
        for token in range(start, start + length):
            step.feed([tensor[token : token + 1] for tensor in case.inputs], [1], decode=True)
            outs.append(step.run("reference"))
            if keeps_all or token == start:
                values[sequence] = state.values()[sequence]
    state.memory.copy_(before)
    return torch.cat(outs), values


def check_runs(case, kind, longest, keeps_all):
    results = RunsCase(case, longest, keeps_all).preview(kind)
    for actual, expected in zip(results, decode_each_token(case, keeps_all), strict=True):
        case.assert_close(actual, expected)


@each_kind
@each_layer
@each_mode
def test_runs_equal_decoding_each_token(target, kind, make_case, keeps_all):
    lengths = target.pick([2, 5, 1], [2, 16, 1, 1, 4, 3, 16])
    check_runs(make_case(target, target.pick(ONE_HEAD, QWEN3_NEXT), lengths), kind, max(lengths), keeps_all)


@each_layer
@pytest.mark.parametrize("shape", [ODD, Shape(1, 1, 128, 40)], ids=["odd", "several-tiles"])
def test_shapes_that_do_not_fill_their_tiles(target, make_case, shape):
    check_runs(make_case(target, shape, [2]), "fused", 3, keeps_all=True)


@each_kind
def test_a_narrow_state_is_rounded_after_every_token(target, kind):
    """Each decay alone is too weak to change an fp16 state, and beta is 0."""
    case = DeltaCase(target, ONE_HEAD, [8], state_dtype=torch.float16)
    (_, a, b), (a_log, dt_bias) = case.inputs, case.weights
    for tensor, value in ((a, 0), (b, -80), (a_log, -8.2), (dt_bias, 0)):
        tensor.fill_(value)
    assert torch.equal(RunsCase(case, 8, keeps_all=True).preview(kind)[1], case.state.values())


def full_of_sevens(tensor, size, **options):
    """Stands in for `new_empty`, whose memory is often zeros."""
    return tensor.new_zeros(size, **options).fill_(7)


@each_kind
@each_layer
@pytest.mark.parametrize("has_row", [False, True], ids=["no-row", "no-blocks"])
def test_padding_may_be_longer_than_a_run_and_come_again(target, kind, make_case, has_row, monkeypatch):
    case = RunsCase(make_case(target, ONE_HEAD, [7, 2]), 2, keeps_all=True)
    case.owners = target.indices([0, 0, 0, 0, 0, 1, 1, 0, 0])
    if has_row:
        case.state.table[case.state.rows[0]] = -1
    else:
        case.state.rows[0] = -1
    before, (expected, _) = case.state.memory.clone(), case.preview("reference")
    monkeypatch.setattr(torch.Tensor, "new_empty", full_of_sevens)

    out = case.run(kind)

    case.state.assert_untouched(before, but_for=[1])
    assert (out[case.owners == 0] == 0).all()
    case.assert_close(out[5:7], expected[5:7])


@each_layer
@each_mode
def test_a_graph_follows_the_runs_on_the_device(target, make_case, keeps_all):
    case = RunsCase(make_case(target, target.pick(ONE_HEAD, QWEN3_NEXT), [1, 1, 1]), 3, keeps_all)
    replay = replayer(case, "fused")
    for owners in ([2, 2, 2], [1, 0, 0]):
        case.owners.copy_(target.indices(owners))
        before, expected = case.state.memory.clone(), case.preview("reference")
        for actual, wanted in zip((replay(), case.state.values()), expected, strict=True):
            case.assert_close(actual, wanted)
        case.state.assert_untouched(before, but_for=sorted(set(owners)))

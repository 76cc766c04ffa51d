"""A padded CUDA graph passes the index -1. Were it to wrap around, it would overwrite the last row's live state."""

import pytest
import torch

from support.stages import in_integration, missing
from unit.kernels.cases import Target
from unit.kernels.delta_cases import QWEN3_NEXT, ConvCase, DeltaCase, RunsCase, Shape

# The last sequence owns the last row and the last block.
LIVE, NO_ROW, NO_BLOCKS = "live", "no row", "no blocks"
PATTERNS = [(NO_ROW, NO_BLOCKS, LIVE), (LIVE, LIVE, NO_ROW), (NO_BLOCKS, NO_ROW, NO_BLOCKS)]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.stage("1-gpu"))])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        missing("needs a CUDA device")
    return request.param


def build_case(device, layer, phase, state_dtype, index_dtype):
    shape, lengths = Target(device, state_dtype).pick((Shape(1, 1, 16, 8), [5, 2, 4]), (QWEN3_NEXT, [130, 2, 70]))
    arguments = (shape, {"decode": [1, 1, 1], "prefill": lengths}.get(phase, [2, 1, 2]), phase == "decode", index_dtype)
    if layer == "conv":
        case = ConvCase(Target(device, state_dtype), *arguments)
    else:
        case = DeltaCase(Target(device, torch.bfloat16 if device == "cuda" else torch.float32), *arguments, state_dtype)
    return RunsCase(case, 2, keeps_all=phase == "accepted") if phase in ("drafts", "accepted") else case


def replayer(case, kind):
    """A function that runs the kernel again on the same tensors: as a CUDA graph, wherever it can be captured."""
    if case.target.device != "cuda" or kind == "reference":  # The references wait for the device.
        return lambda: case.run(kind)
    case.preview(kind)  # Compiles.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = case.run(kind)

    def replay():
        out.fill_(torch.nan)
        graph.replay()
        return out

    return replay


def check_padded_call(case, call, pattern):
    state = case.state
    expected, expected_values = case.preview("reference")
    is_live = torch.tensor([role == LIVE for role in pattern], device=expected.device)
    is_live_token = is_live.repeat_interleave(case.starts.diff())
    changed = [state.rows, state.table, *case.inputs]
    originals, before = [tensor.clone() for tensor in changed], state.memory.clone()
    for sequence, role in enumerate(pattern):
        if role == NO_ROW:
            state.rows[sequence] = -1
        elif role == NO_BLOCKS:
            state.table[state.rows[sequence]] = -1
    for tensor in case.inputs:
        tensor[~is_live_token] = torch.nan

    out = call()

    state.assert_untouched(before, but_for=is_live)
    assert (out[~is_live_token] == 0).all()
    if is_live.any():
        case.assert_close(out[is_live_token], expected[is_live_token])
        case.assert_close(state.values()[is_live], expected_values[is_live])
    for tensor, original in zip(changed, originals, strict=True):
        tensor.copy_(original)


@pytest.mark.filterwarnings("ignore:All-NaN slice")  # The interpreter, on the inputs of padding.
@pytest.mark.parametrize("kind", ["reference", "fused"])
@pytest.mark.parametrize("layer", ["conv", "delta"])
@pytest.mark.parametrize("phase", ["decode", "prefill", "drafts", "accepted"])
@pytest.mark.parametrize("state_dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("index_dtype", [*in_integration(torch.int32), torch.int64], ids=str)
def test_padding_leaves_every_other_byte_alone(device, kind, layer, phase, state_dtype, index_dtype):
    case = build_case(device, layer, phase, state_dtype, index_dtype)
    check_padded_call(case, lambda: case.run(kind), PATTERNS[0])
    replay = replayer(case, kind)
    for pattern in case.target.pick(PATTERNS[1:], PATTERNS):
        check_padded_call(case, replay, pattern)

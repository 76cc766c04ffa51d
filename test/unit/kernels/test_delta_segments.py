"""The delta rule's prefill over sequences that are long enough to be scanned in parallel segments."""

from unittest.mock import MagicMock

import pytest
import torch

from support.stages import require
from unit.kernels.delta_cases import DeltaCase, Shape
from unit.kernels.test_delta_padding import LIVE, NO_ROW, check_padded_call
from unit.kernels.test_fused_delta import assert_matches_reference

AT_TP_4 = Shape(4, 8, 128, 128)


@pytest.fixture(autouse=True)
def in_segments(monkeypatch):
    """Allows short segments, and pretends that there are SMs for them all. Both scans must be launched."""
    fused = require("baton_kernel.delta_prefill.fused")
    launches = MagicMock(wraps=fused.scan_chunks._launch)
    monkeypatch.setattr(fused.scan_chunks, "_launch", launches)
    monkeypatch.setattr(fused, "_MIN_SEGMENT_CHUNKS", 1)
    monkeypatch.setattr(fused, "sm_count", lambda device: 512)
    yield
    assert {call.kwargs["SUMMARIZES"] for call in launches.call_args_list} == {True, False}


def build_case(target, shape, chunks):
    """The lengths are given in chunks. Its heads forget little, so that every segment's summary matters."""
    chunk = target.pick(128 // target.dtype.itemsize, 512)
    case = DeltaCase(target, target.pick(shape, AT_TP_4), [int(each * chunk) for each in chunks])
    case.weights[0].fill_(-7)
    case.inputs[2].sub_(3)
    return case


@pytest.mark.parametrize(
    ("shape", "chunks"),
    [(Shape(1, 2, 16, 8), [3.5]), (Shape(1, 1, 20, 40), [0.1, 1.05, 0, 3, 1, 1.5])],
    ids=["alone", "among-others"],
)
def test_segments_add_up_to_the_sequence(target, shape, chunks):
    assert_matches_reference(build_case(target, shape, chunks))


@pytest.mark.filterwarnings("ignore:All-NaN slice")  # The interpreter, on the inputs of padding.
def test_long_padding_leaves_every_other_byte_alone(target):
    case = build_case(target, Shape(1, 1, 16, 8), [2, 2])
    check_padded_call(case, lambda: case.run("fused"), (NO_ROW, LIVE))


def test_a_state_crosses_segments_without_being_rounded_to_16_bits(target):
    case = build_case(target, Shape(1, 1, 16, 8), [4])
    case.inputs[2].fill_(-60)  # Nothing is written, so the state only decays.
    (_, state), (_, expected) = case.preview("fused"), case.preview("reference")
    tolerance = max(2e-5, torch.finfo(target.dtype).eps / 32)
    torch.testing.assert_close(state, expected, rtol=tolerance, atol=1e-6)

"""What the kernels of the gated delta net do to the state, from one call to the next."""

from copy import copy

import pytest
import torch

from unit.kernels.delta_cases import QWEN3_NEXT, ConvCase, DeltaCase, Shape

ONE_HEAD = Shape(1, 1, 16, 8)
each_kind = pytest.mark.parametrize("kind", ["reference", "fused"])


def run_in_pieces(case, kind, pieces):
    """As `preview`, but takes the one sequence in pieces. A piece of one token is a decode step."""
    before, piece, outs = case.state.memory.clone(), copy(case), []
    for inputs in zip(*(tensor.split(pieces) for tensor in case.inputs), strict=True):
        piece.feed(inputs, [len(inputs[0])], decode=len(inputs[0]) == 1)
        outs.append(piece.run(kind))
    values = case.state.values()
    case.state.memory.copy_(before)
    return torch.cat(outs), values


@each_kind
@pytest.mark.parametrize("make_case", [ConvCase, DeltaCase])
def test_prefill_in_pieces_equals_decoding_each_token(target, kind, make_case):
    pieces = target.pick([2, 1, 9, 2], [2, 1, 200, 2, 64, 67])
    case = make_case(target, target.pick(ONE_HEAD, QWEN3_NEXT), [sum(pieces)])
    for actual, expected in zip(run_in_pieces(case, kind, pieces), run_in_pieces(case, kind, 1), strict=True):
        case.assert_close(actual, expected)


def weak_decays_after_strong_ones(shape, qkv, a, b):
    a[::16] = 3e4


def one_key_repeated(shape, qkv, a, b):
    """The triangular system is all ones, whose powers are huge."""
    keys = qkv[:, shape.key_heads * shape.key_dim : 2 * shape.key_heads * shape.key_dim]
    keys[1:] = keys[0]
    a.fill_(-30)
    b.fill_(30)


def zero_vectors(shape, qkv, a, b):
    qkv[::3] = 0


@each_kind
@pytest.mark.parametrize("harden", [weak_decays_after_strong_ones, one_key_repeated, zero_vectors])
def test_prefill_stays_accurate(target, kind, harden):
    case = DeltaCase(target, target.pick(ONE_HEAD, QWEN3_NEXT), [target.pick(60, 250)])
    case.weights[0].fill_(-2)
    harden(case.shape, *case.inputs)
    for actual, expected in zip(case.preview(kind), run_in_pieces(case, "reference", 1), strict=True):
        case.assert_close(actual, expected)

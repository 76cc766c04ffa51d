"""The batched copy of byte ranges, in torch and in Triton."""

import pytest
import torch

from unit.kernels.cases import REFERENCE


@pytest.fixture(params=["reference", "fused"])
def copy_pieces(request):
    return (REFERENCE if request.param == "reference" else request.getfixturevalue("fused")).copy_pieces


def random_bytes(size, device):
    return torch.randint(256, (size,), dtype=torch.uint8, device=device)


@pytest.mark.parametrize("base", [0, 3], ids=["aligned-tensor", "unaligned-tensor"])
def test_copies_the_pieces_and_nothing_else(copy_pieces, target, base):
    large = target.pick(40_000, 32 * 2**20)
    pieces = [
        (0, 16, 32),
        (64, 64, 37),
        (13, 112, 300),
        (16, 417, 5),
        (7, 500, 0),
        (1, 601, 5000),
        (32, 8192, large + 3),
    ]
    source, destination = random_bytes(large + 9000, target.device)[base:], random_bytes(large + 9000, target.device)
    expected = destination.clone()
    for start, to, size in pieces:
        expected[to : to + size] = source[start : start + size]

    copy_pieces(source, destination, torch.tensor(pieces, device=target.device), large + 3)

    assert torch.equal(destination, expected)


def test_copies_within_one_tensor_past_32_bit_offsets(copy_pieces, target):
    far = 2**32 + 64
    memory = torch.empty(far + 1024, dtype=torch.uint8, device=target.device)
    memory[:1024], memory[far:] = random_bytes(1024, target.device), random_bytes(1024, target.device)
    near_before, far_before = memory[:100].clone(), memory[far + 513 : far + 613].clone()

    copy_pieces(memory, memory, torch.tensor([(0, far, 100), (far + 513, 512, 100)], device=target.device), 100)

    assert torch.equal(memory[far : far + 100], near_before)
    assert torch.equal(memory[512:612], far_before)

"""The reference sampler against transformers' filters and against statistics. Keys are fixed, so nothing is flaky."""

import pytest
import torch

from baton_kernel.sample.noise import gumbel, noise_bits
from baton_kernel.sample.reference import cutoffs
from support.stages import require
from unit.kernels.cases import REFERENCE, sampling_inputs

DRAWS = 40_000
COUNTER = torch.arange(DRAWS)


def warped(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    warpers = require("transformers.generation.logits_process")
    logits = warpers.TemperatureLogitsWarper(temperature)(None, logits)
    if top_k:
        logits = warpers.TopKLogitsWarper(top_k)(None, logits)
    if top_p < 1:
        logits = warpers.TopPLogitsWarper(top_p)(None, logits)
    return warpers.MinPLogitsWarper(min_p)(None, logits)


def assert_distributed_as(outcomes, probabilities):
    counts = outcomes.flatten().bincount(minlength=len(probabilities))
    possible = probabilities > 0
    assert counts[~possible].sum() == 0
    expected = probabilities[possible].double() * outcomes.numel()
    chi_square = ((counts[possible] - expected) ** 2 / expected).sum()
    p_value = torch.special.gammaincc((possible.sum().double() - 1) / 2, chi_square / 2)
    # A fit that is too good betrays a counter that was barely mixed.
    assert 1e-4 < p_value < 1 - 1e-4


@pytest.mark.parametrize("spread", [0.5, 5.0])
@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 1},
        {"top_k": 700},
        {"top_k": 5000},
        {"top_p": 0.9, "temperature": 0.7},
        {"top_p": 0.0},
        {"min_p": 0.1, "temperature": 1.5},
        {"min_p": 1.0},
        {"top_k": 40, "top_p": 0.6, "min_p": 0.02, "temperature": 2.0},
        {"top_k": 600, "top_p": 0.3},
    ],
    ids=str,
)
def test_filters_keep_what_transformers_keeps(settings, spread):
    logits = spread * torch.randn(6, 2000)
    logits[0] *= 10  # One row that is cut early, whatever the others need.
    kept = logits >= cutoffs(*sampling_inputs(logits, **settings)[:5])[:, None]
    assert torch.equal(kept, warped(logits, **settings).isfinite())


@pytest.mark.parametrize("settings", [{"temperature": 0.8}, {"temperature": 1.5, "top_k": 12, "top_p": 0.8}], ids=str)
@pytest.mark.parametrize(
    "counter", [{"keys": COUNTER}, {"keys": COUNTER << 48}, {"positions": COUNTER}], ids=["key", "high-key", "position"]
)
def test_draws_follow_the_softmax(settings, counter):
    logits = torch.randn(1, 24)
    logits[0, 3] = -torch.inf
    tokens = REFERENCE.sample(*sampling_inputs(logits.expand(DRAWS, -1), **settings, **counter), "top_k" in settings)
    assert_distributed_as(tokens, warped(logits, **settings)[0].softmax(0))


@pytest.mark.parametrize(("key_step", "position_step"), [(1, 0), (0, 1), (1, -1), (2**32, 0), (-(2**63), 0)])
def test_neighbouring_keys_and_positions_draw_independently(key_step, position_step):
    logits, keys, positions = torch.zeros(DRAWS, 8), COUNTER // 200 * 2, COUNTER % 200 * 2 + 1
    first = REFERENCE.sample(*sampling_inputs(logits, keys=keys, positions=positions), False)
    second = REFERENCE.sample(
        *sampling_inputs(logits, keys=keys + key_step, positions=positions + position_step), False
    )
    assert_distributed_as(first * 8 + second, torch.full((64,), 1 / 64))


@pytest.mark.parametrize("distance", [1, 2, 256, 65536])
def test_tokens_of_a_large_vocabulary_have_independent_noise(distance):
    top_bits = (noise_bits(torch.tensor([0, 5]), torch.tensor([0, 9]), 262144) >> 27).view(-1, 2, distance)
    assert_distributed_as(top_bits[:, 0] * 16 + top_bits[:, 1], torch.full((256,), 1 / 256))


def test_the_extreme_bits_give_finite_noise():
    assert gumbel(torch.tensor([0, 2**31 - 1], dtype=torch.int32)).isfinite().all()


def test_a_row_draws_the_same_alone_as_in_a_batch():
    logits = torch.randn(6, 500)
    logits[0, [7, 8]] = 9.0
    temperature, top_k = [0.0, 1.0, 0.5, 1.0, 2.0, 1.0], [3, 0, 0, 300, 4, 0]
    inputs = sampling_inputs(logits, temperature, top_k, keys=COUNTER[:6], positions=COUNTER[6:12])
    alone = [REFERENCE.sample(*(column[[row]] for column in inputs), top_k[row] > 0).item() for row in range(6)]
    assert REFERENCE.sample(*inputs, True).tolist() == alone
    assert alone[0] == 7

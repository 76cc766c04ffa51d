"""The Triton sampler, against its reference."""

import pytest
import torch

from baton_kernel.sample import noise, reference
from support.stages import require
from unit.kernels.cases import REFERENCE, sampling_inputs

triton = require("triton")

import triton.language as tl  # noqa: E402

from baton_kernel.sample import fused_cutoffs  # noqa: E402
from baton_kernel.sample.fused import gumbel, noise_bits  # noqa: E402

# The interpreter computes with numpy, which warns of the infinities that the kernels use on purpose.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

KEYS = [0, 1, -1, 2**63 - 1, -(2**63), 2**32, 12345678901234567, 7]
FILTERS = {
    "temperature": [1.0, 0.7, 0.0, 1.3, 1.0, 0.5, 1.0, 2.0],
    "top_k": [0, 20, 5, 1, 0, 0, 10**6, 400],
    "top_p": [1.0, 0.8, 0.5, 1.0, 0.9, 0.0, 1.0, 0.6],
    "min_p": [0.0, 0.0, 0.1, 0.0, 0.0, 0.0, 0.05, 0.001],
}


@triton.jit
def write_bits(keys, positions, bits, COUNT: tl.constexpr):
    row, token = tl.program_id(0), tl.arange(0, COUNT)
    tl.store(bits + row * COUNT + token, noise_bits(tl.load(keys + row), tl.load(positions + row), token))


@triton.jit
def write_gumbel(bits, out, COUNT: tl.constexpr):
    tl.store(out + tl.arange(0, COUNT), gumbel(tl.load(bits + tl.arange(0, COUNT))))


def test_noise_has_the_bits_of_the_reference(target):
    keys, positions = target.indices(KEYS), target.indices([0, 1, 2, 3, 2**31, 2**40, 6, 7])
    bits = torch.empty((len(keys), 1024), dtype=torch.int32, device=target.device)
    write_bits[(len(keys),)](keys, positions, bits, 1024)
    assert torch.equal(bits.cpu(), noise.noise_bits(keys.cpu(), positions.cpu(), 1024))


def test_gumbel_is_finite_and_accurate_to_both_ends(target):
    bits = (torch.logspace(0, 31, 1024, base=2, dtype=torch.float64) - 1).int().to(target.device)
    out = torch.empty(1024, device=target.device)
    write_gumbel[(1,)](bits, out, 1024)
    assert out.isfinite().all()
    torch.testing.assert_close(out, noise.gumbel(bits), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("spread", [0.1, 4.0])
def test_cutoffs_keep_the_tokens_of_the_reference(target, spread):
    logits = spread * target.randn(len(KEYS), target.pick(4500, 151936)).float()
    logits[:, ::3] = -torch.inf
    logits[1] = logits[1].mul(4).round() / 4  # Ties at the cut.
    logits[7, 300:] = -torch.inf  # Fewer tokens than top-k asks for.
    inputs = sampling_inputs(logits, **FILTERS)[:5]

    def kept(cutoffs):
        return ((logits >= cutoffs[:, None]) & logits.isfinite()).sum(-1)

    # Sums in another order may move a cut that lies among many thousands of tokens past a few of them.
    torch.testing.assert_close(
        kept(fused_cutoffs.cutoffs(*inputs)), kept(reference.cutoffs(*inputs)), atol=0, rtol=2e-4
    )


@pytest.mark.parametrize("truncate", [False, True])
@pytest.mark.parametrize("vocab_sizes", [(50, 50257), (2100, 262144)])
def test_draws_the_tokens_of_the_reference(fused, target, vocab_sizes, truncate):
    logits = 2 * target.randn(len(KEYS), target.pick(*vocab_sizes)).float()
    logits[:, ::5] = -torch.inf
    settings = FILTERS if truncate else {"temperature": FILTERS["temperature"]}
    for position in range(target.pick(1, 20)):
        inputs = sampling_inputs(logits, **settings, keys=KEYS, positions=torch.arange(len(KEYS)) + position)
        assert fused.sample(*inputs, truncate).tolist() == REFERENCE.sample(*inputs, truncate).tolist()


def test_greedy_takes_the_lowest_id_of_a_tie(fused, target):
    logits = torch.zeros((2, 5000), device=target.device)
    logits[0, [2050, 2051, 4999]] = 1.0
    assert fused.sample(*sampling_inputs(logits, temperature=0.0), False).tolist() == [2050, 0]


@pytest.mark.parametrize("truncate", [False, True])
def test_broken_rows_still_give_a_token(fused, target, truncate):
    logits = target.randn(4, 300).float()
    logits[0], logits[1], logits[2, 7], logits[3, 9] = torch.nan, -torch.inf, torch.nan, torch.inf
    filters = {"top_k": 5, "top_p": 0.9, "min_p": 0.1} if truncate else {}
    for kernels in (fused, REFERENCE):
        assert all(0 <= token < 300 for token in kernels.sample(*sampling_inputs(logits, **filters), truncate).tolist())


def test_penalties_count_each_rows_own_tokens(target, fused):
    vocab_size, context = target.pick((2100, 2100), (151936, 40000))
    logits, history = target.randn(5, vocab_size + 8)[:, :vocab_size], torch.randint(60, (7, context)) * 35
    history[:, -1] = vocab_size - 1
    rows, lengths, prompts = (
        target.indices(each) for each in ([6, 0, 2, 2, 3], [context, 9, 30, 31, 50], [40, 9, 4, 4, 1])
    )
    penalties = [[0.5, 1.0, 0.0, -0.3, 0.0], [0.0, 1.0, 0.7, 0.2, 0.0], [1.3, 0.8, 1.0, 1.0, 1.0]]
    arguments = (
        logits,
        history.int().to(target.device),
        rows,
        lengths,
        prompts,
        *torch.tensor(penalties, device=target.device),
    )
    expected = REFERENCE.penalize(*arguments)
    assert (expected != logits).any(1).tolist() == [True] * 4 + [False]
    torch.testing.assert_close(fused.penalize(*arguments), expected)


def test_softmax_statistics_give_logprobs_at_any_temperature(target, fused):
    logits = 4 * target.randn(4, target.pick(17000, 151936))
    logits[1, ::2], logits[3, :2] = -torch.inf, 30  # two tie for the peak
    temperature, tokens = torch.tensor([1, 0.6, 2, 1e-5], device=target.device), target.indices([0, 5, 16999, 1])
    expected = (logits.double() / temperature[:, None]).log_softmax(-1).gather(1, tokens[:, None])[:, 0]
    for kernels in (REFERENCE, fused):
        own, peaks, log_totals = kernels.softmax_statistics(logits, temperature, tokens).T
        torch.testing.assert_close((own - peaks) / temperature - log_totals, expected.float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("truncate", [False, True])
def test_logits_in_16_bits_give_the_tokens_of_their_values_in_32(target, fused, truncate):
    logits, filters = (3 * target.randn(len(KEYS), target.pick(300, 151936))).half(), FILTERS.values()
    settings = (
        *(torch.tensor(each, device=target.device) for each in filters),
        target.indices(KEYS),
        target.indices(range(8)),
    )
    for kernels in (REFERENCE, fused):
        assert torch.equal(*(kernels.sample(x, *settings, truncate) for x in (logits, logits.float())))

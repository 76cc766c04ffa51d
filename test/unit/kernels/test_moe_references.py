"""The references against transformers' routers and experts, and against FP8's definition."""

from dataclasses import replace
from itertools import product

import pytest
import torch
from transformers import AutoConfig
from transformers.models.deepseek_v2.modeling_deepseek_v2 import DeepseekV2TopkRouter
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter
from transformers.models.granitemoe.modeling_granitemoe import GraniteMoeTopKRouter
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts, Qwen3MoeTopKRouter

from baton.core.arithmetic import cdiv
from baton_kernel.fp8 import quantize
from baton_kernel.route.reference import route
from baton_kernel.routing import Routing
from baton_kernel.run_experts.reference import run_experts
from unit.kernels.moe_cases import assert_rows_close, random_choices, uneven_fp8

HIDDEN, EXPERTS, TOP_K = 32, 20, 3
PLAIN = Routing(TOP_K, scoring="softmax", normalize=True, scale=1.0, groups=1, top_groups=1, group_best=1)
GROUPED = replace(PLAIN, scale=2.5, groups=5, top_groups=2)
DEEPSEEK = {"n_routed_experts": EXPERTS, "n_group": 5, "topk_group": 2, "routed_scaling_factor": 2.5}


def config(family, **fields):
    return AutoConfig.for_model(family, hidden_size=HIDDEN, num_experts_per_tok=TOP_K, **fields)


def spread(ids, weights):
    return torch.zeros(len(ids), EXPERTS).scatter_(1, ids.long(), weights)


@pytest.mark.parametrize(
    ("router_class", "family", "fields", "routing"),
    [
        (Qwen3MoeTopKRouter, "qwen3_moe", {"num_experts": EXPERTS, "norm_topk_prob": True}, PLAIN),
        (Qwen3MoeTopKRouter, "qwen3_moe", {"num_experts": EXPERTS}, replace(PLAIN, normalize=False)),
        (GraniteMoeTopKRouter, "granitemoe", {"num_local_experts": EXPERTS}, PLAIN),
        (
            DeepseekV2TopkRouter,
            "deepseek_v2",
            {**DEEPSEEK, "topk_method": "group_limited_greedy"},
            replace(GROUPED, normalize=False),
        ),
        (DeepseekV3TopkRouter, "deepseek_v3", DEEPSEEK, replace(GROUPED, scoring="sigmoid", group_best=2)),
    ],
)
@torch.no_grad()
def test_route_matches_transformers(router_class, family, fields, routing):
    router = router_class(config(family, **fields))
    router.weight.normal_(std=0.3)
    if (bias := getattr(router, "e_score_correction_bias", None)) is not None:
        bias.normal_(mean=-1, std=0.3)  # Negative, so that a barred expert would win if it scored zero.
    logits, expected_weights, expected_ids = router(torch.randn(50, HIDDEN))

    ids, weights = route(logits, bias, routing)

    assert (ids.dtype, weights.dtype) == (torch.int64, torch.float32)
    torch.testing.assert_close(spread(ids, weights), spread(expected_ids, expected_weights))


@torch.no_grad()
def test_experts_match_transformers_and_skip_negative_ids():
    experts = Qwen3MoeExperts(config("qwen3_moe", num_experts=EXPERTS, moe_intermediate_size=12))
    gate_up, down = experts.gate_up_proj.normal_(std=0.2), experts.down_proj.normal_(std=0.2)
    x, (ids, weights) = torch.randn(9, HIDDEN), random_choices(9, EXPERTS, TOP_K)
    absent = torch.rand(ids.shape) < 0.3
    absent[4] = True
    expected = experts(x, ids.long(), weights.masked_fill(absent, 0))
    x[4] = torch.nan

    out = run_experts(x, ids.where(~absent, -1 - ids), weights.masked_fill(absent, torch.nan), gate_up, down)

    torch.testing.assert_close(out, expected)


def test_quantized_experts_are_their_dequantized_selves():
    x, (ids, weights) = uneven_fp8((5, 160), (1, 128)), random_choices(5, 4, 2)
    gate_up, down = uneven_fp8((4, 96, 160), (16, 64), size=0.1), uneven_fp8((4, 160, 48), (128, 32), size=0.1)
    plain_x, *matrices = (operand.dequantize(torch.bfloat16) for operand in (x, gate_up, down))
    assert_rows_close(run_experts(x, ids, weights, gate_up, down), run_experts(plain_x, ids, weights, *matrices), 0)


@pytest.mark.parametrize("block", [(1, 32), (16, 64), (128, 128)])
def test_each_block_has_its_own_scale(block):
    x = torch.randn(2, 130, 136) * torch.logspace(-3, 3, 136)
    x[1, :128, :128] = 0

    quantized = quantize(x, block)

    restored = quantized.dequantize(torch.float32)
    assert quantized.scales.shape == (2, cdiv(130, block[0]), cdiv(136, block[1]))
    for matrix, down, across in product(*map(range, quantized.scales.shape)):
        part = matrix, slice(down * block[0], (down + 1) * block[0]), slice(across * block[1], (across + 1) * block[1])
        scale = quantized.scales[matrix, down, across].item()
        assert scale == pytest.approx(x[part].abs().max().item() / 448)
        assert torch.equal(restored[part], quantized.values[part].float() * scale)
    # Half a step of the normal values, or of the subnormal ones under the largest scale.
    torch.testing.assert_close(restored, x, rtol=2**-4, atol=quantized.scales.max().item() * 2**-10)

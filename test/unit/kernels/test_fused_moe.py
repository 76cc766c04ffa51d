"""MoE routing and the fused MoE in Triton, against their references."""

from dataclasses import replace

import pytest
import torch

from baton_kernel.route.reference import route
from baton_kernel.run_experts.reference import run_experts
from baton_kernel.run_masked_experts.reference import run_masked_experts
from support.stages import missing, require
from unit.kernels.cases import Target, same_bits
from unit.kernels.moe_cases import (
    ROUTERS,
    assert_rows_close,
    captured,
    expected_of_masked,
    fused_module,
    masked_tokens,
    random_choices,
    uneven_fp8,
)

# Experts, top_k, hidden and inner.
DEEPSEEK_TP8, DEEPSEEK_EP8 = (256, 8, 7168, 256), (32, 8, 7168, 2048)
QWEN3, QWEN3_NEXT, GRANITE = (128, 8, 2048, 768), (512, 10, 2048, 512), (32, 8, 1024, 512)
ROUNDING = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
# Both GEMMs' activations are rounded to e4m3, which the reference leaves out. A misplaced scale costs 0.3 or more.
QUANTIZATION = 0.12


def matrices(target, experts, hidden, inner, blocks=None):
    shapes = (experts, 2 * inner, hidden), (experts, hidden, inner)
    if blocks is None:
        return [target.randn(*shape) * shape[2] ** -0.5 for shape in shapes]
    return [
        uneven_fp8(shape, block, target.device, size=shape[2] ** -0.5)
        for shape, block in zip(shapes, blocks, strict=True)
    ]


@pytest.fixture(autouse=True)
def poisoned(monkeypatch):
    """Fresh buffers hold NaN or -1, so that reading what was never written shows."""
    new_empty = torch.Tensor.new_empty

    def new_junk(self, *args, **options):
        tensor = new_empty(self, *args, **options)
        tensor.view(-1).view(torch.uint8).fill_(0xFF)
        return tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", new_junk)


@pytest.mark.parametrize("router", ROUTERS)
def test_route(target, router):
    experts, routing, has_bias = ROUTERS[router]
    tokens = target.pick(3, 67)
    # No two are equal even in bf16, as ties may go either way.
    steps = torch.rand(tokens, experts + 1, device=target.device).argsort() - experts // 2
    logits = (steps / 64).to(target.dtype)[:, :experts]
    bias = torch.randn(experts, device=target.device) / 4 - 1 if has_bias else None
    expected_ids, expected_weights = route(logits, bias, routing)

    ids, weights = fused_module("route").route(logits, bias, routing)

    torch.testing.assert_close(ids, expected_ids)
    torch.testing.assert_close(weights, expected_weights)


@pytest.mark.parametrize("is_gated", [False, True])
def test_a_shared_expert_is_one_more_choice_and_padding_has_none(target, is_gated):
    experts, routing, _ = ROUTERS["odd_groups"]
    logits = (torch.rand(3, experts + 8, device=target.device).argsort() / 8 - 1).to(target.dtype)
    gate, live = logits[:, experts : experts + 1] if is_gated else None, torch.arange(3, device=target.device) != 1
    routed_ids, routed_weights = route(logits[:, :experts], None, routing)
    for implementation in (route, fused_module("route").route):
        ids, weights = implementation(logits[:, :experts], None, replace(routing, shared=True), gate, live)
        assert ids[live].tolist() == [[*row, experts] for row in routed_ids[live].tolist()] and (ids[1] == -1).all()
        share = gate.float().sigmoid() if is_gated else torch.ones(3, 1, device=target.device)
        torch.testing.assert_close(weights[live], torch.cat([routed_weights, share], 1)[live])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("router", ["odd_groups", "every_expert"])
def test_junk_rows_still_choose_distinct_experts(target, router):
    experts, routing, has_bias = ROUTERS[router]
    logits = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, 0, 1])[:, None].repeat(1, experts)
    logits[5, ::2] = torch.nan
    bias = torch.zeros(experts, device=target.device) if has_bias else None
    for implementation in (route, fused_module("route").route):
        ids, _ = implementation(logits.to(target.device, target.dtype), bias, routing)
        assert all(len(set(row) & set(range(experts))) == routing.top_k for row in ids.tolist())


def test_a_group_counts_its_best_score_twice_if_two_experts_have_it(target):
    logits = torch.tensor([[2.0, -2, -2, 1, 1, -2]], device=target.device, dtype=target.dtype)
    routing = replace(ROUTERS["odd_groups"][1], top_k=2, groups=2, top_groups=1)
    assert sorted(fused_module("route").route(logits, None, routing)[0][0].tolist()) == [3, 4]


@pytest.mark.parametrize(
    ("small", "real", "blocks"),
    [
        ((1, 7, 3, 136, 40), (1, *QWEN3_NEXT), None),
        ((90, 34, 3, 24, 8), (128, *QWEN3), None),
        ((30, 3, 2, 72, 72), (200, *GRANITE), None),
        ((150, 2, 2, 40, 136), (4099, *QWEN3), None),
        ((3, 3, 2, 520, 64), (7, *DEEPSEEK_TP8), [(32, 128), (128, 32)]),
        ((20, 2, 2, 200, 256), (1031, *DEEPSEEK_EP8), [(128, 128), (128, 128)]),
        ((12, 2, 2, 160, 96), (500, 128, 8, 2048, 96), [(32, 128), (128, 32)]),
    ],
)
def test_run_experts(target, small, real, blocks):
    tokens, experts, top_k, hidden, inner = target.pick(small, real)
    gate_up, down = matrices(target, experts, hidden, inner, blocks)
    x = target.randn(tokens, hidden + 16)[:, :hidden]
    x.copy_(uneven_fp8(x.shape, (1, 128), target.device).dequantize(x.dtype))
    ids, weights = random_choices(tokens, experts, top_k, target.device)
    ids[1::3, 0] = experts - 1  # It gets more than a tile, and some tokens twice.
    ids[2::5, 1], weights[2::5, 1] = -1, torch.nan
    ids[1::11], x[1::11] = -7, torch.nan

    out = fused_module("run_experts").run_experts(x, ids, weights, gate_up, down, ids.numel() / experts)

    assert_rows_close(out, run_experts(x, ids, weights, gate_up, down), QUANTIZATION if blocks else ROUNDING[x.dtype])


@pytest.mark.parametrize(
    ("blocks", "is_quantized", "load"),
    [(None, True, 1), (None, False, 100), ([(64, 64), (128, 64)], False, 1), ([(128, 128), (128, 128)], True, 20)],
)
def test_masked_experts_read_and_promise_only_the_counted_rows(target, blocks, is_quantized, load):
    experts, room, hidden, inner = target.pick((5, 72, 256, 128), (8, 1024, 7168, 2048))
    gate_up, down = matrices(target, experts, hidden, inner, blocks)
    x, counts, counted = masked_tokens(target.device, [0, room, 17, 0, 1, 64, 65, 300][:experts], room, hidden)
    x = x if is_quantized else x.dequantize(target.dtype)
    expected = expected_of_masked(x, counted, gate_up, down)
    for implementation in (run_masked_experts, fused_module("run_masked_experts").run_masked_experts):
        out = implementation(x, counts, gate_up, down, load)
        assert_rows_close(out[counted], expected, QUANTIZATION if blocks else ROUNDING[out.dtype])


@pytest.mark.parametrize(
    ("tokens", "tile_size", "alignment"), [(1, 16, 1), (90, 16, 1), (4100, 64, 1), (2100, 128, 128)]
)
def test_the_sort_gives_each_choice_a_row_and_each_row_a_tile(target, tokens, tile_size, alignment):
    ids = torch.randint(-2, 5, (tokens, 2), device=target.device)
    ids[ids == 2] = 4
    order = require("baton_kernel.expert_sort").sort_choices(ids, 6, tile_size, alignment)
    rows, end, tiles = order.rows.view_as(ids), 0, []
    assert (rows[ids < 0] == -1).all()
    for expert in range(6):
        first = end + -end % alignment
        own, end = rows[ids == expert], first + int((ids == expert).sum())
        assert sorted(own.tolist()) == list(range(first, end)) and order.ends[expert] == end
        assert torch.equal(order.tokens[own].long(), (ids == expert).nonzero()[:, 0])
        tiles += [[expert, row, end] for row in range(first, end, tile_size)]
    assert order.tiles[: order.used].tolist() == tiles and end <= len(order.tokens)


@pytest.mark.parametrize("tokens", [0, 2])
def test_nothing_routed(target, tokens):
    ids, weights = random_choices(tokens, 3, 2, target.device)
    for implementation in (run_experts, fused_module("run_experts").run_experts):
        out = implementation(target.randn(tokens, 32), ids - 3, weights, *matrices(target, 3, 32, 16), 1)
        torch.testing.assert_close(out, torch.zeros(tokens, 32, dtype=target.dtype, device=target.device))


@pytest.mark.stage("1-gpu")
@pytest.mark.parametrize("tokens", [4, 300])
@pytest.mark.parametrize("blocks", [None, [(128, 128), (128, 128)]])
def test_a_graph_follows_changing_routes_and_repeats_itself_exactly(tokens, blocks):
    if not torch.cuda.is_available():
        missing("needs a CUDA device")
    target = Target("cuda", torch.bfloat16)
    experts, _, hidden, inner = DEEPSEEK_TP8
    gate_up, down = matrices(target, experts, hidden, inner, blocks)
    x, logits = target.randn(tokens, hidden), target.randn(tokens, experts)

    def layer():
        ids, weights = fused_module("route").route(logits, None, ROUTERS["deepseek_v3"][1])
        return ids, weights, fused_module("run_experts").run_experts(x, ids, weights, gate_up, down, tokens / 32)

    graph, (ids, weights, out) = captured(layer)
    for skew in (0, 20, 0):
        x.normal_()
        logits.normal_()[:, :8] += skew
        graph.replay()
        expected = run_experts(x, ids, weights, gate_up, down)
        assert_rows_close(out, expected, QUANTIZATION if blocks else ROUNDING[x.dtype])
        assert same_bits(out, layer()[2])

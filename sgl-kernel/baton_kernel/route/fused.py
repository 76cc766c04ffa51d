"""MoE top-k routing in Triton, with a warp for each token.

Scores are ranked as integers: NaN then has an order, and a warp's maximum is one step.
"""

import torch
import triton.language as tl
from torch import Tensor

from baton_kernel.launch import jit, next_power_of_2
from baton_kernel.pdl import await_inputs, pdl_options
from baton_kernel.route.reference import TOTAL_EPS
from baton_kernel.routing import Routing

_BARRED = tl.constexpr(-(2**31) + 1)
_TOTAL_EPS = tl.constexpr(TOTAL_EPS)


def route(
    logits: Tensor, bias: Tensor | None, routing: Routing, shared_gate: Tensor | None = None, live: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    ids = logits.new_empty((tokens, routing.top_k + routing.shared), dtype=torch.int64)
    weights = torch.empty_like(ids, dtype=torch.float32)
    groups = routing.groups if routing.top_groups < routing.groups else 1
    _route[(tokens,)](
        logits,
        bias,
        shared_gate,
        live,
        ids,
        weights,
        logits.stride(0),
        0 if shared_gate is None else shared_gate.stride(0),
        float(routing.scale),
        TOP_K=routing.top_k,
        SHARED=routing.shared,
        SCORING=routing.scoring,
        NORMALIZE=routing.normalize,
        GROUPS=groups,
        GROUP_SIZE=experts // groups,
        TOP_GROUPS=routing.top_groups,
        GROUP_BEST=routing.group_best,
        BLOCK_GROUPS=next_power_of_2(groups),
        BLOCK_MEMBERS=next_power_of_2(experts // groups),
        BLOCK_CHOICES=next_power_of_2(ids.shape[1]),
        num_warps=1,
        **pdl_options(),
    )
    return ids, weights


@jit("logits", "shared_gate", "live", "logits_stride", "gate_stride")
def _route(
    logits: tl.tensor,
    bias: tl.tensor | None,
    shared_gate: tl.tensor | None,
    live: tl.tensor | None,
    ids: tl.tensor,
    weights: tl.tensor,
    logits_stride: tl.tensor,
    gate_stride: tl.tensor,
    scale: tl.tensor,
    TOP_K: tl.constexpr,
    SHARED: tl.constexpr,
    SCORING: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_BEST: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_MEMBERS: tl.constexpr,
    BLOCK_CHOICES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    place = tl.arange(0, BLOCK_GROUPS * BLOCK_MEMBERS)
    group, member = place // BLOCK_MEMBERS, place % BLOCK_MEMBERS
    expert = group * GROUP_SIZE + member
    eligible = (group < GROUPS) & (member < GROUP_SIZE)
    row = tl.load(logits + token * logits_stride + expert, eligible, other=-float("inf")).to(tl.float32)
    if SCORING == "sigmoid":
        scores = 1.0 / (1.0 + tl.exp(-row))
    elif SCORING == "sqrtsoftplus":
        small = tl.exp(-tl.abs(row))
        log1p = tl.where(small < 0.01, small * (1 - small * (1 / 2 - small / 3)), tl.log(1 + small))
        scores = tl.sqrt(tl.maximum(row, 0.0) + log1p)
    else:
        scores = tl.exp(row - tl.max(row, 0))
        scores /= tl.sum(scores, 0)
    merits = scores
    if bias is not None:
        merits += tl.load(bias + expert, eligible, other=0.0)
    if GROUPS > 1:
        grouped = tl.where(eligible, merits, -float("inf")).reshape(BLOCK_GROUPS, BLOCK_MEMBERS)
        best = _best_groups(grouped, GROUPS, TOP_GROUPS, GROUP_BEST)
        eligible &= tl.broadcast_to(best[:, None], grouped.shape).reshape(place.shape)

    keys = tl.where(eligible, _ordered(merits), _BARRED)
    choice = tl.arange(0, BLOCK_CHOICES)
    chosen, shares = tl.full(choice.shape, GROUPS * GROUP_SIZE, tl.int32), tl.zeros(choice.shape, tl.float32)
    for rank in tl.static_range(TOP_K):
        winner = tl.min(tl.where(keys == tl.max(keys, 0), expert, GROUPS * GROUP_SIZE - 1), 0)
        won = eligible & (expert == winner)
        keys = tl.where(won, _BARRED, keys)
        chosen = tl.where(choice == rank, winner, chosen)
        shares = tl.where(choice == rank, tl.sum(tl.where(won, scores, 0.0), 0), shares)
    if NORMALIZE:
        shares /= tl.sum(shares, 0) + _TOTAL_EPS
    shares = tl.where(choice < TOP_K, shares * scale, 1.0)
    if shared_gate is not None:
        gate = tl.load(shared_gate + token * gate_stride).to(tl.float32)
        shares = tl.where(choice < TOP_K, shares, 1.0 / (1.0 + tl.exp(-gate)))
    if live is not None:
        chosen = tl.where(tl.load(live + token), chosen, -1)
    choices: tl.constexpr = TOP_K + 1 if SHARED else TOP_K
    tl.store(ids + token * choices + choice, chosen.to(tl.int64), choice < choices)
    tl.store(weights + token * choices + choice, shares, choice < choices)


@jit()
def _ordered(x: tl.tensor) -> tl.tensor:
    """Integers in the order of these floats, all above `_BARRED`."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), _BARRED + 1)


@jit()
def _best_groups(
    merits: tl.tensor, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, GROUP_BEST: tl.constexpr
) -> tl.tensor:
    """Marks exactly TOP_GROUPS of the first GROUPS rows of `merits`."""
    group, member = tl.arange(0, merits.shape[0]), tl.arange(0, merits.shape[1])[None, :]
    total = tl.zeros(group.shape, tl.float32)
    for _ in tl.static_range(GROUP_BEST):
        best = tl.max(merits, 1)
        total += best
        first = tl.min(tl.where(merits == best[:, None], member, merits.shape[1]), 1)
        merits = tl.where(member == first[:, None], -float("inf"), merits)
    keys = tl.where(group < GROUPS, _ordered(total), _BARRED)
    ahead = (keys[None, :] > keys[:, None]) | ((keys[None, :] == keys[:, None]) & (group[None, :] < group[:, None]))
    return tl.sum(ahead.to(tl.int32), 1) < TOP_GROUPS

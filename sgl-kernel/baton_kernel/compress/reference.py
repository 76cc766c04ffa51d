"""The compressor of DeepSeek-V4, which pools each group of tokens into one key, in torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from baton_kernel.paged_field import PagedField, Places


def compress(inputs: Tensor, bias: Tensor, places: Places, fields: Sequence[PagedField]) -> Tensor:
    """Returns [tokens, dim]: for the last token of a group the weighted mean of its values, and zeros for the others.

    A token has a value and a gate for its own group and, if groups overlap, before each another for the next group.
    `inputs` is [tokens, 2 or 4, dim], with the values before the gates. Each is first written to one of `fields`, which
    share their strides, so a group may span steps. The weights are a softmax over the group's gates in each dimension,
    to which the fp32 `bias` [ratio, dim or 2 * dim] is added.
    """
    ratio, pairs = len(bias), len(fields) // 2
    for number, field in enumerate(fields):
        field.write(places, inputs[:, number])
    ends = ((places.positions + 1) % ratio == 0).nonzero()[:, 0]
    members = places.positions[ends, None] + torch.arange(1 - pairs * ratio, 1, device=ends.device)
    groups = zip(fields, 2 * members.chunk(pairs, dim=1), strict=True)
    values, gates = torch.cat([field.read(places.rows[ends], numbers) for field, numbers in groups], dim=1).chunk(2, 1)
    gates = (gates + torch.cat(bias.chunk(pairs, dim=1))).masked_fill_(members[..., None] < 0, -torch.inf)
    means = (values * gates.softmax(1)).sum(1).to(inputs.dtype)
    return torch.zeros_like(inputs[:, 0]).index_copy_(0, ends, means)

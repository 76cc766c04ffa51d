"""The compressor of DeepSeek-V4, which pools each group of tokens into one key, in torch."""

import torch
from torch import Tensor

from baton_kernel.paged_field import PagedField, Places


def compress(inputs: Tensor, bias: Tensor, places: Places, own: PagedField, earlier: PagedField | None) -> Tensor:
    """Returns [tokens, dim]: for the last token of a group the weighted mean of its values, and zeros for the others.

    A token has a value and a gate for its `own` group and, if groups overlap, another pair for the next group, to which
    it is `earlier`. `inputs` is [tokens, 2, pairs, dim], with the values before the gates and its own pair last. They
    are first written to those fields, so a group may span steps. The weights are a softmax over the group's gates in
    each dimension, to which the fp32 `bias` [ratio, pairs * dim] is added.
    """
    fields, (ratio, dim) = [own] if earlier is None else [earlier, own], (len(bias), inputs.shape[3])
    for pair, field in enumerate(fields):
        field.write(places, inputs[:, :, pair].flatten(1))
    ends = ((places.positions + 1) % ratio == 0).nonzero()[:, 0]
    members = places.positions[ends, None] + torch.arange(1 - len(fields) * ratio, 1, device=ends.device)
    groups = zip(fields, members.chunk(len(fields), dim=1), strict=True)
    values, gates = torch.cat([field.read(places.rows[ends], numbers) for field, numbers in groups], dim=1).chunk(2, 2)
    gates = (gates + torch.cat(bias.chunk(len(fields), dim=1))).masked_fill_(members[..., None] < 0, -torch.inf)
    return inputs.new_zeros((len(inputs), dim)).index_copy_(
        0, ends, (values * gates.softmax(1)).sum(1).to(inputs.dtype)
    )

"""The lookup of tokens in a packed embedding, in torch."""

import torch
from torch import Tensor

from baton_kernel.packed import Packed


def packed_embedding(tokens: Tensor, table: Packed) -> Tensor:
    """Returns fp32 [tokens, width]: each token's row of `table` [vocab, width], which a tied head multiplies by."""
    (vocab, width), size, ids = table.shape, table.panel_rows, tokens.long()[:, None]
    rows, columns = ids % size, torch.arange(width)
    places = rows % (size // 2) * 2 + rows // (size // 2) if table.values.dtype == torch.bfloat16 else rows
    in_panel = (ids - rows) * width + columns * size + places
    return table.values.view(-1)[in_panel.where(ids < vocab - vocab % size, ids * width + columns)].float()

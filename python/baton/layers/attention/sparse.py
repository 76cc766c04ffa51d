"""The top-k selection of keys for sparse attention, within a bounded workspace, and their swap-in for HiSparse."""

import torch
from torch import Tensor

from baton_kernel import Kernels
from baton_kernel.paged_field import PagedField, Places
from baton_kernel.sparse_attention.reference import KeySet
from baton_kernel.swap_in.reference import HotBuffer

# In a graph a token has room for the longest context's scores, since that cannot follow the lengths.
_SCORE_BYTES = 256 << 20


def choose_keys(kernels: Kernels, q: Tensor, weights: Tensor, places: Places, keys: PagedField, count: int) -> Tensor:
    """Returns the numbers of each token's `count` best keys, as the kernel `top_k` gives them."""

    def choose(part: slice) -> Tensor:
        own = places.take(part)
        return kernels.top_k(kernels.index_scores(q[part], weights[part], own, keys), own, keys, count)

    tokens = max(1, _SCORE_BYTES // (4 * keys.capacity))
    first, *others = (choose(slice(start, start + tokens)) for start in range(0, len(q), tokens))
    return torch.cat([first, *others]) if others else first


def swapped_in(kernels: Kernels, keys: KeySet, places: Places, buffer: HotBuffer | None) -> KeySet:
    """Returns a set whose keys are read from the field's hot buffer, if HiSparse has given it one."""
    return keys if buffer is None else keys._replace(hot=buffer.keys, slots=kernels.swap_in(keys, places, buffer))

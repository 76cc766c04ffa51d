"""Asynchronous copies of small arrays between host and device, and the index arithmetic that builds them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.device.platforms import platform_of

Indices = NDArray[np.int64]

SCRATCH_BYTES = 512 << 20


def slices(start: int, stop: int, bytes_each: int) -> Iterator[slice]:
    """Cuts a range of rows, each of which needs `bytes_each`, into slices that fit in `SCRATCH_BYTES`."""
    step = max(1, SCRATCH_BYTES // max(1, bytes_each))
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))


def pinned(array: NDArray[Any], device: torch.device) -> Tensor:
    return platform_of(device).pin(torch.from_numpy(np.ascontiguousarray(array)))


def upload(device: torch.device, *arrays: NDArray[Any]) -> tuple[Tensor, ...]:
    """Sends one-dimensional arrays of one type in a single copy."""
    packed = pinned(np.concatenate(arrays), device).to(device, non_blocking=True)
    return packed.split_with_sizes([len(array) for array in arrays])


def download(tensor: Tensor) -> Tensor:
    """Starts a copy to the host, which is complete only once the device has got this far."""
    return tensor.to("cpu", non_blocking=True, copy=True)


def offsets(counts: Indices) -> Indices:
    """Where each of several runs begins if they are laid end to end, and where the last ends."""
    return np.concatenate([[0], np.cumsum(counts)])


def positions_in_runs(starts: Indices, counts: Indices) -> Indices:
    """The ranges from each start, of each count, laid end to end."""
    return np.arange(counts.sum()) + np.repeat(starts - offsets(counts)[:-1], counts)

"""Flattened buckets: the bytes of several tensors, one after the other with no padding, as SGLang lays them out."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import IO

import torch
from torch import Tensor

from baton.utils.admin_messages import TensorSpec
from baton.utils.errors import RequestError


def dtype_of(spec: TensorSpec) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, spec.dtype)
    return dtype


def bucket_bytes(specs: Iterable[TensorSpec]) -> int:
    return sum(prod(spec.shape) * dtype_of(spec).itemsize for spec in specs)


def unflatten(bucket: Tensor, specs: Sequence[TensorSpec]) -> dict[str, Tensor]:
    """The tensors in a bucket of bytes. They are views, except those that are not aligned for their type."""
    tensors = {}
    for spec, piece in zip(specs, torch.split(bucket, [bucket_bytes([spec]) for spec in specs]), strict=True):
        aligned = piece.clone() if piece.storage_offset() % dtype_of(spec).itemsize else piece
        tensors[spec.name] = aligned.view(dtype_of(spec)).view(spec.shape)
    return tensors


def write_bucket(file: IO[bytes], named_tensors: Iterable[object]) -> list[TensorSpec]:
    """Writes pairs of a name and a tensor, from any device, and returns what `read_bucket` needs."""
    specs = []
    for index, pair in enumerate(named_tensors):
        match pair:
            case (str() as name, Tensor() as tensor):
                file.write(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
                specs.append(TensorSpec(name, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)))
            case _:
                message = f"named_tensors[{index}] must be a pair of a name and a tensor; Baton unpickles nothing."
                raise RequestError(message, param="named_tensors")
    file.flush()
    return specs


def read_bucket(path: str, specs: Sequence[TensorSpec]) -> dict[str, Tensor]:
    """Maps the file, so that the ranks of a host share one copy."""
    return unflatten(torch.from_file(path, shared=False, size=bucket_bytes(specs), dtype=torch.uint8), specs)

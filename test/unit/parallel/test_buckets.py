"""Flattened buckets, against SGLang's own class and through a file."""

import asyncio
import runpy
from types import SimpleNamespace

import pytest
import torch

from baton.parallel.buckets import bucket_bytes, read_bucket, unflatten, write_bucket
from baton.server.api.admin import UpdateFromBucket
from baton.utils.admin_messages import TensorSpec
from baton.utils.errors import RequestError
from support.tools import sglang_file

# Those after the first two start at offsets that their types do not divide.
TENSORS = {
    "wide": torch.arange(6.0).view(2, 3).T,
    "odd": torch.tensor([1.0, -2.0, 4.0]).to(torch.float8_e4m3fn),
    "empty": torch.ones(0, 2),
    "narrow": torch.tensor([[0.5, 3.0]], dtype=torch.bfloat16),
    "scale": torch.tensor(0.25),
    "shape": torch.tensor([7, -1]),
}
SPECS = [TensorSpec(name, str(t.dtype).removeprefix("torch."), tuple(t.shape)) for name, t in TENSORS.items()]


def described(tensors):
    return [(name, tensor.dtype, tensor.shape, tensor.double().tolist()) for name, tensor in tensors.items()]


@pytest.mark.parametrize("count", [0, len(TENSORS)])
def test_tensors_of_any_type_and_layout_pass_through_a_file(tmp_path, count):
    with (path := tmp_path / "bucket").open("wb") as file:
        specs = write_bucket(file, list(TENSORS.items())[:count])
        assert specs == SPECS[:count] and path.stat().st_size == bucket_bytes(specs)
        assert described(read_bucket(str(path), specs)) == described(TENSORS)[:count]


def test_a_file_is_not_offered_to_the_ranks_of_other_nodes():
    update = UpdateFromBucket(path="bucket", names=[], dtypes=[], shapes=[])
    with pytest.raises(RequestError, match="other nodes"):
        asyncio.run(update.apply(SimpleNamespace(settings={"nnodes": 2})))


@pytest.mark.stage("integration")
def test_a_bucket_that_sglang_has_flattened_is_read():
    flatten = runpy.run_path(str(sglang_file("srt/weight_sync/tensor_bucket.py")))["FlattenedTensorBucket"]
    bucket = flatten(named_tensors=list(TENSORS.items())).get_flattened_tensor()
    assert described(unflatten(bucket, SPECS)) == described(TENSORS)

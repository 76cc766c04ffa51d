from contextlib import closing

import numpy as np
import pytest
import torch

from baton.disaggregation.transports.base import TransportOptions
from baton.disaggregation.transports.cuda_ipc import tensor_at
from baton.disaggregation.transports.tcp import TcpTransport
from baton.disaggregation.transports.tensor_memory import TensorMemory
from unit.transports.peers import HOST, describe


def test_offsets_count_from_the_start_of_a_view():
    source, destination = torch.arange(10, dtype=torch.uint8), torch.zeros(6, dtype=torch.uint8)
    with (
        closing(TcpTransport(TensorMemory(source[4:]), TransportOptions(serve=True))) as server,
        closing(TcpTransport(TensorMemory(destination[2:]), TransportOptions(serve=False))) as reader,
    ):
        reader.connect(HOST, describe(server)).read(np.array([[1, 1, 2]])).result(10)
    assert destination.tolist() == [0, 0, 0, 5, 6, 0]


@pytest.mark.parametrize(
    "tensor",
    [
        torch.zeros(4),
        torch.zeros(2, 2, dtype=torch.uint8),
        torch.zeros(4, dtype=torch.uint8)[::2],
        torch.zeros(4, dtype=torch.uint8, device="meta"),
    ],
)
def test_only_flat_addressable_bytes_are_memory(tensor):
    with pytest.raises(ValueError, match="the memory must be"):
        TensorMemory(tensor)


def test_a_tensor_at_an_address_shares_its_bytes():
    owner = torch.zeros(6, dtype=torch.uint8)
    tensor_at(owner.data_ptr() + 2, 3, owner.device).fill_(1)
    assert owner.tolist() == [0, 0, 1, 1, 1, 0]

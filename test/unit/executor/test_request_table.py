"""The request table on the device."""

import torch

from baton.core.kv_cache.layout import HOLE
from baton.core.messages import SamplingParams
from baton.core.plan import NewRequest, Plan
from baton.core.tokens import packed
from baton.executor.request_table import RequestTable
from unit.core.rig import Rig


def test_a_fork_takes_its_prompt_and_its_full_pages_from_another_row():
    table = RequestTable(Rig(windows=(None, 4), state_blocks=2).layout, 2, 12, torch.device("cpu"))
    parent = NewRequest(0, packed(range(1, 11)), 10, SamplingParams(), 0, ((2, 3, 4), (5, 6, 7), (8, 9)))
    fork = NewRequest(
        1, packed([99]), 10, SamplingParams(), 1, ((3, 10), (6, 11), (12, 13)), 0, omitted_pages=(1, 1, 0)
    )
    table.blocks[1][:, 1] = 77  # what the row's last request has left
    table.apply(Plan((parent, fork)))
    assert table.tokens[1].tolist() == [*range(1, 11), 99, 0]
    assert [blocks[:, 1].flatten().tolist() for blocks in table.blocks] == [[2, 3, 10], [HOLE, 6, 11], [12, 13]]

"""Stored pages between topologies, on the layouts of real families."""

from itertools import permutations

import pytest
import torch

from baton.core.kv_cache.tier_calls import TierResult
from baton.models.config import read_config
from baton.models.mixers import CacheTypes, cache_layout, default_page_size, draft_fields
from baton.parallel.topology import Topology
from support.covering import CACHE_KINDS, SPARSE_KINDS
from unit.storage.ranks import Ranks, file_options, hashes, hits

TYPES = CacheTypes(torch.bfloat16, torch.bfloat16, torch.float32)
WORKERS = [(Topology(), False), (Topology(tp=2), True), (Topology(tp=4), False), (Topology(tp=2, pp=2), False)]


@pytest.mark.stage("integration")
@pytest.mark.parametrize("family", CACHE_KINDS + SPARSE_KINDS)
def test_every_topology_reads_every_other(checkpoint, tmp_path, family):
    config, draft = read_config(checkpoint(family)), read_config(checkpoint("llama"))

    def layouts(topology, has_draft):
        size = default_page_size(config, TYPES)
        return [
            cache_layout(config, rank, TYPES, size, draft_fields(config, draft, rank.shard, TYPES, "d") * has_draft)
            for rank in topology.rank_infos
        ]

    for number, workers in enumerate(permutations(WORKERS, 2)):
        writer, reader = (Ranks(file_options(tmp_path / str(number)), layouts(*worker), pages=2) for worker in workers)
        assert writer.put(hashes(2)) == TierResult()
        assert reader.get(hashes(2)) == hits(2 * len(reader.layouts[0].groups))

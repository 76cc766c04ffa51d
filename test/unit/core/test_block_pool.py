"""The block pool by itself. The simulator checks its references and its eviction."""

from baton.core.kv_cache.block_pool import BlockPool
from baton.core.kv_cache.layout import FIRST_BLOCK


def test_a_pool_costs_only_the_blocks_that_have_been_used():
    pool = BlockPool(1 << 50, on_forget=None)
    first = pool.allocate()
    pool.release([first])
    assert pool.blocks_of(pool.allocate(3)) == (FIRST_BLOCK, FIRST_BLOCK + 1, FIRST_BLOCK + 2)
    assert (pool.held, pool.free) == (3, (1 << 50) - 3)

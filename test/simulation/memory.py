"""One stage's KV pool, which checks every write."""

from baton.core.kv_cache.layout import FIRST_BLOCK


class Memory:
    def __init__(self, layout, pool):
        self.block_cells = layout.block_bytes
        self.cells = [0] * ((FIRST_BLOCK + pool.capacity) * self.block_cells)
        # A writer notes this when it is given its blocks, so that one recycled since then is noticed.
        self.allocations = 0
        self._allocated_at = [0] * (FIRST_BLOCK + pool.capacity)
        self._entries = list(range(FIRST_BLOCK + pool.capacity))
        self._pool = pool
        self._allocate, pool.allocate = pool.allocate, self._allocate_junk

    def write(self, offset, cells, since, may_be_published=False):
        for block in range(offset // self.block_cells, (offset + len(cells) - 1) // self.block_cells + 1):
            assert block >= FIRST_BLOCK, "a write to a hole"
            entry = self._entries[block]
            is_held = self._pool.references(entry) and max(self._allocated_at[b] for b in (block, entry)) <= since
            assert is_held, f"a write to block {block}, which its writer no longer holds"
            assert may_be_published or entry not in self._pool._cached, f"a write to block {block}, which is published"
        self.cells[offset : offset + len(cells)] = cells

    def is_recycled(self, offset, since):
        return self._allocated_at[offset // self.block_cells] > since

    def wipe(self):
        self.cells = [-1] * len(self.cells)

    def _allocate_junk(self, width):
        entry, size = self._allocate(width), self.block_cells
        self.allocations += 1
        for block in self._pool.blocks_of(entry):
            self._allocated_at[block], self._entries[block] = self.allocations, entry
            self.cells[block * size : (block + 1) * size] = [-self.allocations] * size
        return entry

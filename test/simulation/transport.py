"""Reads on a transport that cannot be fenced: they land piece by piece, whatever becomes of the link or the lease."""

from itertools import product

from baton.core.handoff.events import ReadDone
from baton.core.kv_cache.copies import intersect, overlaps
from baton.core.kv_cache.layout import FIRST_BLOCK
from simulation.scenario import PEER_TIMEOUT


class Transfer:
    def __init__(self, world, end, reader, read):
        self._world, self._end, self._id = world, end, read.id
        self._since = reader.allocations
        if not end.is_open:
            self._finish(0, "the peer is gone")
            return
        holder = end.peer.ranks[read.dp_rank]
        for group, extent in zip(holder.layout.groups, read.sources, strict=True):
            pages = holder.layout.pages(extent.start, extent.end)
            assert len(extent.blocks) == group.width * len(pages), "an offer lacks blocks"
            assert min(extent.blocks, default=FIRST_BLOCK) >= FIRST_BLOCK, "a hole was offered"
        self._pieces = [
            (source.memory, target.memory, *piece)
            for source, target in product(holder.stages, reader.stages)
            if overlaps(source.layout, target.layout)
            for piece in intersect(source.layout, read.sources, target.layout, read.targets).tolist()
        ]
        self._size_bytes = sum(size for *_, size in self._pieces)
        if len(holder.stages) != len(reader.stages):
            world.seen["read between unequal pipelines"] += 1
        world.rng.shuffle(self._pieces)
        self._fault = world.faults.on_read()
        self._pause = world.rng.choice([10, PEER_TIMEOUT / 2] if self._fault == "slow" else [0.1, 2])
        self._land_later()

    def _land_later(self):
        self._world.clock.after(self._pause * self._world.rng.random(), self._land)

    def _land(self):
        end = self._end
        if not end.node.is_alive:
            return
        keep = len(self._pieces) // 3
        for theirs, ours, source, target, size in self._pieces[keep:]:
            ours.write(target, theirs.cells[source : source + size], self._since)
        del self._pieces[keep:]
        if not end.is_open:
            self._world.seen["read landed after its link was down"] += 1
        if self._fault in ("failed", "broken"):
            self._finish(0, "the read failed")
        elif self._pieces:
            self._land_later()
        else:
            self._finish(self._size_bytes, None)

    def _finish(self, size_bytes, error):
        end = self._end
        if end.is_open and self._fault == "broken":
            end.node.run(end.fail, error)
        end.node.post(ReadDone(self._id, size_bytes, error))

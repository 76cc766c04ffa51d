"""A rank's part in the cache tiers: copies that land piece by piece, and a store that fails in every way."""

from baton.core.kv_cache.tier_calls import CopyBlocks, Fault, StoreAction, TierDone, TierResult
from simulation.scenario import PEER_TIMEOUT


class Store:
    """What all workers share. Each layer of an entry is written by itself, so a write may be torn."""

    def __init__(self):
        self.layers = {}  # by (hash, group, page size, layer), its cells

    def lose(self, rng):
        kept = rng.choice([0, 0.5, 0.9])
        self.layers = {key: cells for key, cells in self.layers.items() if rng.random() < kept}


class TierCall:
    def __init__(self, world, node, rank, call):
        self._world, self._node, self._rank, self._call = world, node, rank, call
        self._since = rank.allocations, rank.host_memories[0].allocations
        command, self._fault = call.command, None
        if isinstance(command, CopyBlocks):
            self._pieces = [
                (self._copy, *pair) for pair in zip(command.device_blocks, command.host_blocks, strict=True)
            ]
            world.rng.shuffle(self._pieces)
            world.seen["copy to the host" if command.to_host else "copy from the host"] += 1
            self._pause = world.rng.choice([0.1, 0.1, 3, 20])
        else:
            self._fault = world.faults.on_store()
            self._pieces = [(getattr(self, f"_{command.action}"), entry) for entry in command.entries]
            self._pause = PEER_TIMEOUT / 2 if self._fault is Fault.SLOW else world.rng.choice([0.1, 2])
            for entry in command.entries if command.action is StoreAction.PUT else ():
                node = rank.core.scheduler.cache.radix.host_pool.node_of(entry.blocks[0])
                assert node is None or node.namespace.untrusted_peer is None, "an untrusted page left its worker"
        self._succeeded = []
        rank.tier_calls[call.id] = call
        self._land_later()

    def _land_later(self):
        self._world.clock.after(self._pause * self._world.rng.random(), self._node.run, self._land)

    def _land(self):
        count = 1 + len(self._pieces) * 2 // 3
        for work, *arguments in self._pieces[:count]:
            self._succeeded.append(bool(work(*arguments)))
        del self._pieces[:count]
        if self._pieces:
            self._land_later()
            return
        fault = None if self._fault is Fault.SLOW else self._fault
        self._node.post(TierDone(self._call.dp_rank, self._call.id, TierResult(bytes(self._succeeded), fault)))

    def _copy(self, on_device, on_host):
        for stage, host in zip(self._rank.stages, self._rank.host_memories, strict=True):
            ends, size = [(stage.memory, on_device, self._since[0]), (host, on_host, self._since[1])], host.block_cells
            (source, block, _), (target, to_block, since) = ends if self._call.command.to_host else ends[::-1]
            target.write(to_block * size, source.cells[block * size : (block + 1) * size], since)

    def _find(self, entry):
        return not self._fails() and all(key in self._world.store.layers for key, *_ in self._layers(entry))

    def _get(self, entry):
        is_whole = not self._fails()
        for key, memory, addresses in self._layers(entry):
            is_whole &= key in self._world.store.layers
            cells = self._world.store.layers[key] if is_whole else [-1] * len(addresses)
            for address, cell in zip(addresses, cells, strict=True):
                memory.write(address, [cell], self._since[1])
        return is_whole

    def _put(self, entry):
        for key, memory, addresses in self._layers(entry):
            if self._fails():
                self._world.seen["a torn write"] += 1
            else:
                self._world.store.layers[key] = [memory.cells[address] for address in addresses]

    def _remove(self, entry):
        for key, *_ in self._layers(entry):
            self._world.store.layers.pop(key, None)

    def _fails(self):
        return self._fault not in (None, Fault.SLOW) and self._world.rng.random() < 0.4

    def _layers(self, entry):
        """Each layer's key, and where its cells lie in the host tier. A draft's are not stored."""
        for stage, memory in zip(self._rank.stages, self._rank.host_memories, strict=True):
            layout, size = stage.layout, memory.block_cells
            group = layout.groups[entry.group]
            for field in group.fields[: len(self._world.scenario.groups[entry.group].fields)]:
                slots = field.slots(group.entry_tokens(layout.page_size))
                for layer, origins in zip(field.layers, layout.offsets(group, field)[0].tolist(), strict=True):
                    cells = (origin + slot for origin in origins for slot in range(slots) if entry.blocks)
                    addresses = [entry.blocks[cell // size] * size + cell % size for cell in cells]
                    yield (entry.hash, entry.group, layout.page_size, layer), memory, addresses

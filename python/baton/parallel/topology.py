"""Which part of a model each rank holds. It imports no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shard:
    """One of several equal shares."""

    index: int = 0
    count: int = 1

    def of(self, total: int) -> range:
        """With more shares than items, neighbours hold the same item."""
        start = self.index * total // self.count
        return range(start, start + max(1, total // self.count))


@dataclass(frozen=True)
class Topology:
    """A pipeline of `pp` stages with `tp` ranks each.

    A stage's ranks form `dp` attention groups, each with its own requests. Its experts are dealt to `ep` sets of ranks.
    """

    tp: int = 1
    pp: int = 1
    dp: int = 1
    ep: int = 1

    @property
    def ranks(self) -> int:
        return self.tp * self.pp

    @property
    def attention_ranks(self) -> int:
        return self.tp // self.dp


@dataclass(frozen=True)
class Place:
    topology: Topology = Topology()
    rank: int = 0

    @property
    def stage(self) -> int:
        return self.rank // self.topology.tp

    @property
    def is_first_stage(self) -> bool:
        return self.stage == 0

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.topology.pp - 1

    @property
    def dp_rank(self) -> int:
        return self.rank % self.topology.tp // self.topology.attention_ranks

    @property
    def shard(self) -> Shard:
        """Its share of everything but routed experts: heads, dense MLPs and the vocabulary."""
        return Shard(self.rank % self.topology.attention_ranks, self.topology.attention_ranks)

    @property
    def experts(self) -> Shard:
        return Shard(self.rank % self.topology.tp // self.within_expert.count, self.topology.ep)

    @property
    def within_expert(self) -> Shard:
        count = self.topology.tp // self.topology.ep
        return Shard(self.rank % count, count)

    def layers(self, total: int) -> range:
        return range(self.stage * total // self.topology.pp, (self.stage + 1) * total // self.topology.pp)

"""The parallel topology: which part of a model each rank holds. It imports no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shard:
    """One of `count` equal shards of a dimension."""

    index: int = 0
    count: int = 1

    def of(self, total: int) -> range:
        """Returns this shard's items out of `total`. With more shards than items, neighbours replicate an item."""
        start = self.index * total // self.count
        return range(start, start + max(1, total // self.count))


@dataclass(frozen=True)
class Topology:
    """A worker's parallel sizes: `replicas` of a pipeline, which has `pp` stages of `tp` ranks.

    A stage's ranks form `dp` attention groups, each with its own requests. Its experts are spread over `ep` sets of
    ranks.
    """

    tp: int = 1
    pp: int = 1
    dp: int = 1
    ep: int = 1
    replicas: int = 1

    @property
    def ranks(self) -> int:
        return self.replicas * self.pp * self.tp

    @property
    def attention_ranks(self) -> int:
        return self.tp // self.dp

    @property
    def dp_ranks(self) -> int:
        """The number of DP ranks. Each is an attention group through all stages, with its own requests and KV cache."""
        return self.replicas * self.dp

    @property
    def rank_infos(self) -> list["ParallelRank"]:
        return [ParallelRank(self, rank) for rank in range(self.ranks)]

    def members(self, dp_rank: int) -> list[int]:
        first = self.first_member(dp_rank)
        return [first + stage * self.tp + shard for stage in range(self.pp) for shard in range(self.attention_ranks)]

    def first_member(self, dp_rank: int) -> int:
        replica, group = divmod(dp_rank, self.dp)
        return replica * self.pp * self.tp + group * self.attention_ranks


@dataclass(frozen=True)
class ParallelRank:
    """One rank's position in a topology: its replica, pipeline stage, DP rank and shards."""

    topology: Topology = Topology()
    rank: int = 0

    @property
    def replica(self) -> int:
        return self.rank // (self.topology.pp * self.topology.tp)

    @property
    def stage(self) -> int:
        return self.rank // self.topology.tp % self.topology.pp

    @property
    def tp_rank(self) -> int:
        return self.rank % self.topology.tp

    @property
    def is_first_stage(self) -> bool:
        return self.stage == 0

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.topology.pp - 1

    @property
    def dp_rank(self) -> int:
        return self.replica * self.topology.dp + self.tp_rank // self.topology.attention_ranks

    @property
    def shard(self) -> Shard:
        """The rank's TP shard of everything but routed experts: heads, dense MLPs and the vocabulary."""
        return Shard(self.rank % self.topology.attention_ranks, self.topology.attention_ranks)

    @property
    def experts(self) -> Shard:
        return Shard(self.tp_rank // self.within_expert.count, self.topology.ep)

    @property
    def within_expert(self) -> Shard:
        count = self.topology.tp // self.topology.ep
        return Shard(self.rank % count, count)

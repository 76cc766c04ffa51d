"""The build context of a model."""

from dataclasses import dataclass, field

from baton.layers.fused_linear import FusedLinear
from baton.models.config import ModelConfig
from baton.models.parameters import Parameters
from baton.parallel.groups import GroupCoordinator
from baton.parallel.moe.base import Dispatcher, LocalDispatcher
from baton.parallel.moe.expert_map import ExpertMaps
from baton.parallel.topology import ParallelRank, Shard, Topology
from baton_kernel import Kernels


@dataclass(frozen=True)
class BuildContext:
    """What a model's layers are built from: config, parameters, kernels and this rank's position in the topology."""

    config: ModelConfig
    parameters: Parameters
    kernels: Kernels
    context_length: int
    has_head: bool = True  # an embedding model ends with its last hidden state
    rank_info: ParallelRank = field(default_factory=ParallelRank)
    group: GroupCoordinator = field(default_factory=GroupCoordinator)  # the ranks that share this one's requests
    dispatcher: Dispatcher = field(default_factory=LocalDispatcher)
    expert_maps: ExpertMaps | None = None  # without them, an expert's slot has the expert's own number
    aux_layers: tuple[int, ...] = ()  # the layers whose inputs a draft reads; one past the last stands for its output
    # The ranks of other attention groups that hold the same shard of the LM head, if they may split its GEMM.
    head_dp_group: GroupCoordinator = field(default_factory=GroupCoordinator)
    has_fp8_cache: bool = False  # so that it uses the checkpoint's KV scales
    # The layers for the autotuner. A draft's copy of the context adds to the same list.
    fused_linears: list[FusedLinear] = field(default_factory=list)

    @property
    def shard(self) -> Shard:
        return self.rank_info.shard

    @property
    def topology(self) -> Topology:
        return self.rank_info.topology

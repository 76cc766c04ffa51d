"""What a model is built from."""

from dataclasses import dataclass, field

from baton.layers.fused_linear import Chain
from baton.models.config import ModelConfig
from baton.models.parameters import Parameters
from baton.parallel.groups import Group
from baton.parallel.moe.base import Dispatcher, NoDispatch
from baton.parallel.topology import Place
from baton_kernel import Kernels


@dataclass(frozen=True)
class Blueprint:
    config: ModelConfig
    parameters: Parameters
    kernels: Kernels
    context_length: int
    has_head: bool = True  # an embedding model ends with its last hidden state
    place: Place = field(default_factory=Place)
    group: Group = field(default_factory=Group)  # the ranks that share this one's requests
    dispatcher: Dispatcher = field(default_factory=NoDispatch)
    taps: tuple[int, ...] = ()  # the layers whose inputs a draft reads; one past the last stands for its output
    chains: list[Chain] = field(default_factory=list)  # all that are built from it, or from a draft's copy of it

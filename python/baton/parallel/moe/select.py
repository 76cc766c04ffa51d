"""Chooses the MoE dispatcher for a topology."""

from dataclasses import replace

from baton.core.arithmetic import cdiv
from baton.parallel.groups import GroupCoordinator, Mesh
from baton.parallel.moe.base import Dispatcher, DispatchOptions, LocalDispatcher, Sliced
from baton.parallel.moe.collective import AllGather, AllToAll
from baton.parallel.moe.deepep import open_deepep
from baton.parallel.moe.stats import MeteredDispatcher


def open_dispatcher(mesh: Mesh, options: DispatchOptions) -> Dispatcher:
    """Builds this rank's dispatcher. All ranks of a stage must call it together."""
    rank_info, topology = mesh.rank_info, mesh.topology
    held = rank_info.experts.of(options.experts)
    dispatcher, peers = _choose(mesh, options, held)
    is_spread = topology.ep > 1 or topology.dp > 1
    return MeteredDispatcher(dispatcher, rank_info.rank, held, peers, options.device) if is_spread else dispatcher


def _choose(mesh: Mesh, options: DispatchOptions, held: range) -> tuple[Dispatcher, GroupCoordinator]:
    """Returns the dispatcher, and the group within which it moves tokens."""
    topology = mesh.topology
    sliced = replace(options, decode_tokens=cdiv(options.decode_tokens, topology.attention_ranks))
    if options.backend == "deepep":
        return _by_slices(open_deepep(mesh.stage, sliced), mesh), mesh.stage
    if topology.dp == 1:
        return LocalDispatcher(held if topology.ep > 1 else None), GroupCoordinator()
    if topology.ep == topology.tp:
        return _by_slices(AllToAll(mesh.stage, sliced, held), mesh), mesh.stage
    return AllGather(mesh.dp, options, held), mesh.dp


def _by_slices(dispatcher: Dispatcher, mesh: Mesh) -> Dispatcher:
    return dispatcher if mesh.attention.size == 1 else Sliced(dispatcher, mesh.rank_info.shard)

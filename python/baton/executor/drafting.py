"""From the flags of speculation to a drafter."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from msgspec import msgpack

from baton.args import ServerArgs
from baton.core.config import CoreConfig, Drafting
from baton.core.layout import Field, Layout
from baton.errors import StartupError
from baton.models.base import Blueprint
from baton.models.cache_layout import CacheTypes, draft_field
from baton.models.digest import Terms, tensor_hashes
from baton.models.draft.base import DraftConfig, DraftKind
from baton.models.draft.checkpoint import hash_tensors, read_draft_checkpoint
from baton.models.draft.config import read_draft
from baton.models.draft.loader import draft_digest
from baton.models.hashing import on_node
from baton.models.parameters import Parameters
from baton.models.sizing import check_topology
from baton.parallel.dispatch import NoDispatch
from baton.parallel.group import Group
from baton.parallel.mesh import Mesh
from baton.parallel.topology import Place, Shard, Topology

logger = logging.getLogger(__name__)

_CATCH_UP_CHUNKS = 4  # so many take a small model about as long as one takes the target


@dataclass(frozen=True)
class DraftPlan:
    """A draft model, before it is loaded."""

    config: DraftConfig
    blueprint: Blueprint
    field: Field
    shares_experts: bool  # its own are spread over the ranks as the target's are


def plan_draft(args: ServerArgs, target: Blueprint, folder: Path, types: CacheTypes, mesh: Mesh) -> DraftPlan | None:
    if args.speculative_algorithm and args.speculative_eagle_topk > 1:
        logger.warning("--speculative-eagle-topk %d runs as a chain, like 1", args.speculative_eagle_topk)
    if args.speculative_algorithm in (None, "ngram"):
        return None
    path = args.speculative_draft_model_path
    config = read_draft(
        str(args.speculative_algorithm), Path(path) if path else None, target.config, folder, args.config_overrides()
    )
    own = target.parameters
    parameters = Parameters(own.device, own.dtype, fp8=replace(own.fp8, quantizes=args.quantization == "fp8"))
    blueprint = replace(target, config=config.config, parameters=parameters)
    topology, shard = target.place.topology, target.place.shard
    if shares_experts := config.kind is DraftKind.NEXTN and config.config.moe is not None:
        place = Place(replace(topology, pp=1, replicas=1), target.place.rank % topology.tp)
        blueprint = replace(blueprint, place=place)
    elif _divides(config, shard.count):
        blueprint = replace(blueprint, place=Place(Topology(tp=shard.count), shard.index), dispatcher=NoDispatch())
    else:
        blueprint = replace(blueprint, place=Place(), group=Group(), dispatcher=NoDispatch())
    hashes = {} if args.load_format == "dummy" else _hashes(config, mesh, len(args.local_ranks), own.device)
    field = draft_field(target.config, config.config, blueprint.place, types, draft_digest(config, hashes))
    return DraftPlan(config, blueprint, field, shares_experts)


def _hashes(draft: DraftConfig, mesh: Mesh, ranks_on_host: int, device: torch.device) -> dict[str, int]:
    """Every stage needs them for its layout, and so before anything loads."""
    node = on_node(mesh.place, ranks_on_host)
    own = hash_tensors(read_draft_checkpoint(draft), Shard(node.index(mesh.place), len(node)))
    gathered = mesh.world.gather_bytes(msgpack.encode(own), device)
    return tensor_hashes(msgpack.decode(gathered[place.rank], type=Terms) for place in node)


def _divides(draft: DraftConfig, ranks: int) -> bool:
    try:
        check_topology(draft.config, Topology(tp=ranks))
    except StartupError:
        return False  # it is small enough for each rank to hold whole
    return True


def drafting_rules(args: ServerArgs, draft: DraftPlan | None, layout: Layout, config: CoreConfig) -> Drafting:
    reads_hidden = draft is not None and draft.config.reads_hidden
    # Behind a window there are no blocks to catch up in.
    catches_up = draft is not None and not reads_hidden and layout.groups[0].window is None
    return Drafting(
        args.most_drafts,
        not args.disable_adaptive_speculation,
        reads_hidden,
        catches_up,
        _CATCH_UP_CHUNKS * config.fallback_chunk_tokens,
    )

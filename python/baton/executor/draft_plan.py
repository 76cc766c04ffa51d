"""The plan of a draft model, made before anything loads: its sharding, its cache fields and its scheduling rules."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from msgspec import msgpack

from baton.config.server_args import ServerArgs
from baton.core.config import SchedulerConfig, SpeculativeConfig
from baton.core.kv_cache.layout import CacheField, KVCacheLayout
from baton.layers.quantization.formats import on_load_configs
from baton.models.context import BuildContext
from baton.models.draft.base import DraftConfig
from baton.models.draft.block_config import read_block_keys
from baton.models.draft.checkpoint import hash_tensors, read_draft_checkpoint
from baton.models.draft.config import draft_file, read_draft
from baton.models.draft.loader import draft_digest
from baton.models.expert_location import trivial_placement
from baton.models.loader.digest import Terms, tensor_hashes
from baton.models.loader.hashing import on_node, share_among
from baton.models.mixers import CacheTypes, draft_fields
from baton.models.parameters import Parameters
from baton.models.sizing import check_topology
from baton.parallel.groups import GroupCoordinator, Mesh
from baton.parallel.moe.base import LocalDispatcher
from baton.parallel.topology import ParallelRank, Topology
from baton.utils.errors import StartupError

_CATCH_UP_CHUNKS = 4  # so many take a small model about as long as one takes the target


@dataclass(frozen=True)
class DraftPlan:
    """A draft model's config and placement, before it is loaded."""

    config: DraftConfig
    context: BuildContext
    fields: tuple[CacheField, ...]


def _draft_folder(args: ServerArgs) -> Path | None:
    return Path(args.speculative_draft_model_path) if args.speculative_draft_model_path else None


def with_trained_drafts(args: ServerArgs, folder: Path) -> ServerArgs:
    """Gives a block draft as many drafts as it was trained for, unless a flag says how many."""
    if not args.drafts_blocks or args.speculative_num_draft_tokens or args.speculative_dspark_block_size:
        return args
    keys = read_block_keys(draft_file(_draft_folder(args), folder, args.config_overrides()))
    return replace(args, speculative_num_draft_tokens=1 + max(1, keys.drafts))


def plan_draft(args: ServerArgs, target: BuildContext, folder: Path, types: CacheTypes, mesh: Mesh) -> DraftPlan | None:
    if args.speculative_algorithm in (None, "ngram"):
        return None
    config = read_draft(
        str(args.speculative_algorithm), _draft_folder(args), target.config, folder, args.config_overrides()
    ).for_drafts(args.max_drafts)
    own = target.parameters
    is_flagged = args.quantization in on_load_configs() and own.quant.name == args.quantization
    quant = replace(own.quant, quantizes=is_flagged and not own.quant.others)
    parameters = Parameters(own.device, own.dtype, {}, quant, own.unquantized, config.config.dtype)
    context = replace(target, config=config.config, parameters=parameters, expert_maps=None)
    if config.shares_experts and (moe := config.config.moe) is not None:
        if target.expert_maps is not None:  # the dispatcher that they share numbers slots
            placement = trivial_placement(moe.experts, moe.experts + args.ep_num_redundant_experts)
            context = replace(context, expert_maps=target.expert_maps.fixed(placement, moe.layers))
        stage = replace(target.topology, pp=1, replicas=1)
        context = replace(context, rank_info=ParallelRank(stage, target.rank_info.tp_rank))
    elif _divides(config, target.shard.count):
        rank_info = ParallelRank(Topology(tp=target.shard.count), target.shard.index)
        context = replace(context, rank_info=rank_info, dispatcher=LocalDispatcher())
    else:
        context = replace(context, rank_info=ParallelRank(), group=GroupCoordinator(), dispatcher=LocalDispatcher())
    hashes = {} if args.load_format == "dummy" else _hashes(config, mesh, len(args.local_ranks), own.device)
    fields = draft_fields(target.config, config.config, context.shard, types, draft_digest(config, hashes))
    return DraftPlan(config, context, fields)


def _hashes(draft: DraftConfig, mesh: Mesh, ranks_on_host: int, device: torch.device) -> dict[str, int]:
    """Hashes a draft's tensors. Every stage needs that for its layout, and so before anything loads."""
    node = on_node(mesh.rank_info, ranks_on_host)
    own = hash_tensors(read_draft_checkpoint(draft), share_among(node, mesh.rank_info))
    gathered = mesh.world.all_gather_bytes(msgpack.encode(own), device)
    return tensor_hashes(msgpack.decode(gathered[rank_info.rank], type=Terms) for rank_info in node)


def _divides(draft: DraftConfig, ranks: int) -> bool:
    try:
        check_topology(draft.config, Topology(tp=ranks))
    except StartupError:
        return False  # it is small enough for each rank to hold whole
    return True


def drafting_rules(
    args: ServerArgs, draft: DraftPlan | None, layout: KVCacheLayout, config: SchedulerConfig
) -> SpeculativeConfig:
    rules = SpeculativeConfig(args.max_drafts, adapts=not args.disable_adaptive_speculation)
    if draft is None:
        return rules
    own = draft.config
    # Behind a window there are no blocks to catch up in.
    catches_up = not own.reads_hidden and layout.groups[0].window is None
    return replace(
        rules,
        reads_next_token=own.reads_next_token,
        catches_up=catches_up,
        catch_up_tokens=_CATCH_UP_CHUNKS * config.fallback_chunk_tokens,
        tail_tokens=0 if catches_up else args.draft_tail_tokens,
        block_tokens=0 if own.config.blocks is None else own.config.blocks.size,
        cuts_drafts=own.markov is not None and own.markov.has_confidence,
    )

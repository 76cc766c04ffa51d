"""Speculative decoding on a rank: the drafters, and the rollback of recurrent state.

A drafter guesses each request's next tokens at the end of a step, without waiting to hear which drafts that step has
accepted. The next step verifies them, as part of its decode spans.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from msgspec import msgpack
from torch import Tensor

from baton.config.server_args import ServerArgs
from baton.core.config import SchedulerConfig, SpeculativeConfig
from baton.core.kv_cache.layout import CacheField, KVCacheLayout
from baton.core.plan import DpMetadata, Plan, Span
from baton.device.platforms import Launch
from baton.device.tensors import Indices, offsets, pinned, positions_in_runs, upload
from baton.executor.batch_layout import BatchLayout
from baton.executor.cuda_graph import GraphRecorder
from baton.executor.kv_pool import LayerCaches
from baton.executor.model_runner import ModelRunner
from baton.executor.request_table import RequestTable
from baton.executor.sampler import Sampler
from baton.layers.quantization.formats import on_load_configs
from baton.models.context import BuildContext
from baton.models.decoder.model import Decoder
from baton.models.draft.base import Draft, DraftConfig, DraftKind
from baton.models.draft.checkpoint import hash_tensors, read_draft_checkpoint
from baton.models.draft.config import read_draft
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
_NONE = -1
_LONGEST_NGRAM = 4
_NGRAM_LOOKBACK = 8192


@dataclass(frozen=True)
class DraftPlan:
    """A draft model's config and placement, before it is loaded."""

    config: DraftConfig
    context: BuildContext
    fields: tuple[CacheField, ...]
    shares_experts: bool  # its own are spread over the ranks as the target's are


def plan_draft(args: ServerArgs, target: BuildContext, folder: Path, types: CacheTypes, mesh: Mesh) -> DraftPlan | None:
    if args.speculative_algorithm in (None, "ngram"):
        return None
    path = args.speculative_draft_model_path
    config = read_draft(
        str(args.speculative_algorithm), Path(path) if path else None, target.config, folder, args.config_overrides()
    )
    own = target.parameters
    quant = replace(
        own.quant, quantizes=own.quant.name == args.quantization in on_load_configs() and not own.quant.others
    )
    parameters = Parameters(own.device, own.dtype, {}, quant, own.unquantized, config.config.dtype)
    context = replace(target, config=config.config, parameters=parameters, expert_maps=None)
    moe = config.config.moe if config.kind is DraftKind.NEXTN else None
    if moe is not None:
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
    return DraftPlan(config, context, fields, shares_experts=moe is not None)


def _hashes(draft: DraftConfig, mesh: Mesh, ranks_on_host: int, device: torch.device) -> dict[str, int]:
    """Hashes a draft's tensors. Every stage needs that for its layout, and so before anything loads."""
    node = on_node(mesh.rank_info, ranks_on_host)
    own = hash_tensors(read_draft_checkpoint(draft), share_among(node, mesh.rank_info))
    gathered = mesh.world.gather_bytes(msgpack.encode(own), device)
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
    reads_hidden = draft is not None and draft.config.reads_hidden
    # Behind a window there are no blocks to catch up in.
    catches_up = draft is not None and not reads_hidden and layout.groups[0].window is None
    is_adaptive = not args.disable_adaptive_speculation
    catch_up_tokens = _CATCH_UP_CHUNKS * config.fallback_chunk_tokens
    return SpeculativeConfig(args.max_drafts, is_adaptive, reads_hidden, catches_up, catch_up_tokens)


@dataclass(frozen=True)
class Verified:
    """A step whose tokens have been sampled into their rows, as a drafter gets it."""

    plan: Plan
    dp_metadata: DpMetadata
    layout: BatchLayout
    hidden: Tensor | None  # the target's, for each token
    proposing: Indices  # among the spans
    latest: Tensor  # for each of those, the position of its newest token


class Drafter(Protocol):
    """Proposes draft tokens."""

    def propose(self, step: Verified) -> Tensor | None:
        """Writes [proposing spans, drafts] into the rows after their newest tokens, and returns it too."""


class NgramDrafter:
    """Drafts by prompt lookup: it repeats what followed the latest of the longest earlier matches of a row's end."""

    def __init__(self, table: RequestTable) -> None:
        self._history = table.tokens

    def propose(self, step: Verified) -> Tensor | None:
        if not len(step.proposing):
            return None
        layout, latest, device = step.layout, step.latest[:, None], self._history.device
        rows = upload(device, layout.rows[step.proposing])[0][:, None]
        reach = min(_NGRAM_LOOKBACK, int((layout.starts + layout.lengths)[step.proposing].max()))
        positions = latest - torch.arange(reach + _LONGEST_NGRAM, device=device)
        backwards = self._history[rows, positions.clamp(min=0)].masked_fill(positions < 0, -1)
        agrees = backwards[:, 1:].unfold(1, _LONGEST_NGRAM, 1) == backwards[:, None, :_LONGEST_NGRAM]
        distance = agrees.cumprod(2, dtype=torch.int8).sum(2).argmax(1, keepdim=True) + 1  # the first of equals wins
        ahead = torch.arange(step.plan.proposes, device=device)
        drafts = self._history[rows, latest - distance + 1 + ahead % distance]
        self._history[rows, latest + 1 + ahead] = drafts
        return drafts


class ModelDrafter:
    """Drafts with a model: an EAGLE head, an MTP layer or a small standalone model."""

    def __init__(
        self, model: Draft, runner: ModelRunner, sampler: Sampler, drafting: SpeculativeConfig, is_shared: bool
    ) -> None:
        """A draft `is_shared` if its experts are spread over attention groups, which must then run it together."""
        self._model = model
        self.runner = runner
        self._sampler = sampler
        self._shift = int(drafting.reads_next_token)
        self._may_skip = drafting.catches_up
        self._is_shared = is_shared
        self._history = runner.table.tokens

    def propose(self, step: Verified) -> Tensor | None:
        if self._may_skip and not step.plan.proposes:
            return None
        if self._may_skip:
            self._redraft(step.plan.spans, step.layout)
        features = self._follow_target(step)
        return self._run_ahead(step, features)

    def _redraft(self, planned: Sequence[Span], layout: BatchLayout) -> None:
        """Computes the draft's KV cache where a hand-off did not bring it, or steps have skipped it."""
        gaps = [(s.row, *s.redraft, start) for s, start in zip(planned, layout.starts, strict=True) if s.redraft]
        rows, begins, stops, starts = np.array(gaps, np.int64).reshape(-1, 4).T
        counts = np.minimum(stops, starts) - begins
        order = np.argsort(counts)[(counts == 0).sum() :]
        missing = BatchLayout.for_model(rows[order], begins[order], counts[order], np.zeros_like(order))
        self.runner.forward(missing, (int(counts.sum()),), False, None)

    def _follow_target(self, step: Verified) -> Tensor | None:
        """Runs the step's tokens, rejected ones too. Returns each proposing span's features at its newest token."""
        layout, dp_metadata = step.layout, step.dp_metadata
        extra = layout.proposes * (1 - self._shift)
        by_token = layout.split(extra)
        tokens = dp_metadata.tokens if self._is_shared else (int(by_token.lengths.sum()),)
        is_decode = dp_metadata.is_decode if self._is_shared else bool((by_token.lengths == 1).all())
        incoming = None if step.hidden is None else self._model.features_of(step.hidden)
        if (done := self.runner.forward(by_token, tokens, is_decode, incoming)) is None or not len(step.proposing):
            return None
        origins = (offsets(layout.lengths + extra)[:-1] - layout.starts - self._shift)[step.proposing]
        return done.hidden.index_select(0, step.latest + upload(self._history.device, origins)[0])

    def _run_ahead(self, step: Verified, features: Tensor | None) -> Tensor | None:
        layout, chosen = step.layout, step.proposing
        rows, firsts = layout.rows[chosen], layout.firsts[chosen]
        bounds = (layout.starts + layout.lengths)[chosen] - self._shift
        single = BatchLayout.for_model(rows, bounds, np.ones_like(rows), firsts)
        tokens = step.dp_metadata.proposing if self._is_shared else (len(rows),)
        (device_rows,), sample = upload(self._history.device, rows), self._sampler.sampling_function(rows)
        drafts = []
        for ahead in range(1, 1 + step.plan.proposes):
            positions = step.latest + ahead
            if features is not None:
                drafts.append(sample(self._model.logits(features), positions).int())
                self._history[device_rows, positions] = drafts[-1]
            if ahead < step.plan.proposes:
                moved = replace(single, starts=bounds + ahead, exact_starts=positions - self._shift)
                done = self.runner.forward(moved, tokens, True, features if self._shift else None)
                features = None if done is None else done.hidden
        return torch.stack(drafts, dim=1) if drafts else None


class StateRollback:
    """Keeps recurrent state from moving over drafts until it is known which were accepted.

    Recurrent layers only save a draft's inputs. A row's next span shows how many were accepted, and those run again.
    """

    def __init__(
        self, model: Decoder, table: RequestTable, caches: LayerCaches, recorder: GraphRecorder | None
    ) -> None:
        self._caches = caches
        self._padding_row = table.padding_row
        self._commit: Callable[[Tensor, Tensor], None] = partial(model.commit, caches.states, 1 + caches.max_drafts)
        self._first_draft = np.full(table.padding_row, _NONE)  # for each row, the position of the first that is saved
        largest = recorder.decode_tokens if recorder else 0
        self._inputs = torch.zeros((2, largest), dtype=torch.int64, device=table.device)
        self._replays = recorder.record(recorder.decode_sizes, self._launch_for) if recorder and largest else None

    def _launch_for(self, size: int) -> Launch:
        self._inputs[0], self._inputs[1] = self._padding_row, 0
        return partial(self._commit, *self._inputs[:, :size])

    def add_request(self, row: int) -> None:
        self._first_draft[row] = _NONE

    def catch_up(self, layout: BatchLayout) -> None:
        firsts = self._first_draft[layout.rows]
        accepted = np.where(firsts == _NONE, 0, layout.starts - firsts)
        self._first_draft[layout.rows] = np.where(layout.drafts > 0, layout.starts + 1, _NONE)
        if not accepted.any():
            return
        rows, device = layout.rows.repeat(accepted), self._inputs.device
        slots = self._caches.draft_slots(rows, positions_in_runs(np.ones_like(accepted), accepted))
        if self._replays is None or len(rows) > self._replays.largest:
            self._commit(*upload(device, rows, slots))
            return
        host = np.zeros(self._inputs.shape, np.int64)
        host[0] = self._padding_row
        host[:, : len(rows)] = rows, slots
        self._inputs.copy_(pinned(host, device), non_blocking=True)
        self._replays.replay(self._replays.size_for(len(rows)))

"""The expert map: which slot serves each choice of an expert, and how experts move between ranks while they serve.

A layer's slots are numbered through the ranks, and dispatchers see only those. An expert has one slot, or several that
are its replicas. The map and the weights change in place, between steps, so every CUDA graph stays valid.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
import torch
import torch.distributed as dist
from msgspec import msgpack
from torch import Tensor

from baton.core.arithmetic import cdiv
from baton.device.tensors import pinned
from baton.parallel.groups import Mesh
from baton.parallel.moe.balance import Placement

# Tokens take an expert's replicas in turn, in a cycle of so many. DP groups begin it a prime apart.
_CYCLE, _GROUP_SHIFT = 64, 1031
_STAGING_BYTES = 128 << 20


class ExpertWeights(Protocol):
    """The weights of one MoE layer's experts on a rank, which a new placement overwrites."""

    @property
    def expert_tensors(self) -> Sequence[Tensor]:
        """The tensors. Each is contiguous, and has this rank's slots along its first dimension."""

    def hold(self, experts: Sequence[int]) -> None:
        """Learns that the weights in its slots are now those of these experts."""


class ExpertMap:
    """One layer's map on one rank, and the tokens that its attention group has sent to each expert."""

    def __init__(self, placement: Placement, mesh: Mesh, counts: bool, device: torch.device) -> None:
        self._rank_info, experts = mesh.rank_info, max(placement) + 1
        # Row 0 is for padding, whose expert and slot are -1.
        self._table = torch.empty((1 + experts, _CYCLE), dtype=torch.int64, device=device)
        self.counts = self._table.new_zeros(1 + experts) if counts else None
        self._one = self._table.new_ones(1)
        self.place(placement)

    @property
    def held(self) -> Placement:
        own = self._rank_info.experts.of(len(self.placement))
        return self.placement[own.start : own.stop]

    def place(self, placement: Placement) -> None:
        """The ranks of an attention group may all run the same tokens, so they must choose the same replicas."""
        self.placement, replicas = placement, np.bincount(placement)[:, None]
        turns = np.arange(_CYCLE) + _GROUP_SHIFT * self._rank_info.dp_rank
        by_expert = np.argsort(placement, kind="stable")
        slots = by_expert[replicas.cumsum(0) - replicas + turns % replicas]
        table = np.pad(slots, ((1, 0), (0, 0)), constant_values=-1)
        self._table.copy_(pinned(table, self._table.device), non_blocking=True)

    def slots(self, experts: Tensor) -> Tensor:
        """The slot for each of the router's choices [tokens, top_k]."""
        rows = experts + self._one
        if self.counts is not None:
            self.counts.scatter_add_(0, rows.view(-1), self._one.expand(rows.numel()))
        turns = torch.arange(len(rows), device=rows.device) % _CYCLE
        return self._table[rows, turns[:, None]]


class ExpertMaps:
    """The maps of a rank's MoE layers."""

    def __init__(self, placements: Mapping[int, Placement], mesh: Mesh, counts: bool, device: torch.device) -> None:
        self.first_placements, self._mesh, self._counts, self._device = dict(placements), mesh, counts, device
        self._layers: dict[int, tuple[ExpertMap, ExpertWeights]] = {}

    def fixed(self, placement: Placement, layers: Sequence[int]) -> "ExpertMaps":
        """The maps of another model's layers, which are neither counted nor moved."""
        return ExpertMaps(dict.fromkeys(layers, placement), self._mesh, False, self._device)

    def open(self, layer: int, weights: ExpertWeights) -> ExpertMap:
        opened = ExpertMap(self.first_placements[layer], self._mesh, self._counts, self._device)
        self._layers[layer] = opened, weights
        return opened

    def connect(self) -> None:
        """Has NCCL allocate its buffers for moves now, while the KV pool has not yet taken what is free."""
        if (stage := self._mesh.stage).handle is not None:
            leaving = torch.zeros(stage.size, device=self._device)
            dist.all_to_all_single(torch.empty_like(leaving), leaving, group=stage.handle)

    @torch.inference_mode()
    def take_loads(self) -> dict[int, bytes]:
        """Each layer's tokens for each expert since the last call, as int64, from one rank of each attention group."""
        counts = {layer: own.counts for layer, (own, _) in self._layers.items() if own.counts is not None}
        loads = {}
        if counts and not self._mesh.rank_info.shard.index:
            rows = torch.stack([*counts.values()])[:, 1:].cpu().numpy()
            loads = {layer: row.tobytes() for layer, row in zip(counts, rows, strict=True)}
        for tensor in counts.values():
            tensor.zero_()
        return loads

    @torch.inference_mode()
    def move(self, layer: int, placement: Placement) -> bool:
        """Gives a layer a new placement. Every rank calls it between the same two steps.

        It does nothing, and returns False, if the ranks hold their experts in different types.
        """
        if layer not in self._layers:  # another pipeline stage has it
            return True
        own, weights = self._layers[layer]
        tensors, parts = weights.expert_tensors, self._mesh.rank_info.within_expert.count
        layout = msgpack.encode([(f"{each.dtype} {each.shape}", each[0].nbytes) for each in tensors])
        layouts = self._mesh.stage.all_gather_bytes(layout, self._device)
        # Ranks that split an expert each exchange their own part, whose scales may have a shape of their own.
        of_parts = [msgpack.decode(each) for each in layouts[:parts]]
        if layouts != layouts[:parts] * (len(layouts) // parts) or len(set(map(len, of_parts))) > 1:
            return False
        sizes = [max(size for _, size in alike) for alike in zip(*of_parts, strict=True)]
        self._copy(copies_between(own.placement, placement, len(own.held)), len(own.held), tensors, sizes)
        own.place(placement)
        weights.hold(own.held)
        return True

    def _copy(self, copies: Sequence[tuple[int, int]], each: int, tensors: Sequence[Tensor], sizes: list[int]) -> None:
        """Copies (source, target) slots by all-to-all. All of a piece is read before any is written.

        `sizes` has the most bytes of each tensor in a slot of any rank, so that all cut it into as many pieces.
        """
        stage, within = self._mesh.stage, self._mesh.rank_info.within_expert
        sent: list[list[int]] = [[] for _ in range(stage.size)]
        received: list[list[int]] = [[] for _ in range(stage.size)]
        for pair in copies:
            sender, receiver = (slot // each * within.count + within.index for slot in pair)
            if sender == stage.rank:
                sent[receiver].append(pair[0] % each)
            if receiver == stage.rank:
                received[sender].append(pair[1] % each)
        sources, targets = (
            torch.tensor([slot for slots in side for slot in slots], dtype=torch.int64, device=self._device)
            for side in (sent, received)
        )
        counts = [*map(len, received)], [*map(len, sent)]

        def exchange(piece: Tensor) -> None:
            arrived = leaving = piece.index_select(0, sources)
            if stage.handle is not None:
                arrived = piece.new_empty((len(targets), piece.shape[1]))
                dist.all_to_all_single(arrived, leaving, *counts, stage.handle)
            piece.index_copy_(0, targets, arrived)

        most = max([each, *Counter(source // each for source, _ in copies).values()])
        for tensor, size in zip(tensors, sizes, strict=True) if copies else ():
            rows = tensor.view(each, -1).view(torch.uint8)
            for piece in rows.tensor_split(cdiv(size * most, _STAGING_BYTES), dim=1):
                exchange(piece)


def copies_between(old: Placement, new: Placement, each: int) -> list[tuple[int, int]]:
    """The (source, target) slots of the experts that move, where a rank has `each` slots.

    A source is on the target's own rank if it can be, and else on the rank that has least to send.
    """
    replicas, sends, copies = defaultdict(list), Counter[int](), []
    for slot, expert in enumerate(old):
        replicas[expert].append(slot)
    for target, expert in enumerate(new):
        if expert != old[target]:
            *_, source = min((slot // each != target // each, sends[slot // each], slot) for slot in replicas[expert])
            sends[source // each] += 1
            copies.append((source, target))
    return copies

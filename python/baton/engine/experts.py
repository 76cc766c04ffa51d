"""The load of a model's experts: its record for an operator, and the balancing of the ranks by it (EPLB)."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from baton.config.server_args import ServerArgs
from baton.engine.broker import Broker
from baton.engine.rank_messages import ControlResult, MoveExperts, TakeExpertLoads
from baton.parallel.moe.balance import Placement, balance, imbalance
from baton.utils.admin_messages import DumpExperts, RecordExperts
from baton.utils.errors import RequestError

logger = logging.getLogger(__name__)

OnRanks = Callable[[TakeExpertLoads | MoveExperts], Awaitable[list[ControlResult]]]
Loads = NDArray[np.int64]  # [layers, experts], in which dense layers have zeros


class ExpertBalancer:
    """Gathers the ranks' counts of tokens, and decides where experts go. Replicas of the model are placed alike."""

    def __init__(self, args: ServerArgs, placements: Mapping[int, Placement], layers: int, on_ranks: OnRanks) -> None:
        """`on_ranks` runs a command on every rank, between the same two steps."""
        self._args, self._placements, self._on_ranks = args, dict(placements), on_ranks
        experts = max(next(iter(placements.values()))) + 1
        self._recent: Loads = np.zeros((layers, experts), np.int64)  # since the last rebalance
        self._recorded: Loads = np.zeros_like(self._recent)
        self._is_recording = False
        self._told: set[tuple[int, str]] = set()  # the layers that could not move, and why

    async def handle(self, request: RecordExperts | DumpExperts) -> None:
        await self._gather()
        if isinstance(request, RecordExperts):
            if request.is_on:
                self._recorded.fill(0)
            self._is_recording = request.is_on
            return
        dumped, file = self._recorded.copy(), Path(request.path)
        try:
            await asyncio.to_thread(_write, file, dumped)
        except OSError as error:
            raise RequestError(f"{file} cannot be written ({error.strerror}); the record is kept.") from None
        self._recorded = (self._recorded - dumped).clip(0)

    async def run(self, broker: Broker) -> None:
        """Rebalances after each period of steps."""
        while True:
            await _after_steps(broker, self._args.eplb_rebalance_num_iterations)
            await self._gather()
            loads, self._recent = self._recent, np.zeros_like(self._recent)
            if 1 / self._imbalance(loads) < self._args.eplb_min_rebalancing_utilization_threshold:
                await self._rebalance(loads, broker)

    async def _rebalance(self, loads: Loads, broker: Broker) -> None:
        before, moved = self._imbalance(loads), 0
        for layer, current in list(self._placements.items()):
            await asyncio.sleep(0)  # planning a layer takes milliseconds
            if (placement := balance(loads[layer], current, self._args.topology.ep)) == current:
                continue
            try:
                await self._on_ranks(MoveExperts(layer, placement))
            except RequestError as error:
                if (layer, error.message) not in self._told:
                    self._told.add((layer, error.message))
                    logger.warning("The experts of layer %d stay where they are: %s", layer, error.message)
                continue
            self._placements[layer], moved = placement, moved + 1
            if moved % self._args.eplb_rebalance_layers_per_chunk == 0:
                await _after_steps(broker, 1, or_idle=True)
        if moved:
            figures = moved, before, self._imbalance(loads)
            logger.info("Rebalanced %d layers: the busiest rank had %.2f times the mean load, and now %.2f", *figures)

    def _imbalance(self, loads: Loads) -> float:
        return fmean(imbalance(loads[layer], own, self._args.topology.ep) for layer, own in self._placements.items())

    async def _gather(self) -> None:
        for answer in await self._on_ranks(TakeExpertLoads()):
            for layer, counts in answer.expert_loads.items():
                load = np.frombuffer(counts, np.int64)
                self._recent[layer] += load
                self._recorded[layer] += load * self._is_recording


async def _after_steps(broker: Broker, steps: int, or_idle: bool = False) -> None:
    last = broker.launched_steps + steps
    await broker.until(lambda: broker.launched_steps >= last or (or_idle and not broker.is_stepping))


def _write(file: Path, loads: Loads) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("x") as opened:  # never through a link that another user has put in a shared folder
        json.dump({"logical_count": loads.tolist()}, opened)

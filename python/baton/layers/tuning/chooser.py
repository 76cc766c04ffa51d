"""A fused kernel runs only where it was faster than separate ones, and gave the same result."""

import logging
import math
import time
from collections.abc import Callable
from functools import cache, partial

import torch
from triton.runtime.errors import OutOfResources

from baton.layers.chain import Chain
from baton.layers.tuning.records import Records
from baton.layers.tuning.trials import Relay, Shape, StandIns, Trial
from baton_kernel import load_kernels
from baton_kernel.overlap import overlap_options, set_overlap
from baton_kernel.project.tiles import tiles_for
from baton_kernel.tile import Tile

logger = logging.getLogger(__name__)

Timer = Callable[[Callable[[], None]], float]

# Each is timed at its largest, which is also the size of a graph.
_TOKEN_RANGES = range(1, 2), range(2, 5), range(5, 9), range(9, 17), range(17, 33)
_RELAY_SHAPE = 2048, 2048


class Chooser:
    def __init__(
        self, device: torch.device, dtype: torch.dtype, device_name: str, timer: Timer, budget_seconds: float = 15.0
    ) -> None:
        """Once it has spent the budget, the shapes that are left wait for the next start."""
        self._stand_ins = StandIns(load_kernels("triton"), device, dtype)
        self._records = Records(device_name, dtype)
        self._timer = timer
        self._seconds_left = budget_seconds
        self._dtype = dtype
        self._tiles: dict[Shape, dict[int, Tile]] = {}

    def tiles(self, shape: Shape) -> dict[int, Tile]:
        """For `Chain.tiles`. It may wait for the device, and so must not be called during a capture."""
        if shape not in self._tiles:
            self._tiles[shape] = self._choose_all(shape)
            torch.cuda.empty_cache()  # or later weights would be cut from the stand-ins' memory, and pin all of it
        return self._tiles[shape]

    def overlap_wins(self) -> bool:
        """Whether kernels should start before the ones that they follow have ended. Leaves the setting off."""
        if (known := self._records.get("overlap", 2)) is not None:
            return bool(known)
        chains = self._stand_ins.chains(Shape(*_RELAY_SHAPE, norm_dtype=self._dtype))
        x, tile = self._stand_ins.noise(1, _RELAY_SHAPE[1]), tiles_for(1, *_RELAY_SHAPE, None)[0]
        # Some links are separate kernels, so that ours come both before and after cuBLAS.
        relays = [Relay(chains, x, [tile, tile, tile, None], torch.empty_like(x)) for _ in range(2)]
        apart, overlapped = (self._time_relay(relay, is_on) for relay, is_on in zip(relays, (False, True), strict=True))
        logger.debug("Kernels take %.1f us apart, and %.1f us overlapped", 1e6 * apart, 1e6 * overlapped)
        if not torch.equal(relays[0].result, relays[1].result):
            logger.error("Overlapped kernels gave a wrong result, and are not used; please report this")
            return False
        self._records.put("overlap", int(overlapped < apart))
        return overlapped < apart

    def _time_relay(self, relay: Relay, overlaps: bool) -> float:
        set_overlap(overlaps)
        try:
            return self._timer(relay)
        finally:
            set_overlap(False)

    def _choose_all(self, shape: Shape) -> dict[int, Tile]:
        chains = cache(partial(self._stand_ins.chains, shape))
        chosen = {tokens: self._choose(shape, tokens[-1], chains) for tokens in _TOKEN_RANGES}
        return {count: tile for tokens, tile in chosen.items() if tile is not None for count in tokens}

    def _choose(self, shape: Shape, tokens: int, chains: Callable[[], list[Chain]]) -> Tile | None:
        ways = [None, *tiles_for(tokens, shape.rows, shape.depth, shape.fp8_block[1] if shape.fp8_block else None)]
        question = f"{shape} at {tokens} tokens with {overlap_options()}"
        best = 0 if len(ways) == 1 else self._records.get(question, len(ways))
        if best is not None:
            logger.debug("%s: %s, as before", question, ways[best] or "separate kernels")
            return ways[best]
        if self._seconds_left <= 0:
            logger.debug("%s: separate kernels, until the next start has time to measure", question)
            return None
        started = time.monotonic()
        x, residual = (self._stand_ins.noise(tokens, shape.depth) for _ in range(2))
        tile = self._race(question, [Trial(chains(), x, residual, way) for way in ways])
        self._seconds_left -= time.monotonic() - started
        return tile

    def _race(self, question: str, trials: list[Trial]) -> Tile | None:
        micros = [1e6 * self._time(trial) / len(trial.chains) for trial in trials]
        best = micros.index(min(micros))
        tile, times = trials[best].tile, ", ".join(f"{each:.1f}" for each in micros)
        logger.debug("%s: %s; separate kernels and each tile took %s us", question, tile or "separate kernels", times)
        if tile is not None and not trials[best].agrees_with_separate_kernels():
            # Not recorded, so that every start says so.
            logger.error("%s gave a wrong result for %s, and is not used; please report this", tile, question)
            return None
        self._records.put(question, best)
        return tile

    def _time(self, trial: Trial) -> float:
        try:
            return self._timer(trial)
        except OutOfResources:  # a GPU with less shared memory than the tile needs
            return math.inf
